"""Installing the guardrail, and running NVIDIA's real package on stand-in weights."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from backends.adapters.components import guardrail
from backends.errors import BadInput, Cancelled, JobFailed
from backends.jobs import doctor, guardrail_setup
from backends.store import hub as hub_module
from tests.support.cosmos import COSMOS
from tests.support.guardrail_weights import BAFFLING_WORD, UNSAFE_WORD, serve_guardrail
from tests.support.hub import TOKEN, using_hub
from tests.support.jobs import Recorder
from tests.support.transfer import moving_blocks, transfer_request

FAKE_PIP = """
import pathlib, sys
package = pathlib.Path(sys.argv[sys.argv.index("--target") + 1], "cosmos_guardrail")
package.mkdir(parents=True)
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With the guardrail's files, on a machine that has nothing of it."""
    monkeypatch.setattr(guardrail, "PACKAGES", tmp_path / "environment/guardrail")
    monkeypatch.setitem(sys.modules, "cosmos_guardrail", None)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub home"))
    guardrail.PACKAGES.parent.mkdir()
    with using_hub(tmp_path, monkeypatch) as server:
        serve_guardrail(server, tmp_path / "qwen")
        yield server


def use_pip(monkeypatch, script):
    monkeypatch.setattr(guardrail_setup, "PIP", (sys.executable, "-c", script))


def test_one_action_installs_the_real_package_which_then_works_without_cuda(hub, monkeypatch):
    try:
        with pytest.raises(hub_module.Gated, match=guardrail_setup.TERMS_URL):
            guardrail_setup.install(Recorder())
    except JobFailed as error:
        if "pip could not" not in str(error):
            raise
        pytest.skip("needs a package index")
    assert (guardrail_setup.state().is_installed, guardrail_setup.state().is_ready, hub.starts) == (True, False, [])
    assert not list(guardrail.PACKAGES.glob("cv2*")) + list(guardrail.PACKAGES.glob("torch"))

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with monkeypatch.context() as patch:
        patch.setattr(guardrail, "import_problem", lambda *_: None)  # It has just been tried, and takes seconds.
        guardrail_setup.install(Recorder())
    assert guardrail_setup.state().is_ready
    assert not [path for _, path in hub.requests if "unused" in path]

    hub.requests.clear()
    frames = moving_blocks(2, (64, 48)) // 2 + np.random.default_rng(0).integers(0, 128, (2, 48, 64, 3), np.uint8)
    with closing(guardrail.CheckerProcess(guardrail.PACKAGES, lambda: None)) as checker:
        assert checker.objection_to("a red 狐 runs") is None
        assert "Exact Match Word: bleeding" in checker.objection_to("a bleeding fox")
        assert "Censored Prompt: **** it" in checker.objection_to("darn it")
        assert "Qwen3Guard. Safety: Unsafe" in checker.objection_to(f"a fox with a {UNSAFE_WORD}")
        pixelated = checker.check_video_safety(frames)
        with pytest.raises(ChildProcessError, match="no verdict"):
            checker.objection_to(f"a {BAFFLING_WORD}")
    assert pixelated.shape == frames.shape
    assert len(np.unique(pixelated.reshape(-1, 3), axis=0)) < len(np.unique(frames.reshape(-1, 3), axis=0)) / 10
    assert hub.requests == []


def test_a_package_that_does_not_import_is_left_out_and_doctor_sees_through_one(hub, monkeypatch):
    use_pip(monkeypatch, FAKE_PIP)
    monkeypatch.setattr(guardrail, "import_problem", lambda *_: "No module named 'libGL'")
    with pytest.raises(JobFailed, match=r"does not work here.*libGL"):
        guardrail_setup.install(Recorder())
    assert not [path for path in guardrail.PACKAGES.parent.iterdir() if path.is_dir()]
    assert guardrail.HOW_TO_GET in doctor.examine_guardrail().fix
    (guardrail.PACKAGES / "cosmos_guardrail").mkdir(parents=True)
    assert "cannot be imported" in doctor.examine_guardrail().state


