"""What is on disk outlasts a newer version's visit, a new queue and a new request field."""

import json
import sqlite3
from contextlib import closing

import pytest
from pydantic import create_model

from backends.adapters.wan.request import WanRequest
from backends.errors import BadInput
from backends.jobs.batch import items
from backends.jobs.batch.manifest import Manifest
from backends.jobs.queue.database import Queue
from backends.jobs.queue.history import History
from backends.jobs.queue.supervisor import Supervisor
from backends.store.home import Home
from backends.store.model_store import ModelStore
from backends.store.preferences import Preferences
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main

REQUEST = {"model": "starter", "prompt": "a red circle"}
WRITERS = {
    "preferences.json": lambda path: Preferences(path).set("guardrail", True),
    "models.json": lambda path: ModelStore(path).remove(path.parent),
    "manifest.jsonl": lambda path: Manifest(path.parent),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_newer_file_is_refused_and_kept(tmp_path, name):
    (path := tmp_path / name).write_text(text := '{"version": 2, "guardrail": false}')
    with pytest.raises(BadInput, match="newer Shoehorn"):
        WRITERS[name](path)
    assert path.read_text() == text


def test_a_newer_queue_is_refused_and_kept(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "queue.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(BadInput, match="newer Shoehorn"):
        Queue(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("command", "name"), [("run", "result.json"), ("run", ".resume/job.json"), ("compare", "report.json")]
)
def test_a_newer_result_is_refused(tmp_path, capsys, command, name):
    (tmp_path / ".resume").mkdir()
    (tmp_path / name).write_text('{"version": 2}')
    (request := tmp_path / "a.json").write_text(json.dumps(REQUEST))
    assert main(parse_arguments([command, str(request), "--out", str(tmp_path), "--home", str(tmp_path)])) == 2
    assert "newer Shoehorn" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["{", '{"version": 2, "guardrail": false}'])
def test_unusable_preferences_hold_no_answer(tmp_path, text):
    (path := tmp_path / "preferences.json").write_text(text)
    assert Preferences(path).get("guardrail") is None


def test_a_new_queue_leaves_earlier_results_alone(tmp_path):
    home = Home(tmp_path)
    home.output_of(41).mkdir(parents=True)
    queue = Queue(home.database)
    queue.set_switch("paused", True)
    for number in (42, 43):
        with Supervisor(home, queue, "cpu"):
            assert queue.add(REQUEST, {}) == number
    assert queue.waiting() == 2


def test_a_kept_input_goes_with_the_last_job_that_has_it(tmp_path):
    home = Home(tmp_path)
    queue, picture, other = Queue(home.database), home.inputs / f"{'a' * 32}.png", home.inputs / f"{'b' * 32}.png"
    home.inputs.mkdir()
    picture.touch(), other.touch()
    jobs = [queue.add(REQUEST | {"image": str(picture)}, {}) for _ in range(2)]
    for job, is_left in zip(jobs, (True, False), strict=True):
        queue.cancel(job)
        History(home, queue).delete(job)
        assert (picture.exists(), other.exists()) == (is_left, True)


def test_a_new_request_field_leaves_a_batchs_keys_as_they_are(tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(REQUEST))
    [before] = items.read_items(path, None)
    later = create_model("Later", __base__=WanRequest, novelty=(int, 0))
    monkeypatch.setattr(items, "parse_request", later.parse)
    [after] = items.read_items(path, None)
    assert (after.key, after.request["novelty"]) == (before.key, 0)


def test_a_number_that_sqlite_cannot_hold_is_no_job(tmp_path):
    queue = Queue(tmp_path / "queue.sqlite")
    assert [queue.get(number) for number in (1 << 63, -(1 << 64), 0)] == [None] * 3
