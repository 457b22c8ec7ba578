"""Starts a job in a new interpreter and a home of its own, and measures its RAM from outside."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import environment_of, recorded, sampling


def process_bytes(pid: int) -> int:
    """Anonymous plus shared memory, which is where the driver's pinned pages are counted."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
    return 0


def started(home: Path, *arguments: str, is_plain: bool = False) -> subprocess.Popen[bytes]:
    """The module `process`, which keeps its compiled kernels in the home."""
    command = [sys.executable, "-m", "benchmarks.whole_job.process", str(home), *arguments]
    environment = os.environ | environment_of(is_plain) | {"TRITON_CACHE_DIR": str(home / "triton")}
    return subprocess.Popen(command, env=environment)


def wait_for(process: subprocess.Popen[bytes], row: dict[str, Any]) -> None:
    """Samples its RAM into `row`."""
    with sampling(row, "sampled_ram_gib", partial(process_bytes, process.pid)):
        if process.wait():
            raise RuntimeError(f"status {process.returncode}")


def tuned_home(folder: Path, is_plain: bool) -> Path:
    """A home to copy: it has calibrated and autotuned the card, and run no job."""
    home = folder / ("plain" if is_plain else "fused") / "tuned"
    if not home.exists():
        with recorded(job="calibration and autotuning", plain=is_plain) as row:
            wait_for(started(home, is_plain=is_plain), row)
    return home
