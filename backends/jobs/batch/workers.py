"""Workers, and the way to reach them. A local one is a process that sees only its own card."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, Protocol

from backends.engine.devices.survey import worker_environments
from backends.jobs.batch.execution import Assignment, BatchWorker
from backends.jobs.batch.items import Item

Method = Literal["prepare", "run"]
METHODS: tuple[Method, ...] = ("prepare", "run")


class WorkerLost(Exception):
    """A new one may take its place."""


class WorkerUnavailable(WorkerLost):
    """It cannot be started again, as when its machine has left the cluster."""


class Worker(Protocol):
    """A `BatchWorker` in another process."""

    name: str

    def start(self) -> None:
        """Returns before it is ready."""

    def call(self, method: Method, item: Item) -> Any:
        """Waits for the answer. Raises `WorkerLost`."""

    def stop(self) -> None:
        """Ends it at once. It may be started again."""


def local_workers(assignment: Assignment) -> list[Worker]:
    """One for each GPU, unless a device is named or there is none."""
    environments = [{}] if assignment.options.device else worker_environments() or [{}]
    shared = replace(assignment, workers_on_machine=len(environments))
    return [LocalWorker(f"worker {number}", shared, each) for number, each in enumerate(environments)]


class LocalWorker:
    """A `Worker` on this machine."""

    def __init__(self, name: str, assignment: Assignment, environment: Mapping[str, str]) -> None:
        self.name = name
        self._assignment = assignment
        self._environment = environment

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = zip(*(context.Pipe() for _ in METHODS), strict=True)
        self._process = context.Process(target=_serve, args=(self._assignment, self._environment, *theirs), daemon=True)
        self._process.start()
        self._pipes = dict(zip(METHODS, ours, strict=True))
        for pipe in theirs:
            pipe.close()

    def call(self, method: Method, item: Item) -> Any:
        pipe = self._pipes[method]
        process = self._process
        try:
            pipe.send(item)
            return pipe.recv()
        except (EOFError, OSError) as error:
            process.join(5)
            raise WorkerLost(f"status {process.exitcode}") from error

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(assignment: Assignment, environment: Mapping[str, str], preparing: Connection, running: Connection) -> None:
    os.environ.update(environment)  # Before torch is imported.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the batch, which then ends its workers.
    worker = BatchWorker(assignment)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def answer(pipe: Connection, work: Any) -> None:
        try:
            while True:
                pipe.send(work(pipe.recv()))
        except (EOFError, OSError):
            os._exit(0)

    def watch() -> None:
        wait([parent.sentinel])
        os._exit(0)  # A batch that was killed must not leave a process holding the card.

    threading.Thread(target=watch, daemon=True).start()
    threading.Thread(target=answer, args=(preparing, worker.prepare), daemon=True).start()
    answer(running, worker.run)
