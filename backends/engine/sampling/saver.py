"""Saves a loop's state on another thread while the loop goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress

WAITING_SHARE = 0.01
"""If a slow disk holds the loop up, saves are spaced out until that is this much of its time."""


class Saver:
    """However the loop ends, the last state that it offered is saved, so a job goes on from that very step."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._due_at = time.monotonic() + interval_seconds
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._unsaved: Callable[[], None] | None = None
        self._writing: Future[None] | None = None
        self._being_written: Callable[[], None] | None = None
        self._has_failed = False

    def offer(self, save: Callable[[], None]) -> None:
        """`save` may be called until the next offer or `withdraw`."""
        if self._writing and self._writing.done():
            self._wait()
        self._unsaved = save
        if self._has_failed:  # Going on would only make more work that cannot be kept.
            self._save_now()
        elif self._writing is None and time.monotonic() >= self._due_at:
            self._writing = self._thread.submit(save)
            self._due_at = time.monotonic() + self._interval_seconds
            self._being_written = save

    def withdraw(self) -> None:
        """Before the offered state changes."""
        self._wait()
        self._unsaved = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # What ended the loop is the error to report.
        with self._thread, suppress(Exception) if failure else nullcontext():
            self._wait()
            self._save_now()

    def _save_now(self) -> None:
        save = self._unsaved
        self._unsaved = None
        self._has_failed = False
        if save:
            save()

    def _wait(self) -> None:
        if self._writing:
            start = time.monotonic()
            self._has_failed = self._writing.exception() is not None
            self._writing = None
            self._due_at = max(self._due_at, start + (time.monotonic() - start) / WAITING_SHARE)
            if not self._has_failed and self._unsaved is self._being_written:
                self._unsaved = None
