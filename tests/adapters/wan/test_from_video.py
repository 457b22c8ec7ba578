"""Continuing, restyling and refining a clip."""

import subprocess
import wave
from itertools import pairwise

import numpy as np
import pytest
import torch
from diffusers import WanVideoToVideoPipeline
from PIL import Image
from safetensors.torch import load_file

from backends.adapters import adapter_for
from backends.adapters.contract import Result
from backends.adapters.reference import call_arguments
from backends.errors import BadInput
from backends.media.ffmpeg import ffmpeg_path
from backends.media.footage import open_footage
from tests.support.checkpoints import (
    LIGHTNING_SIGMAS,
    embedded,
    encoded,
    random_picture,
    reference_pipeline,
    run_reference,
    seeded_noise,
)
from tests.support.jobs import FIVE_B, I2V, T2V, error

TINY = {"width": 32, "height": 32, "steps": 2, "guidance": 1}
STARTER = {"model": "starter", "prompt": "a red circle moving left", "steps": 4, "guidance": 1, "seed": 1}


def folder_of_frames(folder, count, size=(32, 32)):
    folder.mkdir()
    return [Image.open(random_picture(folder / f"{index}.png", size, index)) for index in range(count)]


@pytest.fixture(scope="module")
def phone_clip(tmp_path_factory):
    """One second at 30 frames a second, with a tone."""
    path = tmp_path_factory.mktemp("phone") / "我的 clip.MP4"
    sources = ("-f", "lavfi", "-i", "testsrc=size=192x96:rate=30:d=1", "-f", "lavfi", "-i", "sine=d=1")
    subprocess.run([ffmpeg_path(), "-v", "error", *sources, "-pix_fmt", "yuv420p", "-f", "mp4", path], check=True)
    return str(path)


@pytest.mark.parametrize("model", [FIVE_B, I2V])
def test_a_continuation_is_the_stock_pipelines_from_the_last_frame(shoehorn, ask, tmp_path, model):
    source = folder_of_frames(tmp_path / "source", 11)
    request = ask(model, **TINY, image=None, video="source")
    stock = reference_pipeline(request["checkpoint"], with_image=True)
    alone = shoehorn.run(request)
    assert error(alone.latents, run_reference(stock, request | {"image": tmp_path / "source/10.png"})) < 1e-4
    assert len(alone.frames) == 9
    joined = shoehorn.run(request | {"join": True})
    assert np.array_equal(joined.frames, np.concatenate([np.stack(source), alone.frames[1:]]))


def test_a_joined_clip_keeps_its_pace_and_its_sound(shoehorn, phone_clip):
    request = STARTER | {"video": phone_clip, "join": True, "frames": 9}
    job = shoehorn.run(request)
    made = open_footage(job.out / "video.mp4", "video")
    assert (made.size, len(made), made.has_sound) == ((80, 32), 8 + 8, True)
    assert made.rate == pytest.approx(7.5, abs=0.01)
    assert any("has 30 frames a second and is read at 7.5" in warning for warning in job.result["warnings"])
    with wave.open(str(shoehorn.run(request | {"format": "png"}).out / "sound.wav")) as sound:
        rate = sound.getframerate()
        samples = np.abs(np.frombuffer(sound.readframes(sound.getnframes()), np.int16))
    assert len(samples) / rate == pytest.approx(16 / 7.5, abs=0.01)
    assert samples[:rate].mean() > 1000 > samples[round(1.1 * rate) :].max()


@pytest.mark.parametrize(("strength", "steps_run"), [(0.5, 3), (1, 6)])
def test_restyling_is_the_stock_video_to_video_pipeline(shoehorn, ask, tmp_path, strength, steps_run):
    source = folder_of_frames(tmp_path / "source", 9, (40, 24))
    request = ask(T2V, **TINY, frames=None, video="source", strength=strength, boundary=0) | {"steps": 6, "guidance": 3}
    parts = reference_pipeline(request["checkpoint"]).components
    stock = WanVideoToVideoPipeline(**{name: part for name, part in parts.items() if name != "transformer_2"})
    expected = stock(source, **call_arguments(request), strength=strength, output_type="latent").frames
    job = shoehorn.run(request)
    assert error(job.latents, expected) < 1e-4
    assert job.result["passes"]["run"] == 2 * steps_run


def test_refining_plans_only_the_last_steps(shoehorn, phone_clip):
    request = {"model": T2V, "recipe": "lightning", "prompt": "a fox", "video": phone_clip, "strength": 0.2}
    job = shoehorn.plan(request | {"height": 720})
    assert [phase.name for phase in job.plan.phases] == ["text", "encode_video", "denoise_low", "decode", "join"]
    assert job.task.links[0].step.clip.schedule.timesteps == [625]
    assert (job.task.media.size, job.task.media.frames, job.task.media.has_sound) == ((1440, 720), 15, True)
    assert any("so one is run" in notice for notice in job.notices)


def test_a_long_clip_is_restyled_whole_in_windows(shoehorn, tmp_path):
    (tmp_path / "source").mkdir()
    source = np.full((38, 64, 64, 3), 128, np.uint8)
    for index, frame in enumerate(source):
        frame[24:44, 42 - index : 62 - index] = (230, 30, 30)
        Image.fromarray(frame).save(tmp_path / f"source/{index}.png")
    request = STARTER | {"prompt": "a red square moving left", "video": "source", "strength": 0.1, "steps": 10}
    job = shoehorn.run(request | {"format": "png"})
    assert [shot["frames"] for shot in job.result["shots"]] == [17, 16, 5]
    nearest = [np.abs(source.astype(int) - frame).mean((1, 2, 3)).argmin() for frame in job.frames]
    assert np.abs(np.array(nearest) - np.arange(38)).mean() < 0.6
    assert [phase.name for phase in shoehorn.plan(job.result["request"]).plan.phases] == ["join"]


