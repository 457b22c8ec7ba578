"""The starter's score and PSNR at each quantization and speed, each clip beside the exact one with its seed and prompt.

python -m benchmarks.quality.starter --samples 1000 --workers 16 --settings none:fast nf4:exact

The starter's clips are too short for `draft` to skip anything, unless SHOEHORN_DRAFT_BLOCK sets small blocks.
Finished samples stay in the scratch folder, so the same command goes on after an interruption. Empty it after changing
the code. Clips are made seed by seed, so a run that is cut short has measured every setting.
"""

import argparse
import json
import math
import multiprocessing
import signal
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from backends.adapters.request import Speed
from backends.engine.devices.device import find_device
from backends.engine.planning.options import DTYPES, QUANTIZATIONS, MemoryOptions
from backends.files import read_json_object, replacing, write_json
from backends.jobs.runner import Runner
from backends.store.home import Home
from training.evaluate import generate
from training.scorer import Pixels, exam, read_clip

SETTINGS = [f"{method}:{speed}" for method in QUANTIZATIONS if method != "auto" for speed in get_args(Speed)]
REFERENCE = "none:exact"


@dataclass(frozen=True)
class Study:
    """The samples of one device, type and number of steps. They are kept, so a later run goes on."""

    scratch: Path
    device: str
    dtype: str | None
    steps: int

    @property
    def folder(self) -> Path:
        return self.scratch / f"{self.device.partition(':')[0]}-{self.dtype or 'default'}-{self.steps}-steps"

    def record(self, setting: str, seed: int) -> Path:
        """Where one sample's figures are kept."""
        return self.folder / setting.replace(":", "-") / f"{seed}.json"

    def measure(self, settings: Sequence[str], seed: int) -> None:
        """Makes the seed's clip at each setting that has no record yet."""
        kept = self.record(REFERENCE, seed).with_suffix(".npy")
        if not (kept.exists() and self.record(REFERENCE, seed).exists()):
            clip, facts = self._make(REFERENCE, seed)
            with replacing(kept) as partial, partial.open("wb") as file:
                np.save(file, clip)
            write_json(self.record(REFERENCE, seed), facts | {"squared_error": 0.0})
        exact = np.load(kept).astype(np.float32)
        for setting in settings:
            if not self.record(setting, seed).exists():
                clip, facts = self._make(setting, seed)
                write_json(self.record(setting, seed), facts | {"squared_error": float(np.mean((clip - exact) ** 2))})

    def _make(self, setting: str, seed: int) -> tuple[Pixels, dict[str, Any]]:
        method, speed = setting.split(":")
        scene = exam(seed + 1)[seed]
        fields = {"prompt": scene.prompt, "seed": seed, "steps": self.steps, "speed": speed}
        options = MemoryOptions(quantization=method, device=self.device, dtype=self.dtype)
        with tempfile.TemporaryDirectory() as out:
            clip, result = generate(_runner(self.scratch / "home", self.device), fields, options, Path(out))
        facts = {"version": 1, "is_right": read_clip(clip) == scene}
        return clip, facts | {name: result[name] for name in ("passes", "lossy", "sparse_attention") if name in result}

    def summary(self, setting: str, samples: int) -> dict[str, Any]:
        paths = ([self.record(each, seed) for each in (setting, REFERENCE)] for seed in range(samples))
        pairs = [[read_json_object(path) for path in pair] for pair in paths if all(map(Path.exists, pair))]
        method, speed = setting.split(":")
        row: dict[str, Any] = {"quantization": method, "speed": speed, "samples": len(pairs)}
        if not pairs:
            return row
        ours, exact = zip(*pairs, strict=True)
        psnr = [10 * math.log10(255**2 / each["squared_error"]) for each in ours if each["squared_error"]]
        run, skipped = (sum(each["passes"][name] for each in ours) for name in ("run", "skipped"))
        if sparse := [each["sparse_attention"] for each in ours if "sparse_attention" in each]:
            row |= {name: round(statistics.mean(each[name] for each in sparse), 3) for name in sparse[0]}
        return row | {
            "score": round(100 * statistics.mean(each["is_right"] for each in ours), 1),
            "exact_score": round(100 * statistics.mean(each["is_right"] for each in exact), 1),
            "turned_wrong": sum(reference["is_right"] > each["is_right"] for each, reference in pairs),
            "turned_right": sum(reference["is_right"] < each["is_right"] for each, reference in pairs),
            "identical": len(pairs) - len(psnr),
            "mean_psnr_db": round(statistics.mean(psnr), 1) if psnr else None,
            "worst_psnr_db": round(min(psnr), 1) if psnr else None,
            "passes_skipped": round(skipped / (run + skipped), 3),
            "lossy": sorted({entry for each in ours for entry in each["lossy"]}),
        }


@cache
def _runner(home: Path, device: str) -> Runner:
    """One for each worker process."""
    torch.set_num_threads(1)
    return Runner(Home(home), device)


def measure_all(study: Study, settings: Sequence[str], samples: int, workers: int, seconds: float | None) -> None:
    """Ends after `seconds`, once the seeds in hand are done."""
    deadline = time.monotonic() + seconds if seconds is not None else None
    seeds = [seed for seed in range(samples) if not all(study.record(each, seed).exists() for each in settings)]
    context = multiprocessing.get_context("spawn")
    ignoring = (signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(workers, context, signal.signal, ignoring)
    try:
        # The first goes alone, to calibrate an idle card and fill the caches that all workers share.
        for batch in (seeds[:1], seeds[1:]):
            left = None if deadline is None else deadline - time.monotonic()
            list(pool.map(study.measure, [settings] * len(batch), batch, timeout=left))
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS, metavar="QUANTIZATION:SPEED")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=DTYPES)
    parser.add_argument("--workers", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--seconds", type=float, help="stop after about so long; 0 only prints what is there")
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "shoehorn-starter-quality"))
    arguments = parser.parse_args()
    kind, number = find_device(arguments.device)
    device = kind if kind == "cpu" else f"{kind}:{number}"
    study = Study(arguments.scratch.absolute(), device, arguments.dtype, arguments.steps)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if arguments.seconds != 0:
            with suppress(TimeoutError, KeyboardInterrupt):
                measure_all(study, arguments.settings, arguments.samples, arguments.workers, arguments.seconds)
    finally:
        for setting in arguments.settings:
            print(json.dumps(study.summary(setting, arguments.samples)), flush=True)


if __name__ == "__main__":
    main()
