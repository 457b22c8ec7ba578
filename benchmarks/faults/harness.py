"""The queue, its supervisor and real worker processes. Those are forked with torch loaded, to start quickly."""

import hashlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.context import ForkServerProcess
from pathlib import Path
from typing import Any, TypeVar

from backends.jobs.queue.database import Job, Queue
from backends.jobs.queue.supervisor import Supervisor
from backends.store.home import Home
from benchmarks.faults.cases import Fields

multiprocessing.set_forkserver_preload(["benchmarks.faults.meddling"])
Found = TypeVar("Found")


def _work(meddling: str, *arguments: str) -> None:
    from benchmarks.faults.meddling import work  # Imports torch, which only the workers need.

    work(meddling, *arguments)


class _Fork(ForkServerProcess):
    """With the parts of `Popen` that the supervisor uses."""

    def poll(self) -> int | None:
        return self.exitcode

    def wait(self) -> None:
        self.join()


class Harness(Supervisor):
    """A supervisor with a home and a queue of its own."""

    def __init__(self, root: Path, device: str, meddling: str) -> None:
        self.home = Home(root)
        self.device = device
        self._meddling = meddling
        self.queue = Queue(self.home.database)
        super().__init__(self.home, self.queue, device)

    def _start(self, device: str | None) -> Any:
        self.home.worker_log.touch()
        fork = _Fork(target=_work, args=(self._meddling, str(self.home.root), str(os.getpid()), device, device))
        fork.start()
        return fork

    def add(self, request: Fields, **options: Any) -> int:
        return self.queue.add(request, {"device": self.device} | options)

    def job(self, number: int) -> Job:
        """As it is now."""
        job = self.queue.get(number)
        assert job is not None
        return job

    def reporting(self, number: int) -> Job:
        """Waits for its first progress, or its end."""
        return wait_for(lambda: job if (job := self.job(number)).progress or job.finished else None)

    def ended(self, number: int) -> Job:
        """Waits for its end, of whatever kind."""
        return wait_for(lambda: job if (job := self.job(number)).finished else None)

    def done(self, number: int) -> Job:
        """Waits for its end, which must be a result."""
        job = self.ended(number)
        if job.status != "done":
            raise RuntimeError(f"Job {number} of {job.request['model']} is {job.status}: {job.error}")
        return job

    def files(self, job: Job) -> dict[str, Path]:
        """Everything in its folder but `result.json`, hidden files included."""
        out = self.home.output_of(job.id)
        paths = (path for path in sorted(out.rglob("*")) if path.is_file() and path != out / "result.json")
        return {path.relative_to(out).as_posix(): path for path in paths}

    def hashes(self, job: Job) -> dict[str, str]:
        return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in self.files(job).items()}


@contextmanager
def running(root: Path, device: str = "cpu", meddling: str = "nothing") -> Iterator[Harness]:
    """`meddling` names a function of that module, which each worker calls first."""
    harness = Harness(root, device, meddling)
    with harness:
        yield harness


def phase_seconds(job: Job) -> dict[str, float]:
    """Of a job that is done."""
    assert job.result is not None
    return dict(job.result["seconds"])


def wait_for(find: Callable[[], Found | None], seconds: float = 300) -> Found:
    """The first true answer."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)
    return found