def test_a_text_models_next_window_sees_the_one_before_at_each_noise_level(shoehorn, ask, tmp_path):
    source = folder_of_frames(tmp_path / "source", 13)
    request = ask(T2V, **TINY, recipe="lightning", video="source", strength=0.5, shots=[{}, {}]) | {"steps": 4}
    job = shoehorn.run(request)
    assert len(job.frames) == 13
    stock = reference_pipeline(request["checkpoint"])
    held = encoded(stock, job.frames[4:9])
    prompt = embedded(stock, request["prompt"])
    noise = seeded_noise(request["seed"] + 1, 16, 3, 4, 4)
    latents = encoded(stock, source[4:]).lerp(noise, LIGHTNING_SIGMAS[2])
    for sigma, next_sigma in pairwise(LIGHTNING_SIGMAS[2:]):
        latents[:, :, :2] = held.lerp(noise[:, :, :2], sigma)
        velocity = stock.transformer_2(latents, torch.tensor([1000 * sigma]), prompt).sample.detach()
        latents = latents + (next_sigma - sigma) * velocity
    assert error(load_file(job.out / "latents.safetensors")["shot 2/latents"][:, :, 2:], latents[:, :, 2:]) < 1e-4


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"strength": 0.5}, 'needs a "video"'),
        ({"join": True}, 'needs a "video"'),
        ({"video": "source", "join": True, "strength": 0.5}, "not continued"),
        ({"video": "source", "image": "source/0.png"}, "Keep one"),
        ({"video": "source", "shots": [{"cut": True}]}, "go unused"),
        ({"video": "source", "motion_frames": 5}, "has 3 frames"),
        ({"video": "source", "frames": 1}, "at least 5"),
        ({"video": "source", "strength": 0.5, "shots": [{}, {}]}, "Shot 2: .* ends before it"),
        ({"video": "missing.mp4"}, "does not exist"),
        ({"video": "source", "model": "wan21-t2v-1.3b"}, "cannot go on"),
    ],
)
def test_what_does_not_go_together_is_refused(shoehorn, tmp_path, fields, words):
    folder_of_frames(tmp_path / "source", 3)
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(STARTER | fields)


def follow_up(label, request, path, kind="video"):
    [offered] = [each for each in adapter_for(FIVE_B).follow_ups if each.label == label]
    return offered.request(Result(request, path, kind, request["prompt"]))


@pytest.mark.parametrize("recipe", ["lightning", "svi"])
def test_a_draft_film_is_refined_shot_for_shot_and_continued(shoehorn, tmp_path, recipe):
    shots = [{"prompt": "a fox"}, {"prompt": "it sits"}, {"prompt": "a hen", "cut": True}]
    draft = shoehorn.plan({"model": T2V, "recipe": recipe, "width": 64, "height": 32, "frames": 9, "shots": shots}).task
    folder_of_frames(tmp_path / "draft", draft.media.frames, (64, 32))
    made = draft.request.model_dump(mode="json")
    refined = shoehorn.plan(follow_up("Refine", made, tmp_path / "draft")).task
    assert refined.media.size == (1360, 672)
    assert [link.step.media.frames for link in refined.links] == [link.step.media.frames for link in draft.links]
    assert [link.step.clip.passes.total for link in refined.links[:-1]] == [1, 1, 1]
    continued = shoehorn.plan(follow_up("Continue", made, tmp_path / "draft")).task
    assert continued.media.frames == draft.media.frames + (76 if recipe == "svi" else 80)
    assert (continued.request.prompt, continued.media.size) == ("a hen", (64, 32))
    assert continued.links[0].step.clip.request.lightning_loras
    carried = follow_up("Continue", made | {"steps": 6}, tmp_path / "draft")
    assert carried.keys() & {"steps", "shift", "guidance", "guidance_2", "lightning_loras"} == {"steps"}


@pytest.mark.parametrize("finish", [{"fps": 16}, {"loop": True, "loop_style": "bounce"}])
def test_what_is_made_of_finished_frames_keeps_their_length(shoehorn, finish):
    job = shoehorn.run(STARTER | {"frames": 9, "steps": 1, "format": "png", "finish": finish})
    made, frames = job.result["request"], job.out / "frames"
    finished = job.result["finished"]
    refined = shoehorn.plan(follow_up("Refine", made, frames)).task.media
    assert (refined.frames, refined.fps) == (finished["frames"], finished["fps"])
    [by_transfer] = adapter_for("cosmos-transfer25").follow_ups
    assert by_transfer.request(Result(made, frames, "video", ""))["fps"] == finished["fps"]


def test_an_image_is_restyled_to_an_image_and_animated_by_its_own_model(shoehorn, tmp_path):
    job = shoehorn.run(STARTER | {"video": random_picture(tmp_path / "a.png", (64, 64)), "strength": 0.5})
    assert job.result["outputs"][0] == "image.png"
    assert job.latents.shape == torch.Size([1, 16, 1, 8, 8])
    animated = shoehorn.plan(follow_up("Animate", job.result["request"], job.out / "image.png", "image"))
    assert (animated.task.request.model, animated.task.media.frames, animated.download_bytes) == ("starter", 17, 0)
