"""In float32, every mode gives the stock pipeline's result in every offload mode."""

import json

import imageio_ffmpeg
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from backends.engine import video_attention
from backends.engine.audio_vae import config
from backends.media.video import write_frames
from tests.support.cosmos import (
    EDGE,
    as_nvidia_samples,
    as_published_nf4,
    in_every_offload_mode,
    reference_cosmos,
    run_reference_cosmos,
)
from tests.support.jobs import Shoehorn, error
from tests.support.kernels import require_triton


@pytest.fixture
def clip(tmp_path):
    """A video, and its frames as a player gives them."""
    noise = np.random.default_rng(0).integers(0, 256, (12, 40, 56, 3), dtype=np.uint8)
    path = str(write_frames(noise, tmp_path / "输入", "h264", 24))
    reader = imageio_ffmpeg.read_frames(path)
    size = next(reader)["size"]
    return path, [Image.frombytes("RGB", size, frame) for frame in reader]


def sound_of(job):
    wave, rate = soundfile.read(job.out / "sound.wav", dtype="float32")
    assert rate == 48000
    return torch.from_numpy(wave.T)


@pytest.mark.parametrize(
    "mode", ["image", "text", "text+sound", "first frame", "first frame+sound", "video", "video+sound"]
)
def test_every_mode(shoehorn, ask, pictures, clip, mode):
    request, extra = (
        ask(frames=1 if mode == "image" else 13, fps=16, negative_prompt="blurry.", sound="sound" in mode),
        {},
    )
    if mode.startswith("first frame"):
        request["image"] = pictures["image"]
    if mode.startswith("video"):
        keep = "last" if request["sound"] else "first"
        request, extra = (
            request | {"video": clip[0], "video_keep": keep},
            {"video": clip[1], "condition_video_keep": keep},
        )
    reference = reference_cosmos(request["checkpoint"])
    latents, decoded = (run_reference_cosmos(reference, request, kind, **extra) for kind in ("latent", "np"))

    for job in in_every_offload_mode(shoehorn, request):
        assert job.latents.shape == latents.video.shape
        assert error(job.latents, latents.video) < 1e-4
        assert np.abs(job.frames - decoded.video * 255).max() < 0.6
        if request["sound"]:
            assert 0.001 < decoded.sound.std() < 0.9
            assert error(sound_of(job), decoded.sound) < 1e-4


def test_long_prompts_no_guidance_and_sound_in_pieces(shoehorn, ask, monkeypatch):
    monkeypatch.setattr(config, "CHUNK_FRAMES", (7,))
    request = ask(prompt="一只猫, a red fox. " * 20, guidance=1, fps=10, frames=17, sound=True, steps=2)
    job, expected = shoehorn.run(request), run_reference_cosmos(reference_cosmos(request["checkpoint"]), request)
    assert error(job.latents, expected.video) < 1e-4
    assert error(sound_of(job), expected.sound) < 1e-4


def test_the_nf4_folder_equals_reference_on_its_dequantized_weights(shoehorn, ask, cosmos, tmp_path):
    reference, request = as_published_nf4(cosmos, tmp_path / "nf4"), ask(checkpoint=str(tmp_path / "nf4"), sound=True)
    job, expected = shoehorn.run(request), run_reference_cosmos(reference, request)
    assert error(job.latents, expected.video) < 1e-4
    assert error(sound_of(job), expected.sound) < 1e-4
    assert job.result["lossy"] == ["generation tower weights in nf4", "text tower weights in nf4"]


def test_the_engine_quantizes_the_generation_tower_on_request(shoehorn, ask):
    job = shoehorn.run(ask(), quantization="int8")
    assert 1e-4 < error(job.latents, shoehorn.run(ask()).latents) < 0.1
    assert job.result["lossy"] == ["generation tower weights in int8"]


FACTS = "The video is 1.0 seconds long and is of 24 FPS. This video is of 48x80 resolution."
SIZE = {"resolution": {"H": 48, "W": 80}, "aspect_ratio": "16,9"}


