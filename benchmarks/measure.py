"""Timing, memory sampling, and running each contender in a process of its own."""

import json
import multiprocessing
import os
import pkgutil
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from backends.engine.devices.survey import read_gpu
from backends.engine.progress import Progress
from backends.units import gib

HAS_GPU = torch.cuda.is_available()
AS_ON_WINDOWS = {"SHOEHORN_KERNELS": "torch", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}


def environment_of(is_plain: bool) -> dict[str, str]:
    """The variables that choose the kernels and the allocator."""
    return AS_ON_WINDOWS if is_plain else {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def one_of(names: Sequence[str]) -> Callable[[str], str]:
    """An argument's type. argparse's `choices` refuses a list of defaults, and a typo would measure nothing."""
    return lambda name: names[names.index(name)]


@contextmanager
def speed_of(label: str) -> Iterator[str]:
    """A request's speed for a row's label. Under "draft-forced", sparse attention keeps a quarter of its blocks."""
    with mock.patch.dict(os.environ, {"SHOEHORN_DRAFT_SHARE": "0.25" if label == "draft-forced" else ""}):
        yield label.removesuffix("-forced")


class Silent:
    """A listener that ignores what it hears."""

    def progress(self, progress: Progress) -> None: ...

    def preview(self, picture: object) -> None: ...


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        if HAS_GPU:
            torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        if HAS_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times), 5)


def print_profile(work: Callable[[], object]) -> None:
    """The kernels that take longest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds_of(work)
    for event in sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)[:12]:
        print(f"    {event.device_time_total / 1e3:9.1f} ms {event.count:6d}  {event.key[:70]}")


@contextmanager
def sampling(row: dict[str, Any], name: str, read_bytes: Callable[[], int]) -> Iterator[None]:
    """Puts the highest reading, in GiB, into `row`."""
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(0.05):
            row[name] = max(row.get(name, 0), gib(read_bytes()))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def card_bytes() -> int:
    """NVML's figure: torch's, plus the driver's context."""
    reading = read_gpu()
    return reading.used_bytes if reading else 0


@contextmanager
def recorded(**row: Any) -> Iterator[dict[str, Any]]:
    """Prints one line of JSON for a measurement, or for its failure; the next one still runs."""
    if HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    try:
        with sampling(row, "nvml_gib", card_bytes):
            yield row
        if HAS_GPU:
            row.setdefault("torch_gib", gib(torch.cuda.max_memory_reserved()))
    except Exception as error:
        traceback.print_exc(limit=-6)
        row["failed"] = f"{type(error).__name__}: {error}"[:200]
    print(json.dumps(row | {"wall": round(time.perf_counter() - start, 1)}), flush=True)


def in_own_process(work: Callable[..., Any], *arguments: Any, environment: dict[str, str] | None = None) -> None:
    """So that no contender inherits another's pinned memory, allocator or patches. A failed set-up ends the run."""
    with (
        mock.patch.dict(os.environ, environment_of(is_plain=False) | (environment or {})),
        ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool,
    ):
        pool.submit(work, *arguments).result()


def call_in_own_process(name: str, *arguments: Any, environment: dict[str, str] | None = None) -> None:
    """Takes "module:function", so that only that process pays for the module's imports."""
    in_own_process(call_by_name, name, *arguments, environment=environment)


def call_by_name(name: str, *arguments: Any) -> None:
    pkgutil.resolve_name(name)(*arguments)


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference, over the norm of `expected`."""
    return round(float((found.float() - expected.float()).norm() / expected.float().norm()), 6)
