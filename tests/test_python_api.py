"""`import shoehorn`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shoehorn as api
from backends.engine.streaming.uploader import Uploader
from tests.support.jobs import FIVE_B, T2V
from tests.support.processes import ROOT
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main

STARTER = {"model": "starter", "prompt": "a red circle", "width": 32, "height": 32, "frames": 5, "steps": 3}
STARTER |= {"format": "png"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOEHORN_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def test_planning_imports_no_torch_and_agrees_with_the_command(capsys):
    request = {"model": T2V, "prompt": "a fox", "recipe": "lightning"}
    program = f"""
import json, sys, shoehorn
plan = shoehorn.plan({request}, preset="8GB")
print(json.dumps([plan.fits, plan.seconds, plan.peak_vram_gib, plan.to_json(), "torch" in sys.modules]))
"""
    printed = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, check=True).stdout
    Path("a.json").write_text(json.dumps(request))
    main(parse_arguments(["plan", "a.json", "--preset", "8gb", "--json"]))
    expected = json.loads(capsys.readouterr().out)
    assert json.loads(printed) == [True, expected["seconds"], expected["peak_vram_gib"], expected, False]


def test_a_job_that_does_not_fit_is_an_answer_to_plan_and_an_error_to_run():
    request = {"model": FIVE_B, "prompt": "a fox"}
    plan = api.plan(request, preset="8gb", offload="none")
    assert (plan.fits, "set offload to auto" in plan.problem) == (False, True)
    with pytest.raises(api.BadInput, match="does not fit"):
        api.run(request, "out", device="cpu", budget_gib=0.01)


def test_a_dict_and_a_file_give_the_same_job_and_a_typed_result(tmp_path, pictures):
    heard = []
    request = STARTER | {"seed": np.int64(3), "image": Path(pictures["image"])}
    result = api.run(request, "結果", heard.append, device="cpu")
    assert (result.outputs, result.seed) == ([tmp_path / "結果/frames"], 3)
    assert result.to_json() == json.loads((result.folder / "result.json").read_text("utf-8"))
    assert result.seconds > 0
    assert (heard[0].fraction, heard[-1].fraction) == (0, pytest.approx(1))
    Path("a.json").write_text(json.dumps(result.request))
    again = api.run(Path("a.json"), tmp_path / "again", device="cpu")
    assert again.to_json()["sha256"] == result.to_json()["sha256"]


def test_a_session_keeps_its_model_and_goes_on_after_a_cancel(monkeypatch):
    uploaded = []
    start = Uploader.start
    monkeypatch.setattr(
        Uploader, "start", lambda self, layout, *rest: uploaded.extend(layout.weights) or start(self, layout, *rest)
    )

    def cancel(progress):
        if progress.detail.startswith("step 3"):
            raise api.Cancelled

    def loads_blocks(session):
        uploaded.clear()
        session.run(STARTER, "out")
        return "attn1.to_q.weight" in uploaded

    with api.Session(device="cpu", offload="none") as session:
        assert [loads_blocks(session), loads_blocks(session)] == [True, False]
        assert session.plan(STARTER).fits
        with pytest.raises(api.Cancelled):
            session.run(STARTER, "out", cancel)
        assert "Resumed after step 2 of 3." in session.run(STARTER, "out").warnings
        session.close()
        assert loads_blocks(session)


@pytest.mark.parametrize(
    ("given", "keywords", "words"),
    [
        ([STARTER], {}, "must be a dict or a file's path"),
        ("missing.json", {}, "Cannot read"),
        (STARTER | {"image": np.zeros(3)}, {}, "Give pictures and clips by their paths"),
        (STARTER | {"stepz": 1}, {}, 'Did you mean "steps"'),
        (STARTER | {"vary": {"seed": [1]}}, {}, "batch"),
        (STARTER, {"budget": 7}, 'Did you mean "budget_gib"'),
        (STARTER, {"budget_gib": "7"}, "number of GiB"),
        (STARTER, {"preset": "9gb"}, "8gb"),
        (STARTER, {"home": 3}, "home must be a path"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_input_is_named(given, keywords, words):
    with pytest.raises(api.BadInput, match=words):
        api.plan(given, **keywords)
    with pytest.raises(api.BadInput, match=words):
        api.run(given, "out", **keywords)
    assert not Path("out").exists()
