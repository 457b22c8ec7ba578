"""Every request in the guide runs on the starter or is planned for an 8 GB card, and the Python in the manual works."""

import json
import re

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import shoehorn as api
from backends.adapters import parse_request
from backends.adapters.wan.variants import VARIANTS
from backends.engine.planning.options import MemoryOptions
from backends.jobs.batch.forecast import forecast_batch
from backends.jobs.batch.items import folder_items
from backends.media.video import write_frames
from backends.store.home import Home
from tests.support import files
from tests.support.processes import ROOT
from tests.support.transfer import moving_blocks

FRAMES = moving_blocks(17, (96, 56))


def blocks(pattern, fence):
    """Each fenced block's text, named after its page."""
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in sorted(ROOT.glob(pattern))
        for number, text in enumerate(re.findall(rf"^```{fence}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S), 1)
    ]


def make_stand_ins(request):
    """A small file of the right kind for each one that the reader would bring."""
    for path in (path for path in (*request.inputs(), *request.weight_files()) if not path.exists()):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".png", ".jpg"):
            Image.fromarray(FRAMES[0]).save(path)
        elif path.suffix == ".mp4":
            write_frames(FRAMES, path.parent, "h264", 16, name=path.stem)
        elif path.suffix in (".wav", ".flac", ".mp3"):
            soundfile.write(path, 0.3 * np.sin(np.arange(160_000) / 5), 16_000)
        elif path.suffix == ".safetensors":
            width = VARIANTS[request.model].transformer.hidden_size
            layer = "diffusion_model.blocks.0.self_attn.q"
            files.save(
                path, {f"{layer}.lora_A.weight": torch.ones(1, width), f"{layer}.lora_B.weight": torch.ones(width, 1)}
            )
        else:
            assert not path.suffix, f"This test has no stand-in for {path.name}."
            path.mkdir()
            for index, frame in enumerate(FRAMES):  # Depth in millimetres, which also reads as grey frames.
                Image.fromarray(500 + 200 * frame[:, :, 0].astype(np.uint16)).save(path / f"{index}.png")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOEHORN_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("text", blocks("docs/guide/*.md", "json"))
def test_a_request_in_the_guide_fits_an_8_gb_card(text, tmp_path):
    request = json.loads(text)
    make_stand_ins(parse_request(request, tmp_path))
    plan = api.plan(request, preset="8gb")
    assert (plan.problem, plan.seconds > 0) == (None, True)
    if request["model"] == "starter":
        assert api.run(request | {"steps": 2}, "out", device="cpu").outputs[0].exists()


@pytest.mark.parametrize("text", blocks("docs/*/*.md", "json template"))
def test_a_template_in_the_manual_is_planned_for_a_folder_of_clips(text, tmp_path):
    write_frames(FRAMES, tmp_path / "clips", "h264", 16, name="street")
    (tmp_path / "clips/street.txt").write_text("A street")
    make_stand_ins(parse_request(folder_items(tmp_path / "clips", json.loads(text), tmp_path)[0].request, tmp_path))
    items = folder_items(tmp_path / "clips", json.loads(text), tmp_path)
    forecast = forecast_batch(items, tmp_path / "out", MemoryOptions(preset="8gb"), Home(tmp_path / "home"))
    assert len(forecast.items) > 1
    assert [outlook.error for _, outlook in forecast.items if not outlook.seconds] == []


def test_the_python_pages_examples_run(tmp_path):
    names = {}
    for block in blocks("docs/reference/python.md", "python"):
        exec(block.values[0], names)
    assert names["plan"].fits
    assert names["result"].outputs == [tmp_path / "out/video.mp4"]
    assert [take.seed for take in names["takes"]] == [0, 1]


def test_the_guides_code_carries_a_box_over_to_where_it_is(shoehorn, transfer, tmp_path):
    frames = np.zeros((6, 64, 64, 3), np.uint8)
    boxes = [[(8 + 4 * index, 24, 24 + 4 * index, 40)] for index in range(6)]
    for frame, [(left, top, right, bottom)] in zip(frames, boxes, strict=True):
        frame[top:bottom, left:right] = 255
    video = str(write_frames(frames, tmp_path, "png", 16))
    request = {"model": "cosmos-transfer25", "checkpoint": str(transfer), "stage": "controls", "format": "png"}
    request |= {"video": video, "controls": {"depth": {"video": video}}, "width": 32, "height": 16, "start": 0.125}
    job = shoehorn.run(request | {"fit": "crop"})
    names = {}
    [block] = blocks("docs/guide/dataset.md", "python")
    exec(block.values[0], names)
    found = [[list(Image.fromarray(frame[:, :, 0] > 127).getbbox())] for frame in job.frames]
    assert names["carry_over"](job.out, boxes) == found
    assert len(found) == 4
