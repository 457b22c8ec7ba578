"""Batches: through the command line with real workers, on a real local Ray, and the driver with workers of our own."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import psutil
import pytest
from PIL import Image

from backends.engine.devices import survey
from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.jobs.batch.driver import Driver
from backends.jobs.batch.execution import Assignment
from backends.jobs.batch.items import Item, folder_name, read_items
from backends.jobs.batch.manifest import Manifest
from backends.jobs.batch.ray_workers import ray_workers
from backends.jobs.batch.workers import WorkerLost, WorkerUnavailable
from backends.media.video import write_frames
from tests.support.batches import write_lines
from tests.support.processes import APP, wait_until
from tests.support.transfer import moving_blocks, save_frames, transfer_request
from tests.support.yue2 import song_request


def command(tmp_path, source, *flags):
    return [
        *APP,
        "batch",
        str(source),
        "--out",
        str(tmp_path / "out"),
        "--home",
        str(tmp_path / "home"),
        "--device",
        "cpu",
        *map(str, flags),
    ]


def manifest_of(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out/manifest.jsonl").read_text().splitlines()]


def test_every_model_with_bad_items_between_and_a_rerun(ask, yue2, transfer, tmp_path):
    official = {
        "name": "雨/夜",
        "video_path": "clip",
        "prompt": "rain\u2028at night",
        "edge": {},
        "num_steps": 1,
        "checkpoint": str(transfer),
    }
    official |= {"width": 48, "num_video_frames_per_chunk": 5}
    requests = [ask(steps=1), "{broken", "", official, song_request(yue2.folder, id="tune"), ask(width=3)]
    source = write_lines(tmp_path / "批.JSONL", requests)
    done = subprocess.run(command(tmp_path, source), capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "2 done, 3 refused" in done.stderr
    entries = {entry["name"]: entry for entry in manifest_of(tmp_path)}
    statuses = {name: entry["status"] for name, entry in entries.items()}
    assert statuses == {"0001": "done", "0002": "refused", "雨_夜": "refused", "tune": "done", "0006": "refused"}
    assert "clip does not exist" in entries["雨_夜"]["error"]
    assert (entries["tune"]["outputs"][0], entries["tune"]["request"]["seed"]) == ("tune/audio.flac", 3)
    assert entries["tune"]["seconds"] > 0

    save_frames(tmp_path / "clip", moving_blocks(3))
    write_lines(source, [requests[4], requests[3], requests[0]])
    done = subprocess.run(command(tmp_path, source), capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (0, "1 done, 2 skipped.")
    assert manifest_of(tmp_path)[-1]["outputs"][0] == "雨_夜/video.mp4"


@pytest.mark.parametrize("flags", [[], ["--ray"]], ids=["local", "ray"])
def test_a_folder_and_a_template_survive_a_killed_worker(transfer, tmp_path, flags):
    if flags and not find_spec("ray"):
        pytest.skip("needs Ray")
    for name, seed in (("b10", 1), ("b9", 2)):
        write_frames(moving_blocks(30, seed=seed), tmp_path / "clips", "h264", 10, name=name)
        save_frames(tmp_path / "depth" / name, moving_blocks(30, seed=seed + 2))
    (tmp_path / "clips/B9.TXT").write_text("snow\n")
    template = transfer_request(transfer, "", controls={"depth": {"video": "depth/{name}"}}, steps=1, guidance=0)
    template["vary"] = {"seed": [5, 6] if flags else [5]}
    take = "_seed5" if flags else ""
    (tmp_path / "template.json").write_text(json.dumps(template))
    arguments = command(tmp_path, tmp_path / "clips", "--template", tmp_path / "template.json", *flags)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as batch:
        wait_until(lambda: any(tmp_path.glob(f"out/b9{take}/.resume/*/0.rgb")) or batch.poll() is not None, 120)
        for child in psutil.Process(batch.pid).children(recursive=True):
            with suppress(psutil.Error):
                if any(mark in " ".join(child.cmdline()) for mark in ("spawn_main", "ray::BatchWorker")):
                    child.kill()
        said = batch.communicate(timeout=240)[1]
    assert (batch.returncode, "was lost" in said) == (0, True), said
    entries = {entry["name"]: entry for entry in manifest_of(tmp_path)}
    names = ["b9_seed5", "b9_seed6", "b10_seed5", "b10_seed6"] if flags else ["b9", "b10"]
    assert {name: (entry["status"], entry["varied"]) for name, entry in entries.items()} == {
        name: ("done", {"seed": 6 if "seed6" in name else 5}) for name in names
    }
    assert len([path for path in tmp_path.glob("home/cache/controls/depth-*") if path.is_dir()]) == 2
    first, second = entries[f"b9{take}"], entries[f"b10{take}"]
    assert [entry["request"]["prompt"] for entry in (first, second)] == ["snow", "a red car"]
    assert [item.name for item in read_items(tmp_path / "clips", tmp_path / "template.json")] == names
    assert any("Resumed after chunk" in warning for warning in first["warnings"])
    assert Path(second["request"]["controls"]["depth"]["video"]) == tmp_path / "depth/b10"
    assert len(list((tmp_path / f"out/b9{take}/frames").iterdir())) == 30


class ScriptedWorker:
    def __init__(self, name, log, fatal=()):
        self.name, self._log, self._fatal, self.starts = name, log, fatal, 0

    def start(self):
        self.starts += 1

    def stop(self): ...

    def call(self, method, item):
        self._log.append((method, item.name, self.name))
        if method == "run":
            time.sleep(0.02)
            if item.name in self._fatal:
                raise WorkerLost("status -9")
            self._log.append(("ran", item.name, self.name))
        return {"status": "done", "outputs": []}


def drive(tmp_path, count, workers):
    driver = Driver(Manifest(tmp_path), [Item(str(number), "", {}, key=str(number)) for number in range(count)], print)
    driver.run(workers)
    return driver.outcomes


def test_each_item_runs_once_and_few_are_prepared_ahead(tmp_path):
    log = []
    assert drive(tmp_path, 30, [ScriptedWorker(name, log) for name in "abc"]) == {"done": 30}
    assert sorted(int(item) for method, item, _ in log if method == "run") == list(range(30))
    assert {worker for *_, worker in log} == set("abc")
    for moment in range(len(log)):
        prepared, begun = ({item for method, item, _ in log[:moment] if method == kind} for kind in ("prepare", "run"))
        assert len(prepared - begun) <= 6
    assert len(prepared) > 20


def test_the_next_item_is_prepared_while_one_runs(tmp_path):
    prepared, worker = threading.Event(), ScriptedWorker("a", [])
    worker.call = lambda method, _: (
        prepared.set() if method == "prepare" else {"status": "done" if prepared.wait(10) else "failed"}
    )
    assert drive(tmp_path, 2, [worker]) == {"done": 2}


def test_an_item_that_keeps_killing_its_worker_fails_alone(tmp_path):
    worker = ScriptedWorker("a", [], fatal=["1"])
    assert drive(tmp_path, 3, [worker]) == {"done": 2, "failed": 1}
    assert worker.starts == 4


def test_a_worker_that_is_gone_leaves_its_items_to_the_others(tmp_path):
    def refuse(*_):
        raise WorkerUnavailable("no GPU")

    gone = ScriptedWorker("gone", [])
    gone.call = refuse
    assert drive(tmp_path, 2, [gone]) == {"failed": 2}
    assert drive(tmp_path, 20, [gone, ScriptedWorker("a", [])]) == {"done": 20}


def test_the_manifest_survives_a_torn_line_and_never_gives_away_a_finished_folder(tmp_path):
    old, new = Item("Clip", "", {}, key="old"), Item("clip", "", {}, key="new")
    (tmp_path / "video.mp4").touch()
    Manifest(tmp_path).record(old, "done", outputs=["video.mp4"])
    with (tmp_path / "manifest.jsonl").open("a") as file:
        file.write('{"version": 1, "key": "ne')
    Manifest(tmp_path).record(Item("other", "", {}, key="other"), "failed")
    manifest = Manifest(tmp_path)
    assert (list(manifest.entries), manifest.is_done(old)) == (["old", "other"], True)
    assert [item.name for item in manifest.placed([new, old])] == ["clip-2", "Clip"]
    (tmp_path / "video.mp4").unlink()
    assert not manifest.is_done(old)


def test_names_and_sources(tmp_path):
    names = {"../x": "_x", "NUL": "_NUL", "a:b. ": "a_b", "..": "_", "manifest.jsonl": "_manifest.jsonl"}
    names |= {"com¹": "_com¹", "CONIN$": "_CONIN$", "aux .txt": "_aux .txt"}
    assert {name: folder_name(name) for name in names} == names
    twice = read_items(write_lines(tmp_path / "twice.jsonl", [{"style": "", "lyrics": ""}] * 2), None)
    assert twice[0].key != twice[1].key
    for source, words in (
        (tmp_path, "needs --template"),
        (write_lines(tmp_path / "none.jsonl", []), "holds no requests"),
    ):
        with pytest.raises(BadInput, match=words):
            read_items(source, None)


def test_batch_files_as_programs_and_editors_write_them(tmp_path):
    requests = [
        {"Name": "**a**: b/c?\n", "model": "wan22-ti2v-5b", "prompt": "雨"},
        {"id": 0, "model": "cosmos3-nano", "prompt": "b"},
    ]
    lines = [json.dumps(request) for request in requests]
    keys = []
    for name, text in {
        "clean.jsonl": "\n".join(lines),
        "joined.jsonl": "".join(f"\ufeff{line}\r\n" for line in lines),
        "spaced.JSON": "\n" + " \n\n".join(lines),
        "list.json": json.dumps(requests, indent=1),
        "list.jsonl": json.dumps(requests),
    }.items():
        (tmp_path / name).write_text(text, "utf-16", newline="")
        items = read_items(tmp_path / name, None)
        assert [(folder_name(item.name), item.problem) for item in items] == [("__a___ b_c__", None), ("0", None)], name
        keys.append([item.key for item in items])
    assert keys == keys[:1] * 5
    [item] = read_items(write_lines(tmp_path / "a.jsonl", [requests[0] | {"negative_prompt": float("nan")}]), None)
    assert "holds NaN" in item.problem


def test_a_folder_tells_animations_from_stills(tmp_path):
    first, second = map(Image.fromarray, moving_blocks(2))
    first.save(tmp_path / "1.webp", save_all=True, append_images=[second])
    first.save(tmp_path / "2 cafe\u0301.GIF")
    (tmp_path / "2 Caf\u00e9.txt").write_text("snow", "utf-16")
    (tmp_path / "a.json").write_text('{"model": "cosmos3-nano", "prompt": "rain"}')
    requests = [item.request for item in read_items(tmp_path, tmp_path / "a.json")]
    assert [(bool(each["video"]), each["prompt"]) for each in requests] == [(True, "rain"), (False, "snow")]


@pytest.fixture
def ray_double(monkeypatch):
    """Ray's own errors, on a cluster of one machine without a GPU."""
    exceptions = pytest.importorskip("ray.exceptions")
    ray = mock.Mock(exceptions=exceptions, nodes=lambda: [{"Alive": True, "Resources": {}}])
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return ray


