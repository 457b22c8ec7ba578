"""Recipes, defaults and rounding."""

import json
import shutil

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

import presets
from backends.adapters.components.wan_vae import VAE_21, VAE_22
from backends.adapters.wan.config import TextConfig
from backends.adapters.wan.variants import VARIANTS
from backends.engine.sampling.schedule import make_schedule
from tests.support.checkpoints import random_picture, reference_pipeline, run_reference
from tests.support.jobs import FIVE_B, I2V, T2V, error


def test_lightning_is_four_euler_steps_at_the_published_timesteps(shoehorn, ask):
    request = ask(T2V, recipe="lightning", steps=None)
    reference = reference_pipeline(request["checkpoint"])
    prompt, _ = reference.encode_prompt(request["prompt"], do_classifier_free_guidance=False, max_sequence_length=512)
    latents = torch.randn(1, 16, 3, 8, 12, generator=torch.Generator().manual_seed(request["seed"]))
    timesteps = [1000, 937.5, 2500 / 3, 625, 0]
    with torch.no_grad():
        for step, expert in enumerate([reference.transformer] * 2 + [reference.transformer_2] * 2):
            velocity = expert(latents, torch.tensor([timesteps[step]]), prompt).sample
            latents = latents + (timesteps[step + 1] - timesteps[step]) / 1000 * velocity
    job = shoehorn.run(request)
    assert error(job.latents, latents) < 1e-4
    assert any("distilled" in warning for warning in job.result["warnings"])


@pytest.mark.parametrize(("model", "high"), [(T2V, 26), (I2V, 15)])
def test_official_recipe_switches_experts_where_wan_does(model, high):
    recipe, boundary = presets.recipe("wan", "official", model), VARIANTS[model].boundary
    schedule = make_schedule("unipc", recipe["steps"], recipe["shift"])
    assert schedule.steps_of_experts(boundary) == [range(high), range(high, 40)]
    assert schedule.timesteps[0] == 999


def test_a_folders_own_scheduler_is_used(shoehorn, ask, tmp_path):
    request = ask()
    request["checkpoint"] = str(shutil.copytree(request["checkpoint"], tmp_path / "euler"))
    reference = reference_pipeline(request["checkpoint"])
    reference.scheduler = FlowMatchEulerDiscreteScheduler(shift=7)
    reference.scheduler.save_pretrained(tmp_path / "euler/scheduler")
    job = shoehorn.run(request)
    assert job.result["request"]["shift"] == 7
    assert error(job.latents, run_reference(reference, request)) < 1e-4


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (FIVE_B, {"width": 1280, "height": 704, "frames": 121, "fps": 24, "steps": 50, "shift": 5, "guidance": 5}),
        (T2V, {"width": 1280, "height": 720, "frames": 81, "fps": 16, "steps": 40, "guidance": 4, "guidance_2": 3}),
    ],
)
def test_official_defaults(shoehorn, model, expected):
    request = shoehorn.plan({"model": model, "prompt": "a fox"}).task.request.model_dump()
    assert {name: request[name] for name in expected} == expected
    assert request["negative_prompt"].startswith("色调艳丽")


def test_every_rounding_is_shown(shoehorn, ask):
    job = shoehorn.run(ask(width=100, height=40, frames=8, steps=1))
    assert job.frames.shape == (9, 32, 96, 3)
    text = " ".join(job.result["warnings"])
    assert all(words in text for words in ("96, not 100", "32, not 40", "9 frames, not 8"))


def test_the_size_follows_the_picture(shoehorn, tmp_path):
    request = {
        "model": I2V,
        "prompt": "",
        "recipe": "lightning",
        "image": random_picture(tmp_path / "a.png", (300, 520)),
    }
    sizes = [
        shoehorn.plan(request | fields).task.request.clip
        for fields in ({}, {"width": 240}, {"width": 320, "height": 320})
    ]
    assert [(clip.width, clip.height) for clip in sizes] == [(480, 832), (240, 416), (320, 320)]
    assert any(
        "cropped to 320x320" in notice for notice in shoehorn.plan(request | {"width": 320, "height": 320}).notices
    )


def test_the_result_holds_a_request_that_repeats_it(shoehorn, ask):
    first = shoehorn.run(ask(I2V, seed=None, recipe="official", steps=2))
    again = shoehorn.run(json.loads((first.out / "result.json").read_text("utf-8"))["request"])
    assert torch.equal(first.latents, again.latents)
    assert shoehorn.run(ask(seed=None, steps=1, frames=1)).result["request"]["seed"] != first.result["request"]["seed"]


def test_lightning_loras_come_with_the_default_weights_only(shoehorn, ask):
    def loras(request):
        return [download.name for download in shoehorn.plan(request).task.downloads if "lora" in download.name]

    default = {"model": T2V, "prompt": "a fox", "recipe": "lightning"}
    assert ["high_noise" in name for name in loras(default)] == [True, False]
    assert loras(default | {"lightning_loras": False}) == loras(ask(T2V, recipe="lightning")) == []
    assert len(loras(ask(T2V, recipe="lightning", lightning_loras=True))) == 2


def test_full_size_shapes_give_the_published_parameter_counts():
    def count(shapes):
        return sum(torch.Size(shape).numel() for shape in shapes.values())

    experts = [count(VARIANTS[model].transformer.shapes()) for model in (FIVE_B, T2V, I2V)]
    assert experts == [4_999_787_712, 14_288_491_584, 14_288_901_184]
    assert count(TextConfig().shapes()) == 5_680_910_336
    assert [count(vae.encoder_shapes() | vae.decoder_shapes()) for vae in (VAE_21, VAE_22)] == [
        126_892_531,
        704_688_668,
    ]
