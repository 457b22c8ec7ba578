"""The demo checkpoints run every model end to end, with no hub and no guardrail package."""

import subprocess
import sys

import pytest
import soundfile

from backends.adapters import MODELS
from backends.errors import BadInput
from backends.jobs.demo import demo_fields, demo_folder
from backends.store.home import Home
from tests.support.cosmos import COSMOS, EDGE
from tests.support.jobs import FIVE_B, I2V, T2V
from tests.support.processes import ROOT
from tests.support.transfer import TRANSFER, moving_blocks, save_frames
from tests.support.yue2 import YUE2

BUILD = (
    "import sys, pathlib, backends.jobs.demo as demo; demo.demo_fields(demo.Home(pathlib.Path(sys.argv[1]))); "
    "sys.exit('torch' in sys.modules)"
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Built without torch, over what an interrupted build left."""
    home = Home(tmp_path_factory.mktemp("我的 home"))
    (demo_folder(home).with_suffix(".partial") / T2V / "tokenizer").mkdir(parents=True)
    subprocess.run([sys.executable, "-c", BUILD, home.root], cwd=ROOT, check=True)
    return home


def test_every_published_model_has_one_and_it_is_built_once(home):
    def times():
        return {path: path.stat().st_mtime_ns for path in demo_folder(home).rglob("*")}

    before = times()
    assert set(demo_fields(home)) == set(MODELS) - {"starter", "finish"}
    assert times() == before != {}


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (FIVE_B, {}),
        (T2V, {"recipe": "lightning"}),
        (I2V, {"recipe": "diffusers"}),
        (COSMOS, {"sound": True}),
        (EDGE, {}),
    ],
)
def test_clips(home, shoehorn, pictures, model, fields):
    request = {"model": model, "prompt": "a fox 猫", "format": "png"} | demo_fields(home)[model] | fields
    frames = shoehorn.run(request | ({} if model == T2V else {"image": pictures["image"]})).frames
    assert frames.shape == (9, 64, 96, 3)
    assert frames.std() > 10


def test_transfer_with_every_controlnet(home, shoehorn, tmp_path):
    video = save_frames(tmp_path / "source", moving_blocks(12))
    controls = {"edge": {}, "vis": {}, "depth": {"video": video}, "seg": {"video": video}}
    request = {"model": TRANSFER, "prompt": "a car", "video": video, "controls": controls, "format": "png"}
    frames = shoehorn.run(request | demo_fields(home)[TRANSFER] | {"width": 96}).frames
    assert frames.shape == (12, 64, 96, 3)
    assert frames.std() > 10


def test_a_song(home, shoehorn):
    job = shoehorn.run({"model": YUE2, "style": "folk", "lyrics": "la la"} | demo_fields(home)[YUE2])
    sound, rate = soundfile.read(job.out / job.result["outputs"][0])
    assert len(sound) / rate == pytest.approx(3, abs=0.1)
    assert 0.001 < sound.std() < abs(sound).max() < 1


def test_a_home_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(BadInput, match="another --home"):
        demo_fields(Home(tmp_path))
