"""In float32, every mode gives the stock pipeline's result in every offload mode."""

import json

import imageio_ffmpeg
import numpy as np
import pytest
import soundfile
import torch
from diffusers import UniPCMultistepScheduler
from PIL import Image

from backends.engine.audio_vae import config
from backends.media.video import write_frames
from tests.support.cosmos import as_published_nf4, reference_cosmos, run_reference_cosmos
from tests.support.jobs import Shoehorn, error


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

    for offload in ("auto", "none", "phase", "stream", "disk"):
        streams = offload in ("stream", "disk")
        job = shoehorn.run(request, offload=offload, quantization="none", tight_phase="denoise" if streams else None)
        assert (job.phase("denoise")["blocks"]["streamed"] > 0) == streams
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


def test_the_official_recipe_fills_in_a_json_prompt(shoehorn, ask):
    request = ask(
        recipe="official", prompt={"subjects": ["a fox"], "fps": 5}, negative_prompt={"lighting": "flat"}, frames=25
    )
    reference = reference_cosmos(request["checkpoint"])
    reference.scheduler = UniPCMultistepScheduler.from_config(
        reference.scheduler.config, flow_shift=10.0, use_karras_sigmas=False
    )
    reference.register_to_config(use_native_flow_schedule=True)
    filled = {
        "subjects": ["a fox"],
        "fps": 24.0,
        "resolution": {"H": 48, "W": 80},
        "aspect_ratio": "16,9",
        "duration": "1s",
    }
    prompts = {"prompt": json.dumps(filled), "negative_prompt": '{"lighting": "flat"}'}
    switches = dict.fromkeys(("use_system_prompt", "add_resolution_template", "add_duration_template"), False)
    assert (
        error(shoehorn.run(request).latents, run_reference_cosmos(reference, request | prompts, **switches).video)
        < 1e-4
    )


def test_the_fused_kernels_give_the_same_latents(ask, tmp_path):
    """Without a GPU they run in Triton's interpreter."""
    fused = pytest.importorskip("backends.engine.kernels.fused", reason="needs a GPU machine with Triton")
    app, request = (
        Shoehorn(tmp_path, "cuda:0" if torch.cuda.is_available() else "cpu"),
        ask(prompt="a", frames=1, steps=2),
    )
    engine = app.runner.engine
    engine.kernels = fused.FusedKernels()
    job = app.run(request, dtype="float32", tight_phase="denoise", offload="disk", quantization="none")
    engine.close()
    assert error(job.latents, run_reference_cosmos(reference_cosmos(request["checkpoint"]), request).video) < 1e-4
