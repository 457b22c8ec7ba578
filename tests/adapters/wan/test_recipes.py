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
from backends.engine.sampling.solver import Solver, step_seed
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


def test_the_5bs_lightning_is_fastwans_lora_with_its_own_sampler(shoehorn, ask):
    default = shoehorn.plan({"model": FIVE_B, "prompt": "a fox", "recipe": "lightning"}).task
    assert any("FastWan" in download.name for download in default.downloads)
    assert (default.request.sampler, default.schedule.timesteps) == ("dmd", [1000, 757, 522])
    assert shoehorn.plan(ask(recipe="lightning", steps=None)).task.schedule.timesteps[1] == 937.5


def test_dmd_is_diffusers_stochastic_euler_and_resumes_with_the_same_noise(tmp_path):
    schedule = make_schedule("dmd", 3, 8.0)
    stock = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    stock.set_timesteps(sigmas=schedule.sigmas[:-1])
    start, *velocities = torch.randn(4, 1, 16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    solver = Solver(schedule, start, seed=5)
    expected = start
    for step, (timestep, velocity) in enumerate(zip(stock.timesteps, velocities, strict=True)):
        resumed = Solver(schedule, solver.latents, seed=5)
        resumed.done = step
        generator = torch.Generator().manual_seed(step_seed(5, step))
        expected = stock.step(velocity, timestep, expected, generator=generator).prev_sample
        for each in (solver, resumed):
            each.step(velocity)
            assert error(each.latents, expected) < 1e-6
    assert len({step_seed(seed, step) for seed in range(3) for step in range(3)}) == 9


@pytest.mark.parametrize(("boundary", "phases"), [(0, "high"), (0.6, "high low"), (1, "low")])
def test_boundary_moves_the_switch_as_in_reference(shoehorn, ask, boundary, phases):
    request = ask(T2V, boundary=boundary, width=32, height=32, frames=5, guidance=3, guidance_2=2)
    reference = reference_pipeline(request["checkpoint"])
    reference.register_to_config(boundary_ratio=boundary)
    job = shoehorn.run(request)
    assert error(job.latents, run_reference(reference, request)) < 1e-4
    assert [name.removeprefix("denoise_") for name in job.result["seconds"] if "denoise" in name] == phases.split()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"negative_prompt": "blurry", "guidance": 1}, "no effect at a guidance of 1"),
        ({"prompt": "a (blue:1.4) fox"}, "reads (blue:1.4) as plain text"),
        ({"negative_prompt": "(bad hands: .8)"}, "reads (bad hands: .8) as plain text"),
        ({"guidance": 1}, None),
        ({"negative_prompt": "blurry", "prompt": "a fox (at 12:30), wide (2.39:1), (camera: 35 mm)"}, None),
    ],
)
def test_what_a_prompt_says_to_no_effect_is_noticed(shoehorn, fields, words):
    plan = shoehorn.plan({"model": FIVE_B, "prompt": "a fox"} | fields)
    assert [words in notice for notice in plan.notices if "no effect" in notice] == ([True] if words else [])