def test_a_damaged_package_passes_nothing(hub):
    (guardrail.PACKAGES / "cosmos_guardrail").mkdir(parents=True)
    (guardrail.PACKAGES / "torch.py").write_text("import no_such_module")
    with pytest.raises(JobFailed, match=r"nothing has passed it.*No module named 'no_such_module'.*app\.py guardrail"):
        guardrail.check_text("a fox", None)


def test_pips_failure_is_quoted_and_both_pip_and_the_checker_can_be_cancelled(hub, monkeypatch):
    def cancel(_):
        raise Cancelled

    use_pip(monkeypatch, "raise SystemExit('ERROR: No space left')")
    with pytest.raises(JobFailed, match=r"pip could not.*No space left"):
        guardrail_setup.install(Recorder())
    before = set(psutil.Process().children())
    use_pip(monkeypatch, "import time; time.sleep(600)")
    with pytest.raises(Cancelled):
        guardrail_setup.install(Recorder(cancel))
    guardrail.PACKAGES.mkdir()
    (guardrail.PACKAGES / "torch.py").write_text("import time; time.sleep(600)")
    with pytest.raises(Cancelled):
        guardrail.check_text("a fox", None, cancel)
    assert set(psutil.Process().children()) <= before


def test_an_opencv_that_a_plain_pip_install_broke_is_restored(monkeypatch):
    commands = []
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name])
    monkeypatch.setattr(guardrail_setup, "_pip", lambda _, *words: commands.append(" ".join(words)))
    guardrail_setup._mend_opencv(lambda: None)
    assert commands == []
    monkeypatch.setattr(guardrail_setup, "opencv_problem", lambda: "ImportError: libGL.so.1")
    guardrail_setup._mend_opencv(lambda: None)
    assert commands[0] == "uninstall --yes opencv-python"
    assert commands[1].startswith("install --force-reinstall --no-deps opencv-python-headless==")


def test_an_older_package_does_not_count(monkeypatch, tmp_path):
    (tmp_path / "cosmos_guardrail.py").touch()
    monkeypatch.setattr(guardrail, "PACKAGES", tmp_path / "none")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("importlib.metadata.version", {"cosmos_guardrail": "0.3.1"}.get)
    with pytest.raises(BadInput, match=r"too old.*python app\.py guardrail"):
        guardrail.require_package(None, "")


def test_without_the_package_a_job_is_refused_but_can_be_planned(hub, shoehorn):
    request = {"model": COSMOS, "prompt": "a fox", "frames": 1, "width": 256, "height": 256}
    assert shoehorn.plan(request).plan.phases[0].name == "check_text"
    with pytest.raises(BadInput, match=r'python app\.py guardrail.*"guardrail" to false'):
        shoehorn.run(request)


@pytest.mark.parametrize("family", ["cosmos", "transfer"])
def test_a_first_job_plans_the_guardrails_files_and_work_and_meets_its_gate_first(hub, shoehorn, pictures, family):
    (guardrail.PACKAGES / "cosmos_guardrail").mkdir(parents=True)
    request = {"model": COSMOS, "prompt": "a fox", "frames": 9, "width": 256, "height": 256}
    if family == "transfer":
        request = transfer_request(Path(), pictures["image"], checkpoint=None)
    job = shoehorn.plan(request, quantization="nf4")
    assert set(guardrail.DOWNLOADS) < set(job.task.downloads)
    assert job.plan.phase("check_frames").seconds > job.plan.phase("check_text").seconds > 1
    for download in set(job.task.downloads) - set(guardrail.DOWNLOADS):
        repo = f"{download.repo}@{download.revision}".removesuffix("@main")
        names = [download.name] if hasattr(download, "name") else download.patterns
        hub.files |= {(repo, name.replace("*", "a")): b"large" for name in names}
    with pytest.raises(hub_module.Gated, match=guardrail.WEIGHTS):
        hub_module.fetch(job.task.downloads, Recorder())
    assert hub.starts == []
