"""The queue, and a real worker process under its supervisor."""

import shutil
import sqlite3
from contextlib import closing
from unittest import mock

import pytest

from backends.engine.devices.card import Card
from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.jobs.queue import worker
from backends.jobs.queue.database import MAX_CRASHES, Queue, QueueUnavailable
from backends.jobs.queue.studio import Studio
from backends.jobs.queue.supervisor import Supervisor
from backends.store.home import Home
from backends.store.timings import Timings
from tests.support.processes import wait_until

ON_CPU = MemoryOptions(device="cpu")


def test_jobs_run_in_order_through_a_cancel_a_failure_and_a_killed_worker(tmp_path, ask, pictures):
    studio = Studio(Home(tmp_path / "home"), ON_CPU)
    queue, upload = studio.queue, shutil.copy(pictures["image"], tmp_path / "upload.png")
    doomed = shutil.copytree(ask()["checkpoint"], tmp_path / "doomed")
    requests = [ask(steps=1000), ask(checkpoint=str(doomed)), ask(steps=40), ask(image=str(upload))]
    cancelled, failed, killed, last = studio.submit(requests, ON_CPU)
    shutil.rmtree(doomed)
    upload.unlink()

    with Supervisor(studio.home, queue, "cpu") as supervisor:
        with pytest.raises(BadInput, match="already running"), Supervisor(studio.home, queue, "cpu"):
            pass
        wait_until(lambda: queue.get(cancelled).preview)
        queue.cancel(cancelled)
        wait_until(lambda: queue.get(killed).preview)
        first_worker = supervisor.worker
        first_worker.kill()
        wait_until(lambda: queue.current() is None)
        assert supervisor.worker is not first_worker

    assert [queue.get(job).status for job in (cancelled, failed, killed, last)] == [
        "cancelled",
        "failed",
        "done",
        "done",
    ]
    assert queue.get(killed).result["warnings"][0] == worker.AFTER_CRASH
    assert queue.get(killed).result["plan"]["offload"] == "disk"
    assert "doomed does not exist" in queue.get(failed).error
    assert sorted(folder.name for folder in studio.home.outputs.iterdir()) == ["000003", "000004"]


def test_a_job_that_keeps_crashing_fails_and_the_next_is_served(tmp_path):
    queue = Queue(tmp_path / "queue.sqlite")
    first, second, third = (queue.add({"prompt": "'; DROP TABLE jobs; --"}, {}) for _ in range(3))
    queue.cancel(second)
    assert queue.claim().id == first
    queue.release()  # The app was closed, which is no crash.
    for _ in range(MAX_CRASHES):
        assert queue.claim().id == first
        queue.release("out of RAM")
    assert (queue.get(first).status, queue.get(first).error) == ("failed", "out of RAM")
    assert queue.claim().id == third
    assert queue.claim() is None


@pytest.fixture
def started(monkeypatch):
    """The devices of the workers that a supervisor starts. Each ends at once."""
    devices, ended = [], mock.Mock(**{"poll.return_value": 0})
    monkeypatch.setattr("backends.jobs.queue.supervisor.POLL_SECONDS", 0.001)
    monkeypatch.setattr(Supervisor, "_start", lambda _, device: devices.append(device) or ended)
    return devices


def test_the_worker_starts_on_the_next_jobs_device_and_leaves_a_job_for_another(shoehorn, started, monkeypatch):
    queue = Queue(shoehorn.home.database)
    job = queue.add({}, {"device": "cuda:1"})
    with Supervisor(shoehorn.home, queue, "cpu"):
        assert wait_until(lambda: started)[0] == "cuda:1"
    monkeypatch.setattr(worker, "find_device", str)
    worker._serve(shoehorn.runner, queue, shoehorn.home, "cpu", "cpu")
    queue.release()
    assert queue.get(job).status == "queued"


@pytest.mark.parametrize(("card", "is_new", "count"), [("cuda:0", True, 1), ("cuda:0", False, 0), (None, False, 1)])
def test_a_new_card_is_calibrated_once(tmp_path, started, monkeypatch, card, is_new, count):
    monkeypatch.setattr("backends.jobs.queue.supervisor.survey", lambda _: card and Card(card, "", 8 << 30, 7 << 30))
    monkeypatch.setattr(Timings, "wants_calibration", lambda *_: is_new)
    queue = Queue(tmp_path / "queue.sqlite")
    with Supervisor(Home(tmp_path), queue, None):
        for _ in range(3):
            queue.set_switch("free_card", True)
            wait_until(lambda: not queue.switch("free_card"))
    assert started == [None] * count


def test_the_supervisor_outlasts_a_queue_that_cannot_be_written(tmp_path, started):
    queue = Queue(tmp_path / "queue.sqlite")
    with Supervisor(Home(tmp_path), queue, "cpu"):
        with mock.patch.object(queue, "current", side_effect=QueueUnavailable("disk I/O error")) as failing:
            wait_until(lambda: failing.called)
        queue.add({}, {})
        wait_until(lambda: started, 10)


def test_a_newer_releases_queue_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "queue.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(BadInput, match="newer Shoehorn"):
        Queue(tmp_path / "queue.sqlite")


def test_pausing_ends_the_worker_and_resuming_goes_on(tmp_path, ask):
    studio = Studio(Home(tmp_path), ON_CPU)
    queue, [job] = studio.queue, studio.submit([ask(steps=30)], ON_CPU)
    with Supervisor(studio.home, queue, "cpu") as supervisor:
        wait_until(lambda: queue.get(job).preview)
        studio.free_card()
        wait_until(lambda: supervisor.worker is None and queue.get(job).status == "queued")
        queue.set_switch("paused", False)
        wait_until(lambda: queue.get(job).status == "done")
        studio.free_card()
        wait_until(lambda: supervisor.worker is None)
    assert not queue.switch("paused")


def test_search_takes_words_as_text(tmp_path):
    queue = Queue(tmp_path / "queue.sqlite")
    for prompt in ("Red fox 100%", "red 猫", "a_b' OR 1"):
        queue.cancel(queue.add({"prompt": prompt, "seed": 42}, {}))
    found = {
        words: sorted(job.id for job in queue.ended(words))
        for words in ("RED", "red fox", "猫", "%", "_b'", "prompt", "42")
    }
    assert found == {"RED": [1, 2], "red fox": [1], "猫": [2], "%": [1], "_b'": [3], "prompt": [], "42": [1, 2, 3]}
