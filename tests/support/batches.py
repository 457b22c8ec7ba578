"""Batches without the seconds that a worker's process takes to start."""

import json
from unittest import mock

from backends.engine.planning.options import MemoryOptions
from backends.jobs.batch import driver
from backends.jobs.batch.execution import Assignment, BatchWorker
from backends.jobs.batch.items import read_items


class WorkerInThisProcess:
    name = "worker 0"

    def __init__(self, assignment, runner):
        self._worker = BatchWorker(assignment)
        self._worker._runner = runner

    def start(self): ...

    def stop(self): ...

    def call(self, method, item):
        return getattr(self._worker, method)(item)


def write_lines(path, requests):
    lines = (request if isinstance(request, str) else json.dumps(request, ensure_ascii=False) for request in requests)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8-sig", newline="\r\n")
    return path


def run_batch(app, source, out, template=None, said=None):
    """On the runner of `app`, a `Shoehorn`. `source` may be a list of requests."""
    if isinstance(source, list):
        source = write_lines(app.folder / "requests.jsonl", source)
    assignment = Assignment(app.home, MemoryOptions(device="cpu"), out, str)
    with mock.patch.object(driver, "local_workers", return_value=[WorkerInThisProcess(assignment, app.runner)]):
        return driver.run_batch(read_items(source, template), assignment, ([] if said is None else said).append)


def lines_of(out):
    return [json.loads(line) for line in (out / "manifest.jsonl").read_text().splitlines()]
