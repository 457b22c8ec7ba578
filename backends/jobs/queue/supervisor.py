"""Starts the worker when there is work or a new card to calibrate, and again when it dies."""

import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock

from backends.engine.devices.survey import survey
from backends.engine.planning.machine import this_machine
from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.jobs import results
from backends.jobs.queue.database import Job, Queue
from backends.store.home import Home
from backends.store.timings import Timings

POLL_SECONDS = 0.25
IDLE_POLL_SECONDS = 0.5
CANCEL_GRACE_SECONDS = 5
"""A worker that has not answered Cancel by then is ended, whatever it is stuck in."""
PACKAGE_ROOT = Path(__file__).resolve().parents[3]


class Supervisor:
    """A context in which the queue is served. One at a time holds a home."""

    def __init__(self, home: Home, queue: Queue, device: str | None) -> None:
        self._home = home
        self._queue = queue
        self._device = device
        self._lock = filelock.FileLock(home.root / "queue.lock", timeout=0)
        self._held = ExitStack()
        self._log_start = 0
        self._is_card_new = False
        self._had_job = False
        self._cancel_seen: dict[int, float] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self.worker: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Supervisor":
        try:
            self._lock.acquire()
        except filelock.Timeout as error:
            raise BadInput(
                f"Shoehorn is already running on {self._home.root}. Use that page, or another --home."
            ) from error
        self._held.enter_context(self._queue.held_open())
        self._queue.number_after(self._home.last_job())  # A new queue must not write over an earlier one's results.
        self._release()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        self._end_worker()
        self._held.close()
        self._lock.release()

    def _end_worker(self) -> None:
        """Only ending the process frees the driver's share of the card. Its job waits again."""
        if self.worker:
            self.worker.kill()
            self.worker.wait()
        self.worker = None
        self._release()

    def _release(self, crash: str | None = None) -> None:
        job = self._queue.current()
        if job and job.cancel_asked:  # The worker died before it could clear up.
            results.remove(self._home.output_of(job.id))
        self._queue.release(crash)

    def _wants_calibration(self) -> bool:
        try:
            card = survey(self._device)
        except BadInput:
            return False
        # On Arc only the worker can tell.
        return card is None or Timings(self._home).wants_calibration(this_machine(card, MemoryOptions()))

    def _supervise(self) -> None:
        self._is_card_new = self._wants_calibration()
        while not self._stopping.wait(POLL_SECONDS if self.worker else IDLE_POLL_SECONDS):
            with suppress(BadInput, OSError):  # On a full disk, the queue goes on once there is room.
                self._look()

    def _look(self) -> None:
        if self.worker and (status := self.worker.poll()) is not None:
            if status and self._queue.worker_usage() is None and self._had_job:
                self._queue.claim()  # A worker that cannot even start counts against the first job.
            self._release(self._last_words(status) if status else None)
            self.worker = None
        job = self._queue.current()
        if not (job or self.worker or self._is_card_new or self._queue.switch("free_card")):
            return
        is_paused = self._queue.switch("paused")
        if is_asked := self._queue.switch("free_card"):
            self._queue.set_switch("free_card", False)
        if self.worker and (is_paused or is_asked or self._ignores_cancel(job)):
            self._end_worker()
        elif self.worker is None and not is_paused and (job or self._is_card_new):
            self._is_card_new = False  # A job calibrates its card too.
            self._had_job = bool(job)
            self.worker = self._start((job.options.get("device") if job else None) or self._device)

    def _ignores_cancel(self, job: Job | None) -> bool:
        if job is None or not job.cancel_asked:
            return False
        self._cancel_seen = {job.id: self._cancel_seen.get(job.id, time.monotonic())}
        return time.monotonic() - self._cancel_seen[job.id] > CANCEL_GRACE_SECONDS

    def _start(self, device: str | None) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-u", "-m", "backends.jobs.queue.worker", str(self._home.root), str(os.getpid())]
        with self._home.worker_log.open("ab") as log:
            self._log_start = log.tell()
            return subprocess.Popen(
                [*command, device or "", self._device or ""],
                cwd=PACKAGE_ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                # Ctrl+C is for the page, which then ends the worker. Windows has groups in place of sessions.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )

    def _last_words(self, status: int) -> str:
        with self._home.worker_log.open("rb") as log:
            log.seek(self._log_start)
            tail = log.read().decode(errors="replace").strip()[-600:]
        cause = tail or "It left no message, which usually means that the system ran out of RAM."
        return f"The worker kept stopping (status {status}). {cause}"
