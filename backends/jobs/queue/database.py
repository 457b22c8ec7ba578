"""The jobs, in SQLite. It is all that the page and the worker share."""

import itertools
import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from backends.engine.progress import Progress
from backends.errors import BadInput
from backends.files import digest, disk_free_bytes
from backends.jobs.queue.job import Job, Memo, WorkerUsage
from backends.jobs.queue.search import Filter, tab_of, words_of
from backends.units import MIB

__all__ = ["MAX_CRASHES", "MAX_WAITING", "Job", "Queue", "QueueDamaged", "QueueUnavailable", "WorkerUsage"]

FORMAT_VERSION = 1
MAX_WAITING = 1000
LARGEST_NUMBER = 2**63 - 1
"""SQLite raises an error for a larger integer, and a browser may send any."""
MAX_CRASHES = 3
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
ADDED_COLUMNS = {
    "tab": "TEXT",
    "model": "TEXT",
    "words": "TEXT",
    "seed": "TEXT",
    "favourite": "INTEGER NOT NULL DEFAULT 0",
    "memo": "TEXT",
}
"""The first release has none of them, and still opens a queue that has, so the version stays."""
ADDED_INDEXES = """
CREATE INDEX IF NOT EXISTS jobs_to_search ON jobs (finished, tab, status, model, favourite, seed, words);
CREATE INDEX IF NOT EXISTS jobs_to_file ON jobs (id) WHERE tab IS NULL;
CREATE INDEX IF NOT EXISTS favourite_jobs ON jobs (id) WHERE favourite;
"""
SEED = "json_extract(coalesce(json_extract(result, '$.request'), request), '$.seed')"


class QueueUnavailable(BadInput):
    """The database cannot be used now, as on a full disk."""


class QueueDamaged(BadInput):
    """The database's file is cut short, or is something else."""


