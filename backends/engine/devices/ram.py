"""System RAM: how much a job may use, and how much it did."""

import ctypes
import sys
import threading
from collections.abc import Callable

import psutil

from backends.engine.devices import container

SAMPLE_SECONDS = 0.05


def own_bytes() -> int:
    """This process's memory, without the libraries and files that the system can drop and read again."""
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def total_and_available_bytes() -> tuple[int, int]:
    """Within a container's limits, if there are any."""
    memory = psutil.virtual_memory()
    totals, available = zip((memory.total, memory.available), *container.limits(), strict=True)
    return min(totals), min(available)


def usable_bytes() -> int:
    """What a job may plan for: most of the free RAM, and what this process already holds."""
    return int(0.85 * total_and_available_bytes()[1]) + own_bytes()


def pinnable_bytes() -> int:
    """The most RAM that a job pins."""
    return int(0.45 * total_and_available_bytes()[0])  # Windows refuses near half.


def release_freed_memory() -> None:
    """glibc keeps freed pages that lie between ones in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class PeakMeter:
    """Samples anonymous plus pinned memory while it is open."""

    def __init__(self, pinned_bytes: Callable[[], int]) -> None:
        self.peak_bytes = 0
        self._pinned_bytes = pinned_bytes
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def _sample(self) -> None:
        # Linux files pinned pages under shared memory; Windows' figure already has them.
        pinned = self._pinned_bytes() if sys.platform == "linux" else 0
        self.peak_bytes = max(self.peak_bytes, own_bytes() + pinned)

    def _watch(self) -> None:
        while not self._closed.wait(SAMPLE_SECONDS):
            self._sample()

    def __enter__(self) -> "PeakMeter":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        self._sample()
