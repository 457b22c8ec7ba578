"""The scorer reads pixels truly, and training's batched networks are the stock ones."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFilter

from backends.adapters.wan.config import TEXT_TOKENS
from backends.adapters.wan.variants import STARTER
from tests.support.checkpoints import scramble
from tests.support.jobs import error
from training import folder
from training.batched_denoiser import BatchedTextEncoder, BatchedTransformer
from training.batched_vae import BatchedVae
from training.captions import caption_table
from training.scenes import SCENES, TRAINED, Painter, Scene
from training.scorer import UNCLEAR, exam, read_clip, score

CPU = torch.device("cpu")


def true_clips(scenes):
    clips = Painter(scenes, torch.Generator().manual_seed(0)).clips(torch.arange(len(scenes)))
    return list(((clips[:, ::8] + 1) * 127.5).round().to(torch.uint8).numpy())


def test_held_out_scenes_are_new_combinations_of_known_pairs():
    def pairs(scenes):
        return {(scene[first], scene[first - 1]) for scene in scenes for first in range(3)}

    assert len(SCENES) - len(TRAINED) == 12
    assert pairs(TRAINED) == pairs(SCENES)
    assert set(exam(100)) == set(SCENES)


def test_the_scorer_reads_true_clips_through_blur_and_noise():
    clips, noise = true_clips(SCENES), np.random.default_rng(0)
    assert score(SCENES, clips)["all"] == "72/72"
    assert score(SCENES[1:], clips[:-1])["all"] == "0/71"
    for scene, clip in zip(SCENES, clips, strict=True):
        blurred = np.stack([Image.fromarray(frame).filter(ImageFilter.GaussianBlur(1)) for frame in clip])
        assert read_clip((blurred + noise.normal(0, 15, clip.shape)).clip(0, 255).astype(np.uint8)) == scene


@pytest.mark.parametrize(
    ("lefts", "move", "expected"),
    [
        ([10], 8, Scene("red", "circle", "right")),
        ([10], 6, Scene("red", "circle", UNCLEAR)),
        ([2, 30], 8, Scene("red", UNCLEAR, "right")),
        ([], 8, Scene(UNCLEAR, UNCLEAR, UNCLEAR)),
    ],
    ids=["drawn elsewhere", "under a tenth", "two shapes", "blank"],
)
def test_the_scorer_gives_no_benefit_of_the_doubt(lefts, move, expected):
    frames = [Image.new("RGB", (64, 64), "grey") for _ in range(2)]
    for frame, offset in zip(frames, (0, move), strict=True):
        for left in lefts:
            ImageDraw.Draw(frame).ellipse((left + offset, 20, left + offset + 20, 40), "red")
    assert read_clip(np.stack(frames)) == expected


def test_the_batched_vae_is_the_reference_one():
    reference, clips = scramble(folder.new_vae(), 0), torch.randn(2, 9, 16, 24, 3)
    ours, latents = (
        BatchedVae(STARTER.vae, reference.state_dict()),
        reference.encode(clips.movedim(4, 1)).latent_dist.mode(),
    )
    assert error(ours.encode(clips).movedim(4, 1), latents) < 1e-4
    assert error(ours.decode(latents.movedim(1, 4)).clamp(-1, 1).movedim(4, 1), reference.decode(latents).sample) < 1e-4


@pytest.mark.parametrize("timesteps", [[700], [0, 930, 930]], ids=["image", "from an image"])
def test_the_batched_denoiser_is_the_reference_one(timesteps):
    encoder, transformer = scramble(folder.new_text_encoder(), 0), scramble(folder.new_transformer(), 1)
    ids, latents, frames = caption_table(TRAINED[:1], 0)[0, :4], torch.randn(4, 3, 4, 6, 16), len(timesteps)
    text = encoder(ids, ids != 0).last_hidden_state * (ids != 0)[..., None]
    assert error(BatchedTextEncoder(STARTER.text, CPU)(encoder.state_dict(), ids), text) < 1e-4

    levels, present = torch.tensor((timesteps * 3)[:3]).expand(4, 3), (torch.arange(3) < frames).expand(4, 3)
    ours = BatchedTransformer(STARTER.transformer, (3, 2, 3), CPU)
    found = ours(transformer.state_dict(), latents, levels, present, text, ids != 0)
    padded = F.pad(text, (0, 0, 0, TEXT_TOKENS - ids.shape[1]))
    expected = transformer(latents[:, :frames].movedim(4, 1), levels[:, :frames].repeat_interleave(6, dim=1), padded)
    assert error(found[:, :frames].movedim(4, 1), expected.sample) < 1e-4