class Queue:
    """Any thread or process may call it. Trouble with the file raises `QueueUnavailable` or `QueueDamaged`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise QueueUnavailable(f"Cannot make {path.parent}: {error.strerror}. Choose another --home.") from error
        with self._connect() as database:
            if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise BadInput(f"{path} was written by a newer Shoehorn. Update, or choose another --home.")
            database.execute("PRAGMA journal_mode = WAL")
            database.executescript(SCHEMA)
            _add_columns(database)
            database.executescript(ADDED_INDEXES)
            _file_new_jobs(database)

    @contextmanager
    def held_open(self) -> Iterator[None]:
        """SQLite then keeps its side files, so a call costs less, and reading works on a full disk."""
        with self._connect() as database:
            database.execute("SELECT 1 FROM switches").fetchall()
            yield

    def add(self, request: dict[str, Any], options: dict[str, Any], memo: Memo | None = None) -> int:
        """Queues a job, and returns its number."""
        self.require_room(1)
        last = "max(?, (SELECT coalesce(max(created), 0) + 0.001 FROM jobs))"  # A clock can stand still, or go back.
        statement = f"INSERT INTO jobs (request, options, memo, created) VALUES (?, ?, ?, {last}) RETURNING id"
        values = (json.dumps(request), json.dumps(options), memo and json.dumps(asdict(memo)), time.time())
        with self._connect() as database:
            [[job]] = database.execute(statement, values).fetchall()
            _file_new_jobs(database)
        return int(job)

    def require_room(self, count: int) -> None:
        """Refuses more waiting jobs than the limit."""
        if self.waiting() + count > MAX_WAITING:
            raise BadInput(f"The queue holds its limit of {MAX_WAITING} jobs. Wait for some, or cancel them.")

    def number_after(self, job: int) -> None:
        """Later jobs get higher numbers. SQLite remembers the highest that a row has ever had."""
        if job > self._run("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")[0][0]:
            with self._connect() as database:
                database.execute("BEGIN IMMEDIATE")
                database.execute("INSERT INTO jobs (id, request, options, created) VALUES (?, '{}', '{}', 0)", (job,))
                database.execute("DELETE FROM jobs WHERE id = ?", (job,))
                database.execute("COMMIT")

    def get(self, job: int) -> Job | None:
        """The job of that number, if there is one."""
        return self._one("SELECT * FROM jobs WHERE id = ?", job) if 0 < job <= LARGEST_NUMBER else None

    def waiting(self) -> int:
        """How many jobs wait."""
        return int(self._run("SELECT count(*) FROM jobs WHERE status = 'queued'")[0][0])

    def waiting_seconds(self) -> float:
        """How long the waiting jobs were predicted to take."""
        return float(self._run("SELECT total(json_extract(memo, '$.seconds')) FROM jobs WHERE status = 'queued'")[0][0])

    def current(self) -> Job | None:
        """The running job, or the next to run."""
        return self._one(
            "SELECT * FROM jobs WHERE status IN ('running', 'queued') ORDER BY status DESC, created LIMIT 1"
        )

    def newest(self) -> Job | None:
        """The last job asked for that has not ended, or else the last to end."""
        unfinished = self._one("SELECT * FROM jobs WHERE finished IS NULL ORDER BY id DESC LIMIT 1")
        return unfinished or self._one("SELECT * FROM jobs ORDER BY finished DESC, id DESC LIMIT 1")

    def failed_like(self, job: int) -> list[int]:
        """The failed jobs with this one's request, newest first."""
        alike = "status = 'failed' AND request = (SELECT request FROM jobs WHERE id = ?)"
        return [row[0] for row in self._run(f"SELECT id FROM jobs WHERE {alike} ORDER BY id DESC", job)]

    def queued(self, count: int = -1) -> list[Job]:
        """The waiting jobs, in the order that they will run."""
        return self._all("SELECT * FROM jobs WHERE status = 'queued' ORDER BY created LIMIT ?", count)

    def unfinished(self) -> list[Job]:
        """The running job, and then the waiting ones in order."""
        return self._all("SELECT * FROM jobs WHERE status IN ('running', 'queued') ORDER BY status DESC, created")

    def ended(self, wanted: Filter | str = "", count: int = -1, skip: int = 0) -> list[Job]:
        """Newest first. A text stands for a search."""
        condition, values = _condition(Filter(wanted) if isinstance(wanted, str) else wanted)
        page = (
            f"SELECT id FROM jobs INDEXED BY jobs_to_search WHERE {condition} ORDER BY finished DESC LIMIT ? OFFSET ?"
        )
        return self._all(f"SELECT * FROM jobs WHERE id IN ({page}) ORDER BY finished DESC", *values, count, skip)

    def count_ended(self, wanted: Filter) -> int:
        """How many `ended` would give with no limit."""
        condition, values = _condition(wanted)
        return int(self._run(f"SELECT count(*) FROM jobs INDEXED BY jobs_to_search WHERE {condition}", *values)[0][0])

    def revision(self) -> str:
        """Changes when a job is added, moved, started, ended, marked or deleted, and with a switch."""
        order = "SELECT group_concat(id) FROM (SELECT id FROM jobs WHERE status = 'queued' ORDER BY created)"
        switches = "SELECT group_concat(name) FROM switches"
        favourites = "SELECT sum(id) FROM jobs WHERE favourite"
        counted = "(SELECT count(*) FROM jobs), (SELECT max(finished) FROM jobs)"  # Apart, neither reads the rows.
        return digest(*self._run(f"SELECT {counted}, ({order}), ({switches}), ({favourites})")[0])

    def set_favourite(self, job: int, is_favourite: bool) -> None:
        """Marks a job, or takes the mark off."""
        self._run("UPDATE jobs SET favourite = ? WHERE id = ?", is_favourite, job)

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
        """Forgets a job that has ended, and says whether it did."""
        return bool(self._run("DELETE FROM jobs WHERE id = ? AND finished IS NOT NULL RETURNING id", job))

    def mentions(self, text: str) -> bool:
        """Whether any job's request holds this text, which must be plain ASCII."""
        return bool(self._run("SELECT 1 FROM jobs WHERE instr(request, ?) LIMIT 1", text))

    def switch(self, name: Switch) -> bool:
        """Whether the switch is on."""
        return bool(self._run("SELECT 1 FROM switches WHERE name = ?", name))

    def set_switch(self, name: Switch, is_on: bool) -> None:
        """Turns a switch on or off, for the supervisor to act on."""
        self._run("INSERT OR IGNORE INTO switches VALUES (?)" if is_on else "DELETE FROM switches WHERE name = ?", name)

    def done(self, models: Sequence[str], count: int) -> list[Job]:
        """The newest finished jobs of these models, newest first."""
        of_models = "json_extract(request, '$.model') IN (SELECT value FROM json_each(?))"
        statement = f"SELECT * FROM jobs WHERE status = 'done' AND {of_models} ORDER BY finished DESC LIMIT ?"
        return self._all(statement, json.dumps(list(models)), count)

    def claim(self) -> Job | None:
        """Marks the next waiting job as running, and returns it."""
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

    def withdraw(self, job: int) -> bool:
        """Cancels a job only if it is still waiting, and says whether it was."""
        change = "cancel_asked = 1, status = 'cancelled', finished = ?, progress = NULL, preview = NULL"
        statement = f"UPDATE jobs SET {change} WHERE id = ? AND status = 'queued' RETURNING id"
        return bool(self._run(statement, time.time(), job))

    def report(self, job: int, progress: Progress) -> bool:
        """Returns whether the job has been asked to stop."""
        text = json.dumps(asdict(progress))
        return bool(self._run("UPDATE jobs SET progress = ? WHERE id = ? RETURNING cancel_asked", text, job)[0][0])

    def show(self, job: int, preview: bytes) -> None:
        """Stores the running job's newest preview."""
        self._run("UPDATE jobs SET preview = ? WHERE id = ?", preview, job)

    def finish(self, job: int, status: str, result: dict[str, Any] | None = None, error: str | None = None) -> None:
        """Ends a job as done, failed or cancelled."""
        change = "status = ?, result = ?, error = ?, finished = ?, progress = NULL, preview = NULL"
        seed = (result or {}).get("request", {}).get("seed")
        values = (status, result and json.dumps(result), error, time.time(), seed, job)
        self._run(f"UPDATE jobs SET {change}, seed = coalesce(?, seed) WHERE id = ?", *values)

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
        """Stores the worker's newest reading."""
        self._run("INSERT OR REPLACE INTO worker VALUES (0, ?)", json.dumps(asdict(usage)))

    def worker_usage(self) -> WorkerUsage | None:
        """The worker's newest reading, while there is a worker."""
        return next((WorkerUsage(**json.loads(row[0])) for row in self._run("SELECT usage FROM worker")), None)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """A connection for each statement, so that any thread may call."""
        try:
            with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as database:
                database.row_factory = sqlite3.Row
                database.execute("PRAGMA synchronous = NORMAL")
                yield database
        except sqlite3.DatabaseError as error:
            raise _explained(self._path, error) from error

    def _run(self, statement: str, *values: object) -> list[sqlite3.Row]:
        with self._connect() as database:
            return database.execute(statement, values).fetchall()

    def _all(self, statement: str, *values: object) -> list[Job]:
        return [_job(row) for row in self._run(statement, *values)]

    def _one(self, statement: str, *values: object) -> Job | None:
        return next(iter(self._all(statement, *values)), None)