def open_ray(address, device=None):
    said = []
    with ray_workers(Assignment(None, MemoryOptions(device=device), Path(), str), address, said.append) as workers:
        return workers, said


def test_a_cluster_that_cannot_serve_is_refused_or_named(ray_double):
    assert "runs on the CPU" in open_ray("auto")[1][0]
    with pytest.raises(BadInput, match="reports no GPU"):
        open_ray("auto", "xpu:0")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(BadInput, match="Cannot use Ray at"):
            open_ray(f"127.0.0.1:{silent.getsockname()[1]}")
    ray_double.init.side_effect = RuntimeError("Version mismatch")
    with pytest.raises(BadInput, match="Version mismatch"):
        open_ray("auto")


def test_an_actor_that_cannot_start_is_given_up_and_says_why(ray_double):
    [worker], _ = open_ray("auto", "cpu")
    worker._actor = mock.Mock(__ray_ready__=mock.Mock())
    cause = "File x, line 1\n" * 50 + "No module named 'torch'"
    ray_double.get.side_effect = ray_double.exceptions.RayActorError(None, cause, actor_init_failed=True)
    with pytest.raises(WorkerUnavailable, match="No module named 'torch'"):
        worker.call("run", None)


@pytest.mark.parametrize(("visible", "expected"), [(None, ["0", "1", "2"]), ("2, GPU-ab", ["2", "GPU-ab"]), ("", [])])
def test_each_worker_sees_one_card(monkeypatch, visible, expected):
    monkeypatch.setattr(survey, "installed_build", lambda: "cu130")
    monkeypatch.setattr(survey, "_nvml_starts", lambda: True)
    monkeypatch.setattr(survey.pynvml, "nvmlDeviceGetCount", lambda: 3)
    monkeypatch.setattr(survey.os, "environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert survey.worker_environments() == [{"CUDA_VISIBLE_DEVICES": entry} for entry in expected]