@pytest.mark.parametrize(
    ("fields", "prompt", "negative"),
    [
        (
            {"prompt": {"subjects": ["a fox"], "fps": 5}, "negative_prompt": {"lighting": "flat"}},
            json.dumps({"subjects": ["a fox"], "fps": 24.0, "duration": "1s"} | SIZE),
            '{"lighting": "flat"}. ' + FACTS,
        ),
        ({"prompt": " A kite. ", "negative_prompt": "Blur.\n"}, "A kite. " + FACTS, "Blur. " + FACTS),
        (
            {"prompt": {"duration": "7s", "context": "a kite", "fps": 24}, "frames": 1},
            json.dumps({"context": "a kite"} | SIZE),
            "This image is of 48x80 resolution.",
        ),
    ],
)
def test_the_official_recipe_reads_nvidias_text(shoehorn, ask, fields, prompt, negative):
    request = ask(recipe="official", frames=25, steps=2, guidance=6, shift=10) | fields
    reference = as_nvidia_samples(reference_cosmos(request["checkpoint"]), shift=10.0)
    switches = dict.fromkeys(("add_resolution_template", "add_duration_template"), False)
    expected = run_reference_cosmos(reference, request | {"prompt": prompt, "negative_prompt": negative}, **switches)
    assert error(shoehorn.run(request).latents, expected.video) < 1e-4


def test_edge_in_every_offload_mode(shoehorn, ask, edge, pictures):
    request = ask(model=EDGE, checkpoint=edge, image=pictures["image"], negative_prompt="blurry", steps=3)
    expected = run_reference_cosmos(reference_cosmos(edge), request).video
    for job in in_every_offload_mode(shoehorn, request):
        assert error(job.latents, expected) < 1e-4
    assert error(shoehorn.run(request, dtype="float16").latents, expected) < 0.02


def test_draft_with_every_block_kept_gives_the_dense_result(shoehorn, ask, pictures, monkeypatch):
    """Only the order of the tokens differs then, with a given frame before them and sound after."""
    monkeypatch.setenv("SHOEHORN_DRAFT_BLOCK", "4")
    monkeypatch.setattr(video_attention, "ERROR_BOUND", 0.0)
    request = ask(width=160, height=128, image=pictures["image"], sound=True, steps=2)
    dense = shoehorn.run(request)
    assert error(shoehorn.run(request | {"speed": "draft"}).latents, dense.latents) < 1e-4
    monkeypatch.setenv("SHOEHORN_DRAFT_SHARE", "0.25")
    assert 1e-4 < error(shoehorn.run(request | {"speed": "draft"}).latents, dense.latents) < 0.5


def test_each_shot_goes_on_from_five_frames_and_the_sound_is_joined(shoehorn, ask):
    request = ask(sound=True, fps=16, steps=2, negative_prompt="")
    job = shoehorn.run(request | {"shots": [{}, {"prompt": {"context": "it sits"}, "frames": 13}]})
    assert len(job.frames) == 17
    carried = [Image.fromarray(frame) for frame in job.frames[4:9]]
    second = request | {"prompt": '{"context": "it sits"}', "frames": 13, "seed": request["seed"] + 1}
    expected = run_reference_cosmos(reference_cosmos(request["checkpoint"]), second, "np", video=carried)
    assert np.abs(job.frames[9:] - expected.video[5:] * 255).max() < 0.6
    assert sound_of(job).shape[1] == pytest.approx(48000 * 17 / 16, abs=50)


def test_a_continuation_is_joined_to_its_source_and_finished(shoehorn, ask, clip):
    request = ask(recipe="official", video=clip[0], join=True, width=None, height=None, steps=1, negative_prompt="")
    assert shoehorn.run(request).frames.shape == (12 + 4, 32, 48, 3)
    finished = shoehorn.run(request | {"finish": {"height": 64, "upscaler": "lanczos"}})
    assert finished.frames.shape == (16, 64, 96, 3)


def test_the_fused_kernels_give_the_same_latents(ask, tmp_path):
    """Without a GPU they run in Triton's interpreter."""
    require_triton()
    from backends.engine.kernels.fused import FusedKernels

    app, request = (
        Shoehorn(tmp_path, "cuda:0" if torch.cuda.is_available() else "cpu"),
        ask(prompt="a", frames=1, steps=2),
    )
    engine = app.runner.engine
    engine.kernels = FusedKernels()
    job = app.run(request, dtype="float32", tight_phase="denoise", offload="disk", quantization="none")
    engine.close()
    assert error(job.latents, run_reference_cosmos(reference_cosmos(request["checkpoint"]), request).video) < 1e-4
