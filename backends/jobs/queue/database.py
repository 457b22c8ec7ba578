"""The jobs, in SQLite. It is all that the page and the worker share."""

import itertools
import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from backends.engine.progress import Progress
from backends.errors import BadInput
from backends.files import digest

FORMAT_VERSION = 1
MAX_WAITING = 1000
MAX_CRASHES = 3
MAX_SEARCH_WORDS = 20
Switch = Literal["paused", "free_card"]
"""Either ends the worker. The second goes off again at once."""
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    status TEXT NOT NULL DEFAULT 'queued',  -- queued, running, done, failed or cancelled
    request TEXT NOT NULL,
    options TEXT NOT NULL,
    created REAL NOT NULL,  -- Waiting jobs run in this order, so reordering swaps it.
    finished REAL,
    cancel_asked INTEGER NOT NULL DEFAULT 0,
    crashes INTEGER NOT NULL DEFAULT 0,
    progress TEXT,
    preview BLOB,
    result TEXT,
    error TEXT
);
CREATE INDEX IF NOT EXISTS jobs_by_status ON jobs (status, id);
CREATE INDEX IF NOT EXISTS jobs_by_end ON jobs (finished);
CREATE INDEX IF NOT EXISTS jobs_by_order ON jobs (created);
CREATE INDEX IF NOT EXISTS jobs_by_model ON jobs (status, json_extract(request, '$.model'), finished);
CREATE TABLE IF NOT EXISTS worker (id INTEGER PRIMARY KEY CHECK (id = 0), usage TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS switches (name TEXT PRIMARY KEY);
PRAGMA user_version = {FORMAT_VERSION};
"""


@dataclass(frozen=True)
class Job:
    id: int
    status: str
    request: dict[str, Any]
    options: dict[str, Any]
    cancel_asked: bool
    progress: Progress | None
    preview: bytes | None
    """A PNG."""
    result: dict[str, Any] | None
    error: str | None
    finished: float
    """0 until it has ended."""
    crashes: int = 0

    @property
    def full_request(self) -> dict[str, Any]:
        """With its defaults and seed filled in, once it is done."""
        return dict((self.result or {}).get("request", self.request))

    @property
    def prompt(self) -> str:
        return str(self.request.get("style") or self.request.get("prompt") or "")


@dataclass(frozen=True)
class WorkerUsage:
    """What torch sees in the worker. On Arc it is all that the page can know of the card."""

    name: str
    is_gpu: bool
    total_bytes: int
    reserved_bytes: int
    ram_bytes: int
    planned_bytes: int = 0
    """The running job's predicted peak."""
    device: str = ""


class Queue:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self._connect() as database:
                if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                    raise BadInput(f"{path} was written by a newer Shoehorn. Update, or choose another --home.")
                database.execute("PRAGMA journal_mode = WAL")
                database.executescript(SCHEMA)
        except sqlite3.DatabaseError as error:
            raise BadInput(f"{path} cannot be opened ({error}). Move it away, or choose another --home.") from error

    def add(self, request: dict[str, Any], options: dict[str, Any]) -> int:
        if self.waiting() >= MAX_WAITING:
            raise BadInput(f"The queue holds its limit of {MAX_WAITING} jobs. Wait for some, or cancel them.")
        last = "max(?, (SELECT coalesce(max(created), 0) + 0.001 FROM jobs))"  # A clock can stand still, or go back.
        statement = f"INSERT INTO jobs (request, options, created) VALUES (?, ?, {last}) RETURNING id"
        return int(self._run(statement, json.dumps(request), json.dumps(options), time.time())[0][0])

    def number_after(self, job: int) -> None:
        """Later jobs get higher numbers. SQLite remembers the highest that a row has ever had."""
        if job > self._run("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")[0][0]:
            with self._connect() as database:
                database.execute("BEGIN IMMEDIATE")
                database.execute("INSERT INTO jobs (id, request, options, created) VALUES (?, '{}', '{}', 0)", (job,))
                database.execute("DELETE FROM jobs WHERE id = ?", (job,))
                database.execute("COMMIT")

    def get(self, job: int) -> Job | None:
        return self._one("SELECT * FROM jobs WHERE id = ?", job)

    def waiting(self) -> int:
        return int(self._run("SELECT count(*) FROM jobs WHERE status = 'queued'")[0][0])

    def current(self) -> Job | None:
        """The running job, or the next to run."""
        return self._one(
            "SELECT * FROM jobs WHERE status IN ('running', 'queued') ORDER BY status DESC, created LIMIT 1"
        )

    def newest(self) -> Job | None:
        unfinished = self._one("SELECT * FROM jobs WHERE finished IS NULL ORDER BY id DESC LIMIT 1")
        return unfinished or self._one("SELECT * FROM jobs ORDER BY finished DESC, id DESC LIMIT 1")

    def failed_like(self, job: int) -> list[int]:
        """The failed jobs with this one's request, newest first."""
        alike = "status = 'failed' AND request = (SELECT request FROM jobs WHERE id = ?)"
        return [row[0] for row in self._run(f"SELECT id FROM jobs WHERE {alike} ORDER BY id DESC", job)]

    def queued(self, count: int) -> list[Job]:
        return [
            _job(row) for row in self._run("SELECT * FROM jobs WHERE status = 'queued' ORDER BY created LIMIT ?", count)
        ]

    def ended(self, search: str = "", count: int = -1) -> list[Job]:
        """Newest first: those whose request has every word of `search` in one of its values."""
        texts = "SELECT 1 FROM json_tree(coalesce(result, request), iif(result IS NULL, '$', '$.request'))"
        lacking = (
            f"SELECT 1 FROM json_each(?) AS word WHERE NOT EXISTS ({texts} WHERE instr(lower(atom), lower(word.value)))"
        )
        statement = (
            f"SELECT * FROM jobs WHERE finished IS NOT NULL AND NOT EXISTS ({lacking}) ORDER BY finished DESC LIMIT ?"
        )
        return [_job(row) for row in self._run(statement, json.dumps(search.split()[:MAX_SEARCH_WORDS]), count)]

    def revision(self) -> str:
        """Changes when a job is added, moved, started, ended or deleted, and with a switch."""
        order = "SELECT group_concat(id) FROM (SELECT id FROM jobs WHERE status = 'queued' ORDER BY created)"
        switches = "SELECT group_concat(name) FROM switches"
        counted = "(SELECT count(*) FROM jobs), (SELECT max(finished) FROM jobs)"  # Apart, neither reads the rows.
        return digest(*self._run(f"SELECT {counted}, ({order}), ({switches})")[0])

    def move(self, job: int, step: int) -> None:
        """Swaps a waiting job with the one before it (-1) or after it (1)."""
        with self._connect() as database:
            database.execute("BEGIN IMMEDIATE")
            rows = database.execute("SELECT id, created FROM jobs WHERE status = 'queued' ORDER BY created").fetchall()
            for (first, earlier), (second, later) in itertools.pairwise(rows):
                if job == (first if step > 0 else second):
                    database.executemany(
                        "UPDATE jobs SET created = ? WHERE id = ?", [(later, first), (earlier, second)]
                    )
            database.execute("COMMIT")

    def delete(self, job: int) -> bool:
        return bool(self._run("DELETE FROM jobs WHERE id = ? AND finished IS NOT NULL RETURNING id", job))

    def mentions(self, text: str) -> bool:
        """Whether any job's request holds this text, which must be plain ASCII."""
        return bool(self._run("SELECT 1 FROM jobs WHERE instr(request, ?) LIMIT 1", text))

    def switch(self, name: Switch) -> bool:
        return bool(self._run("SELECT 1 FROM switches WHERE name = ?", name))

    def set_switch(self, name: Switch, is_on: bool) -> None:
        self._run("INSERT OR IGNORE INTO switches VALUES (?)" if is_on else "DELETE FROM switches WHERE name = ?", name)

    def done(self, models: Sequence[str], count: int) -> list[Job]:
        """The newest finished jobs of these models, newest first."""
        of_models = "json_extract(request, '$.model') IN (SELECT value FROM json_each(?))"
        statement = f"SELECT * FROM jobs WHERE status = 'done' AND {of_models} ORDER BY finished DESC LIMIT ?"
        return [_job(row) for row in self._run(statement, json.dumps(list(models)), count)]

    def claim(self) -> Job | None:
        oldest = "SELECT id FROM jobs WHERE status = 'queued' ORDER BY created LIMIT 1"
        return self._one(f"UPDATE jobs SET status = 'running' WHERE id = ({oldest}) RETURNING *")

    def cancel(self, job: int) -> None:
        """A waiting job ends now, a running one when the worker next reports."""
        self._run(
            "UPDATE jobs SET cancel_asked = 1, status = iif(status = 'queued', 'cancelled', status), "
            "finished = iif(status = 'queued', ?, NULL) WHERE id = ? AND status IN ('queued', 'running')",
            time.time(),
            job,
        )

    def report(self, job: int, progress: Progress) -> bool:
        """Returns whether the job has been asked to stop."""
        text = json.dumps(asdict(progress))
        return bool(self._run("UPDATE jobs SET progress = ? WHERE id = ? RETURNING cancel_asked", text, job)[0][0])

    def show(self, job: int, preview: bytes) -> None:
        self._run("UPDATE jobs SET preview = ? WHERE id = ?", preview, job)

    def finish(self, job: int, status: str, result: dict[str, Any] | None = None, error: str | None = None) -> None:
        self._run(
            "UPDATE jobs SET status = ?, result = ?, error = ?, finished = ?, progress = NULL, preview = NULL "
            "WHERE id = ?",
            status, result and json.dumps(result), error, time.time(), job,
        )  # fmt: skip

    def release(self, crash: str | None = None) -> None:
        """The worker is gone. Its job waits again, unless it has been cancelled or keeps crashing."""
        for job in map(_job, self._run("SELECT * FROM jobs WHERE status = 'running'")):
            crashes = job.crashes + (crash is not None)
            if job.cancel_asked:
                self.finish(job.id, "cancelled")
            elif crashes >= MAX_CRASHES:
                self.finish(job.id, "failed", error=crash)
            else:
                self._run("UPDATE jobs SET status = 'queued', crashes = ? WHERE id = ?", crashes, job.id)
        self._run("DELETE FROM worker")

    def publish(self, usage: WorkerUsage) -> None:
        self._run("INSERT OR REPLACE INTO worker VALUES (0, ?)", json.dumps(asdict(usage)))

    def worker_usage(self) -> WorkerUsage | None:
        return next((WorkerUsage(**json.loads(row[0])) for row in self._run("SELECT usage FROM worker")), None)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """A connection for each statement, so that any thread may call."""
        with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            database.execute("PRAGMA synchronous = NORMAL")
            yield database

    def _run(self, statement: str, *values: object) -> list[sqlite3.Row]:
        with self._connect() as database:
            return database.execute(statement, values).fetchall()

    def _one(self, statement: str, *values: object) -> Job | None:
        return next(map(_job, self._run(statement, *values)), None)


def _job(row: sqlite3.Row) -> Job:
    request, options, progress, result = (
        row[name] and json.loads(row[name]) for name in ("request", "options", "progress", "result")
    )
    return Job(
        row["id"], row["status"], request, options, bool(row["cancel_asked"]),
        progress and Progress(**progress), row["preview"], result, row["error"], row["finished"] or 0,
        row["crashes"],
    )  # fmt: skip
