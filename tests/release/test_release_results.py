"""Every family makes what the release made, and goes on with what the release began."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file

from backends.adapters import parse_request
from backends.engine.planning.options import MemoryOptions
from backends.errors import Cancelled
from backends.jobs.home import Home
from backends.jobs.runner import Runner
from tests.release import adapter, cases
from tests.release.archive import Frozen
from tests.release.matching import lacking, phases_by_name, released_part
from tests.support.jobs import Finished, Recorder, error

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """With empty caches."""
    made = Runner(Home(tmp_path_factory.mktemp("home")), "cpu")
    yield made
    made.engine.close()


def run(runner, frozen, fields, out, listener=None, **memory):
    request = parse_request(fields, frozen.given)
    return Finished(out, runner.run(request, MemoryOptions(**memory), out, listener or Recorder(), True))


def stored(frozen, name):
    return Finished(frozen.root / name, frozen.result(frozen.root / name))


@pytest.mark.parametrize("name", cases.FINISHED)
def test_a_request_gives_the_releases_result(frozen, runner, tmp_path, name):
    released = stored(frozen, f"finished/{name}")
    job = run(runner, frozen, cases.FINISHED[name], tmp_path, **cases.MEMORY.get(name, {}))
    assert error(job.latents, released.latents) < TOLERANCE
    outputs = job.result["outputs"]
    assert (outputs[0], set(released.result["outputs"]) - set(outputs)) == (released.result["outputs"][0], set())
    if outputs[0] in ("frames", "image.png"):
        assert np.abs(job.frames.astype(int) - released.frames).max() <= 1
    assert released_part(job.result["request"], released.result["request"]) == released.result["request"]
    assert job.result.get("passes") == released.result.get("passes")
    by_phase = ("seconds", "phase_peak_vram_gib", "plan")  # Their phases depend on what is cached.
    assert lacking(job.result, released.result | dict.fromkeys(by_phase)) == []
    assert lacking(job.result["plan"], released.result["plan"] | {"attention": None}) == []


@pytest.mark.parametrize("family", cases.UNFINISHED)
def test_an_unfinished_job_goes_on(frozen, command, family):
    out = frozen.root / "unfinished" / family
    request = frozen.given / f"{family}.json"
    request.write_text(json.dumps(cases.UNFINISHED[family]))
    status, _, said = command("run", request, "--out", out, "--save-latents")
    assert (status, "Resumed after step 1 of 3." in said) == (0, True), said
    assert ("Resumed after chunk 1 of 2." in said) == (family == "transfer")
    unbroken = load_file(frozen.root / f"unbroken/{family}.safetensors")["latents"]
    assert error(stored(frozen, f"unfinished/{family}").latents, unbroken) < TOLERANCE
    assert not (out / ".resume").exists()


def test_an_unfinished_song_keeps_one_score_though_it_is_stopped_again(frozen, runner, tmp_path):
    def stop(progress):
        if progress.phase == "sound":
            raise Cancelled

    out = Frozen(tmp_path, frozen.given).root / "unfinished/song"
    with pytest.raises(Cancelled):
        run(runner, frozen, cases.UNFINISHED["song"], out, Recorder(stop))
    run(runner, frozen, cases.UNFINISHED["song"], out)
    assert [path.name for path in out.glob("*.abc")] == ["score.abc"]


def test_an_adapter_written_for_the_release_plans_runs_and_resumes(frozen, runner, tmp_path):
    def stop(progress):
        if progress.detail.startswith("step 3"):
            raise Cancelled

    with adapter.registered():
        with pytest.raises(Cancelled):
            run(runner, frozen, adapter.REQUEST, tmp_path, Recorder(stop), offload="stream")
        job = run(runner, frozen, adapter.REQUEST, tmp_path, offload="stream")
    released = stored(frozen, "finished/plaid")
    assert error(job.latents, released.latents) < TOLERANCE
    assert job.result["warnings"] == ["Plaid is only a pattern.", "Resumed after step 2 of 4."]
    assert (job.result["outputs"], job.result["threads"]) == (released.result["outputs"], adapter.SIDE)
    assert (tmp_path / "plaid.png").is_file()
    assert phases_by_name(job.result["plan"])["denoise"]["settings"] == {"chunk": adapter.SIDE}