def _explained(path: Path, error: sqlite3.DatabaseError) -> BadInput:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return QueueDamaged(
            f"The list of jobs, {path}, is damaged. Stop Shoehorn, move that file away and start again. "
            "Your results stay where they are, and each still carries its settings."
        )
    # A full disk often shows as a side file that cannot be made.
    if code == sqlite3.SQLITE_FULL or disk_free_bytes(path.parent) < MIB:
        return QueueUnavailable(f"The disk that holds {path.parent} is full. Free some space, and try again.")
    return QueueUnavailable(f"{path} cannot be used ({error}). Check that it can be written, or choose another home.")


def _add_columns(database: sqlite3.Connection) -> None:
    def missing() -> set[str]:
        return ADDED_COLUMNS.keys() - {row["name"] for row in database.execute("PRAGMA table_info(jobs)")}

    if missing():
        database.execute("BEGIN IMMEDIATE")  # Another process may be adding them too.
        for name in sorted(missing()):
            database.execute(f"ALTER TABLE jobs ADD COLUMN {name} {ADDED_COLUMNS[name]}")
        database.execute("COMMIT")


def _file_new_jobs(database: sqlite3.Connection) -> None:
    """Fills in what jobs are found by, also for those that an earlier release wrote."""
    rows = database.execute("SELECT id, request FROM jobs WHERE tab IS NULL").fetchall()
    if not rows:
        return
    requests = ((row["id"], json.loads(row["request"])) for row in rows)
    filed = [(tab_of(request), request.get("model"), words_of(request), job) for job, request in requests]
    database.execute("BEGIN IMMEDIATE")
    database.executemany(f"UPDATE jobs SET tab = ?, model = ?, words = ?, seed = {SEED} WHERE id = ?", filed)
    database.execute("COMMIT")


def _condition(wanted: Filter) -> tuple[str, list[object]]:
    """A number matches a whole seed, or a whole word."""
    clauses = ["finished IS NOT NULL"]
    values: list[object] = []
    for column in ("tab", "status", "model"):
        if value := getattr(wanted, column):
            clauses.append(f"{column} = ?")
            values.append(value)
    if wanted.is_favourite:
        clauses.append("favourite")
    for word in wanted.words:
        if word.isdecimal():
            clauses.append("(seed = ? OR (instr(words, ?) AND words || ' ' GLOB ?))")
            values += [word, word, f"*[^0-9a-z.]{word}[^0-9a-z]*"]
        else:
            clauses.append("instr(words, ?)")
            values.append(word)
    return " AND ".join(clauses), values


def _job(row: sqlite3.Row) -> Job:
    def parsed(column: str) -> Any:
        return row[column] and json.loads(row[column])

    progress = parsed("progress")
    return Job(
        id=row["id"],
        status=row["status"],
        request=parsed("request"),
        options=parsed("options"),
        cancel_asked=bool(row["cancel_asked"]),
        progress=progress and Progress(**progress),
        preview=row["preview"],
        result=parsed("result"),
        error=row["error"],
        finished=row["finished"] or 0,
        crashes=row["crashes"],
        is_favourite=bool(row["favourite"]),
        memo=Memo(**(parsed("memo") or {})),
    )
