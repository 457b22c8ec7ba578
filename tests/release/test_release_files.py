"""What the release stored opens whole."""

import io
import json
import shutil
from dataclasses import replace

import pytest

from backends.adapters import parse_request
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.jobs.planning import plan_task, prepare
from backends.jobs.queue.database import Queue
from backends.jobs.queue.export import write_jsonl
from backends.jobs.queue.history import History, request_in
from backends.jobs.queue.showing import thumbnail
from backends.jobs.queue.worker import run_job
from backends.jobs.runner import Runner
from backends.store.home import Home
from backends.store.model_store import ModelStore
from backends.store.preferences import Preferences
from backends.store.timings import Timings
from backends.store.user_presets import Presets
from tests.release import cases
from tests.release.archive import Frozen
from tests.release.matching import released_part


@pytest.fixture(scope="module")
def untouched(frozen, tmp_path_factory):
    """A copy whose caches no job of today's has added to."""
    return Frozen(tmp_path_factory.mktemp("untouched"), frozen.given)


def test_the_history_is_whole(home):
    queue = Queue(home.database)
    jobs = [queue.get(number) for number in (1, 2, 3, 4)]
    assert [job.status for job in jobs] == ["done", "done", "failed", "cancelled"]
    assert (jobs[0].prompt, jobs[1].prompt, jobs[2].error) == ("a red fox 猫", "folk", "The disk is full.")
    assert 2 in [job.id for job in queue.ended("folk")]
    history = History(home, queue)
    assert [history.whole_outputs(job)[0].name for job in jobs[:2]] == ["video.mp4", "audio.mp3"]
    assert thumbnail(history, jobs[0]).is_file()
    write_jsonl(home, queue, exported := io.StringIO())
    rows = {row["job"]: row for row in map(json.loads, exported.getvalue().splitlines())}
    assert (rows[1]["seed"], rows[1]["output"]) == (7, str(home.output_of(1) / "video.mp4"))


def test_the_queue_goes_on_with_its_running_and_its_waiting_job(home):
    queue = Queue(home.database)
    assert (queue.switch("paused"), queue.get(5).progress.detail) == (True, "step 2 of 3")
    queue.set_switch("paused", False)
    queue.release()
    runner = Runner(home, "cpu")
    for _ in range(2):
        run_job(queue.claim(), runner, queue, home)
    runner.engine.close()
    running, waiting = queue.get(5), queue.get(6)
    assert (running.status, waiting.status) == ("done", "done"), (running.error, waiting.error)
    assert "Resumed after step 1 of 3." in running.result["warnings"]
    assert (waiting.result["plan"]["offload"], waiting.result["plan"]["budget_gib"]) == ("stream", 2)


def test_a_job_of_the_history_is_deleted_with_its_files(untouched):
    home = Home(untouched.root / "home")
    History(home, Queue(home.database)).delete(1)
    assert not home.output_of(1).exists()
    assert len(list(home.inputs.iterdir())) == 1  # The jobs that wait have the same picture.


def test_presets_preferences_added_folders_and_timings_hold(frozen, home):
    preset = Presets(home.root).get("my laptop")
    assert (preset.options, preset.speed) == (MemoryOptions("8gb", "stream", "nf4", 5.5), "fast")
    assert preset.defaults["video"] == {
        "model": cases.T2V,
        "recipe": "lightning",
        "width": 640,
        "height": 368,
        "frames": 49,
    }
    assert (preset.defaults["transfer"]["steps"], preset.defaults["music"]["max_minutes"]) == (20, 3)
    assert Preferences(home.preferences).get("guardrail") is False
    loras = frozen.given / "loras"
    assert ModelStore(home.models).folders() == {loras: [loras / "one.safetensors", loras / "two.safetensors"]}
    with_triton = replace(nominal_machine(MemoryOptions("8gb")), has_fused_kernels=True)
    machine = Timings(home).applied_to(with_triton)
    assert (machine.speeds.products, list(machine.past["starter denoise"])) == (12e12, [(1.0, 2.0)])


@pytest.mark.parametrize("name", cases.CACHED)
def test_cached_work_is_not_planned_again(untouched, tmp_path, name):
    def phases(home):
        fields, memory = cases.CACHED[name]
        options = MemoryOptions("8gb", dtype="float32", **memory)
        task = prepare(parse_request(fields, untouched.given), options, home)
        return {phase.name for phase in plan_task(task, options, nominal_machine(options)).plan.phases}

    cached = phases(Home(untouched.root / "home"))
    assert cached == set(untouched.json("cached.json")[name])
    assert phases(Home(tmp_path)) - cached


def test_a_finished_batch_is_still_finished(frozen, command):
    manifest = frozen.root / "batch/manifest.jsonl"
    before = manifest.read_bytes()
    status, _, said = command("batch", frozen.given / "batch.jsonl", "--out", manifest.parent)
    assert (status, said.splitlines()[-1]) == (0, f"{len(cases.BATCH)} skipped."), said
    assert manifest.read_bytes().startswith(before)


@pytest.mark.parametrize(
    "name", ["5b-image/image.png", "starter/video.mp4", "song/audio.flac", "song-guided/audio.mp3"]
)
def test_a_results_tag_gives_its_request(frozen, name):
    path = frozen.root / "finished" / name
    tagged = json.loads(frozen.moved(json.dumps(request_in(path))))
    released = frozen.result(path.parent)["request"]
    assert released_part(parse_request(tagged, frozen.given).model_dump(mode="json"), released) == released


def test_a_results_request_runs_again_and_replaces_the_releases_files(frozen, command, tmp_path):
    out = shutil.copytree(frozen.root / "finished/a14b-first-last", tmp_path / "out")
    request = frozen.result(out)["request"]
    (tmp_path / "again.json").write_text(json.dumps(request | {"format": "h264", "steps": 1}))
    status, printed, said = command("run", tmp_path / "again.json", "--out", out)
    assert (status, printed.strip()) == (0, str(out / "video.mp4")), said
    assert sorted(path.name for path in out.glob("[!.]*")) == ["result.json", "video.mp4"]


def test_a_comparison_may_replace_the_releases(frozen, command, monkeypatch):
    """It gets as far as its first job."""

    def begun(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("backends.jobs.compare.driver.in_own_process", begun)
    request = frozen.given / "starter.json"
    request.write_text(json.dumps(cases.FINISHED["starter"]))
    status, _, said = command("compare", request, "--out", frozen.root / "compared")
    assert (status, "Stopped." in said) == (1, True), said
