"""What the queue says when its file, its disk, a job's inputs or a result have changed under it."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.jobs.queue import database, worker
from backends.jobs.queue.database import Queue
from backends.jobs.queue.studio import Studio
from tests.support.checkpoints import random_picture
from tests.support.transfer import moving_blocks, save_frames

CPU = MemoryOptions(device="cpu")


def test_a_database_whose_end_is_cut_off_is_named_with_the_cure(tmp_path):
    path = tmp_path / "queue.sqlite"
    Queue(path).add({"prompt": "a" * 100_000}, {})
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(BadInput, match=r"queue\.sqlite, is damaged.*move that file away"):
        Queue(path).claim()


def test_a_full_disk_is_not_blamed_on_the_database(tmp_path, monkeypatch):
    queue = Queue(tmp_path / "queue.sqlite")
    connect = sqlite3.connect

    def unable_to_grow(*arguments, **named):
        connection = connect(*arguments, **named)
        connection.execute("PRAGMA max_page_count = 1")
        return connection

    monkeypatch.setattr(sqlite3, "connect", unable_to_grow)
    for use in (lambda: queue.add({"prompt": "a" * 100_000}, {}), lambda: Queue(tmp_path / "new.sqlite")):
        with pytest.raises(BadInput, match=r"is full\. Free some space"):
            use()
    monkeypatch.undo()
    monkeypatch.setattr(database, "disk_free_bytes", lambda _: 0)
    (tmp_path / "queue.sqlite-wal").mkdir()  # As when there is no room for the side files.
    with pytest.raises(BadInput, match=r"is full\. Free some space"):
        Queue(tmp_path / "queue.sqlite").claim()


def test_frames_that_change_while_queued_are_noticed_and_a_lost_result_is_no_success(shoehorn, tmp_path):
    studio = Studio(shoehorn.home, CPU)
    video = save_frames(tmp_path / "clip", moving_blocks(3, (32, 16)))
    request = {"model": "finish", "video": video, "finish": {"height": 32, "upscaler": "lanczos"}, "format": "png"}
    [number] = studio.submit([request], CPU)
    random_picture(tmp_path / "clip/Frame2.png", (32, 16))
    worker.run_job(studio.queue.claim(), shoehorn.runner, studio.queue, shoehorn.home)
    job = studio.queue.get(number)
    assert f"{video} changed while this job waited. It was used as it is now." in job.result["warnings"]
    shutil.rmtree(*studio.history.whole_outputs(job))
    with pytest.raises(BadInput, match="frames has been moved or deleted"):
        studio.history.whole_outputs(job)


def test_a_presets_version_may_be_written_as_text(shoehorn):
    (shoehorn.home.root / "presets").mkdir()
    (shoehorn.home.root / "presets/mine.toml").write_text('version = "1"\noffload = "disk"\n')
    assert Studio(shoehorn.home, CPU).presets.options("mine", {}).offload == "disk"
