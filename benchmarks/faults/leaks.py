"""Mixed jobs through one worker, a quarter of them cancelled in mid-job, and what the worker holds before and after."""

import itertools
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from backends.units import MIB
from benchmarks.faults.cases import Cases
from benchmarks.faults.harness import Harness, running

MODES = ("stream", "disk", "none", "phase")
CANCELLED_SHARE = 0.25


def measure(root: Path, cases: Cases, device: str = "cpu") -> dict[str, Any]:
    chance = random.Random(0)
    numbers = itertools.count()
    endings: Counter[str] = Counter()
    with running(root / "mixed", device) as harness:

        def one_of_each() -> dict[str, Any]:
            """It loads every library and starts every pool, and the last job keeps no weights."""
            for number in [harness.add(cases.request(model, next(numbers)), offload="disk") for model in cases.kinds]:
                harness.done(number)
            return _holdings(harness)

        def mixed(count: int) -> None:
            models = [chance.choice(list(cases.kinds)) for _ in range(count)]
            for number in [
                harness.add(cases.request(each, next(numbers)), offload=chance.choice(MODES)) for each in models
            ]:
                if chance.random() < CANCELLED_SHARE:
                    harness.reporting(number)
                    time.sleep(chance.uniform(0, 0.1))
                    harness.queue.cancel(number)
                endings[harness.ended(number).status] += 1

        holdings = {"before": one_of_each()}
        worker = harness.worker
        for moment in ("halfway", "after"):
            mixed(cases.counts.jobs // 2)
            holdings[moment] = one_of_each()
            print(holdings, dict(endings), file=sys.stderr, flush=True)
        return {**endings, **holdings, "same_worker": harness.worker is worker}


def _holdings(harness: Harness) -> dict[str, Any]:
    time.sleep(1.5)  # The worker tidies up, and publishes its figures every second.
    usage = harness.queue.worker_usage()
    assert harness.worker is not None
    assert usage is not None
    process = psutil.Process(harness.worker.pid)
    temporary = [*harness.home.root.rglob(".*"), *(harness.home.cache / "worker").iterdir()]
    return {
        "vram_mib": round(usage.reserved_bytes / MIB, 1),
        "ram_mib": round(usage.ram_bytes / MIB, 1),
        "threads": process.num_threads(),
        "open_files": min(process.num_fds() for _ in range(50)),  # It opens the queue for a moment to look for work.
        "temporary_files": len(temporary),
        "children": len(process.children()),
    }
