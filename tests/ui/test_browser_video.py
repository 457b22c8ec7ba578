"""The Image / Video tab, in a real browser."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from backends.adapters import MODELS
from backends.media.video import write_frames
from tests.support.jobs import FIVE_B, I2V

PLAYABLE = "() => document.querySelector('#video video')?.readyState >= 2"


def fill(page, checkpoint, **fields):
    if page.get_by_label("Model", exact=True).input_value().startswith("Starter"):
        choose_model(page, MODELS[FIVE_B])
    page.get_by_text("Sampling", exact=True).click()
    page.get_by_text("Your own weights").click()
    for name, value in ({"checkpoint": checkpoint, "width": 96, "height": 64, "steps": 3} | fields).items():
        page.locator(f"#{name}").get_by_role("textbox").fill(str(value))


def choose_model(page, label):
    page.get_by_label("Model", exact=True).click()
    page.get_by_role("option", name=label).click()
    expect(page.locator("#starter")).to_be_hidden()


def generate(page):
    page.get_by_role("button", name="Generate").click()


def test_a_prompt_becomes_a_playable_video(page, server, checkpoints):
    prompt = "**a red fox**: <img src=x onerror=alert(1)>\nruns?"
    fill(page, checkpoints[FIVE_B], prompt=prompt, frames=16, seed=2**62 + 1)
    expect(page.locator("#verdict")).to_contain_text("17 frames, not 16")
    expect(page.locator("#vram")).to_contain_text("RAM")
    generate(page)
    page.wait_for_function(PLAYABLE)
    facts = page.evaluate(
        "() => (v => [v.videoWidth, v.videoHeight, v.duration])(document.querySelector('#video video'))"
    )
    assert facts == [96, 64, pytest.approx(17 / 24, abs=0.01)]
    expect(page.locator("#summary")).to_contain_text(prompt)
    expect(page.locator("#summary")).to_contain_text(f"seed {2**62 + 1}")

    page.reload()
    page.wait_for_function(PLAYABLE)
    if sys.platform == "linux":
        assert "libtorch" not in Path(f"/proc/{server.pid}/maps").read_text()


def test_a_refusal_then_progress_preview_and_cancel_then_an_image(page, checkpoints):
    fill(page, "./no <b>such</b> folder", prompt="a blue cat", steps=1000)
    generate(page)
    expect(page.locator("#refusal")).to_contain_text("no <b>such</b> folder does not exist")
    page.locator("#checkpoint").get_by_role("textbox").fill(str(checkpoints[FIVE_B]))
    generate(page)
    expect(page.locator("#status")).to_contain_text("of 1000")
    expect(page.locator("#status")).to_contain_text("left")
    expect(page.get_by_alt_text("Preview")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("Cancelled")

    page.locator("#steps").get_by_role("textbox").fill("2")
    page.get_by_label("Image", exact=True).check()
    generate(page)
    page.wait_for_function("() => document.querySelector('#picture img')?.naturalWidth === 96")


def test_first_and_last_frame_with_the_panels_settings(page, server, checkpoints, pictures, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.effect_noise((96, 48), 60).convert("RGB").save(tmp_path / "手机 photo.JPG", exif=exif)
    page.get_by_label("8 GB").check()
    page.get_by_text("Memory settings").click()
    for label, choice in (("Model", "Wan 2.2 A14B (image)"), ("Offload", "disk"), ("Quantization", "int8")):
        page.get_by_label(label, exact=True).click()
        page.get_by_role("option", name=choice).click()
    expect(page.locator("#recipe input")).to_have_value("lightning")
    fill(page, checkpoints[I2V], prompt="the snow", frames=5, width=32, height="")
    for name, path in (("image", tmp_path / "手机 photo.JPG"), ("last_image", pictures["last_image"])):
        page.locator(f"#{name} input[type=file]").set_input_files(path)
        expect(page.locator(f"#{name} img")).to_be_visible()
    generate(page)
    expect(page.locator("#summary")).to_contain_text("32x64")
    result = json.loads(max(server.home.glob("outputs/*/result.json")).read_text("utf-8"))
    assert (result["plan"]["offload"], result["plan"]["quantization"]) == ("disk", "int8")
    assert (bool(result["request"]["last_image"]), result["request"]["recipe"]) == (True, "lightning")


def test_cosmos_asks_about_the_guardrail_once_and_makes_an_image_and_a_clip_with_sound(page, cosmos, tmp_path):
    def choose_cosmos():
        page.get_by_label("Model", exact=True).click()
        page.get_by_role("option", name="Cosmos 3 Nano").click()
        expect(page.locator("#guardrail")).to_be_visible()

    choose_cosmos()
    expect(page.locator("#guardrail-explanation")).to_contain_text(re.compile("pixelates faces.*gated"))
    fill(page, cosmos, prompt="a robot", width=80, height=48)
    page.get_by_label("Image", exact=True).check()
    generate(page)
    expect(page.locator("#refusal")).to_contain_text("Choose whether")
    page.get_by_label("Off", exact=True).check()
    generate(page)
    page.wait_for_function("() => document.querySelector('#picture img')?.naturalWidth === 80")

    page.reload()
    choose_cosmos()
    expect(page.get_by_label("Off", exact=True)).to_be_checked()
    expect(page.locator("#guardrail-explanation")).to_be_hidden()
    fill(page, cosmos, prompt="a robot", width=112, height=48, frames=25)
    page.get_by_label("With sound").check()
    clip = write_frames(np.zeros((6, 48, 112, 3), np.uint8), tmp_path, "h264", 24)
    page.locator("#continued input[type=file]").set_input_files(clip)
    expect(page.locator("#continued")).to_contain_text("KB")
    generate(page)
    expect(page.locator("#summary")).to_contain_text("112x48")
    page.wait_for_function(PLAYABLE)
    page.evaluate("() => { document.querySelector('#video video').play().catch(() => {}) }")
    page.wait_for_function("() => document.querySelector('#video video').webkitAudioDecodedByteCount > 0")
