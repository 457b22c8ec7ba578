"""The queries that open the page, over a short history and a long one."""

import json
import sqlite3
import timeit
from contextlib import closing
from pathlib import Path
from typing import Any

from backends.jobs.queue.database import Job, Queue
from benchmarks.faults.cases import Cases
from benchmarks.faults.harness import running

SHOWN_JOBS = 48


def measure(root: Path, cases: Cases) -> dict[str, Any]:
    with running(root / "history") as harness:
        models = [model for model in cases.kinds if model != "yue2-3b"]  # One tab then finds nothing.
        jobs = [harness.done(harness.add(cases.request(model, 0))) for model in models]
    return {str(count): _milliseconds(root / f"{count}.sqlite", jobs, count) for count in cases.counts.history}


def _milliseconds(path: Path, jobs: list[Job], count: int) -> dict[str, float]:
    Queue(path)
    with closing(sqlite3.connect(path)) as database, database:
        rows = [
            (json.dumps(job.request), json.dumps(job.result), number, number + 1)
            for number, job in zip(range(count), jobs * count, strict=False)
        ]
        columns = "status, options, request, result, created, finished"
        database.executemany(f"INSERT INTO jobs ({columns}) VALUES ('done', '{{}}', ?, ?, ?, ?)", rows)

    def open_page() -> None:
        queue = Queue(path)
        queue.current(), queue.newest(), queue.revision(), queue.queued(50), queue.ended("", SHOWN_JOBS)
        queue.done([job.request["model"] for job in jobs[:4]], 1)
        queue.done(["cosmos-transfer25"], 16), queue.done(["yue2-3b"], 16)

    works = {"open": open_page, "search that finds nothing": lambda: Queue(path).ended("zebra", SHOWN_JOBS)}
    return {name: round(1000 * min(timeit.repeat(work, number=1, repeat=20)), 1) for name, work in works.items()}
