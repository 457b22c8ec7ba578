"""Whole jobs at full size, each phase's peak and the job's time held against the plan. Then the presets' own jobs.

python -m benchmarks.predictions FOLDER [--models MODEL ...] [--only timed|presets|largest] [--plain [--bare]]
    [--speeds SPEED ...]

FOLDER needs 100 GB. The weights written there are used again by a later run.
"""

import argparse
import itertools
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.measure import AS_ON_WINDOWS
from benchmarks.predictions import files, jobs
from benchmarks.predictions.cases import COMBINATIONS, LARGEST, MODELS, preset_cases

SPAWN = multiprocessing.get_context("spawn")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--only", choices=["timed", "presets", "largest"])
    parser.add_argument("--plain", action="store_true", help="no Triton and no expandable segments, as on Windows")
    parser.add_argument("--bare", action="store_true", help="also no pinning, and no flash or cuDNN attention")
    parser.add_argument("--speeds", nargs="+", default=["exact"], choices=["exact", "fast", "fastest"], help="in turn")
    arguments = parser.parse_args()
    root = arguments.folder.absolute()
    cases = [*COMBINATIONS, *LARGEST, *preset_cases()]
    speeds = itertools.cycle(arguments.speeds)
    cases = [replace(case, fields=case.fields | {"speed": next(speeds)}) for case in cases]
    os.environ.update(AS_ON_WINDOWS if arguments.plain else {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    files.write_weights(root, arguments.models)
    rows = []
    with ExitStack() as stack:
        setup = jobs.strip_features if arguments.bare else None
        workers = {model: stack.enter_context(ProcessPoolExecutor(1, SPAWN, setup)) for model in arguments.models}

        def start(work: Callable[..., Any], model: str, group: str) -> Future[Any]:
            chosen = [case for case in cases if case.model == model and case.group == group]
            return workers[model].submit(work, root, model, chosen)

        for group in (each for each in ("presets", "largest") if arguments.only in (None, each)):
            rows += [
                row for each in [start(jobs.run_cases, model, group) for model in workers] for row in each.result()
            ]
        if arguments.only in (None, "timed"):
            for each in [start(jobs.warm_up, model, "timed") for model in workers]:
                each.result()
            os.sync()  # Or the disk would still be busy when it is measured.
            rows += [row for model in workers for row in start(jobs.run_cases, model, "timed").result()]
    measured = [row for row in rows if "phases" in row]
    summary = {"measured": len(measured), "failed": sum("failed" in row for row in rows)}
    summary |= {"with_2_gib_unused": sum(row["unused_gib"] >= 2 for row in measured)}
    print(json.dumps(summary | {"on_target": sum(not row["misses"] for row in measured)}))


if __name__ == "__main__":
    main()
