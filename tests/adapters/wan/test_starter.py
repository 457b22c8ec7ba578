"""The starter that comes with Shoehorn makes what it is asked for, as stock diffusers does from the same folder."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from backends.adapters.wan.variants import STARTER
from backends.store.catalogue import Catalogue
from tests.support.checkpoints import reference_pipeline, run_reference
from training.scenes import SCENES, Scene
from training.scorer import UNCLEAR, read_clip

# Every shape and direction. Training left out the last two.
ASKED = [
    Scene("red", "circle", "left"),
    Scene("green", "triangle", "right"),
    Scene("blue", "square", "down"),
    Scene("white", "circle", "up"),
]


def ask(prompt, **fields):
    return {"model": "starter", "prompt": prompt, "seed": 1, "format": "png"} | fields


@pytest.fixture
def blue_square(tmp_path):
    picture = Image.new("RGB", (64, 64), "grey")
    ImageDraw.Draw(picture).rectangle((22, 22, 41, 41), (30, 50, 230))
    picture.save(tmp_path / "square.png")
    return str(tmp_path / "square.png")


def test_it_is_small_and_needs_no_download(shoehorn):
    catalogue = Catalogue(shoehorn.home, "auto")
    assert catalogue.entry("starter").downloads == ()
    assert catalogue.remove("starter") == 0
    assert 1e6 < sum(path.stat().st_size for path in STARTER.folder.rglob("*.*")) <= 12e6
    assert set(STARTER.example_prompts) <= {scene.prompt for scene in SCENES}


@pytest.mark.parametrize("recipe", ["official", "lightning", "diffusers"])
def test_every_recipe_has_the_trained_size(shoehorn, recipe):
    request = shoehorn.plan(ask("a circle", recipe=recipe)).task.request
    assert ((request.width, request.height), request.frames) == (*STARTER.trained_sizes, STARTER.trained_frames)


def test_text_to_video(shoehorn):
    assert sum(scene.is_held_out for scene in ASKED) == 2
    jobs = [shoehorn.run(ask(scene.prompt, seed=seed)) for seed, scene in enumerate(ASKED)]
    assert [read_clip(job.frames) for job in jobs] == ASKED
    assert (jobs[0].frames.shape, jobs[0].result["warnings"]) == ((17, 64, 64, 3), [])


def test_text_to_image(shoehorn):
    assert read_clip(shoehorn.run(ask("A green circle.", frames=1)).frames) == Scene("green", "circle", UNCLEAR)


@pytest.mark.parametrize("speed", ["exact", "fastest"])
def test_image_to_video(shoehorn, blue_square, speed):
    frames = shoehorn.run(ask("a square moving left", image=blue_square, speed=speed)).frames
    assert read_clip(frames) == Scene("blue", "square", "left")
    assert np.abs(frames[0] - np.array(Image.open(blue_square), float)).mean() < 6


@pytest.mark.parametrize("with_image", [False, True])
@torch.no_grad()
def test_reference_diffusers_gives_the_same_clip(shoehorn, blue_square, with_image):
    request = ask("A BLUE square, 猫 drifting left", recipe="diffusers", width=64, height=64, frames=9, steps=4)
    request |= {"guidance": 2} | ({"image": blue_square} if with_image else {})
    expected = run_reference(reference_pipeline(STARTER.folder, with_image), request, "np")[0] * 255
    assert expected.std() > 10
    assert np.abs(shoehorn.run(request).frames - expected).max() < 0.6
