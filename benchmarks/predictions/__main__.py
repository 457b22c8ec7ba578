"""Whole jobs at full size, each phase's peak and the job's time held against the plan. Then the presets' own jobs.

python -m benchmarks.predictions [MODEL ...] [--only fitted|held-out|presets ...] [--plain] [--scratch DIR]
"""

import argparse
import json
import multiprocessing
import operator
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measure import AS_ON_WINDOWS
from benchmarks.predictions import files, jobs
from benchmarks.predictions.cases import COMBINATIONS, MODELS, preset_cases

SPAWN = multiprocessing.get_context("spawn")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--only", nargs="+", default=["fitted", "held-out", "presets"])
    parser.add_argument("--plain", action="store_true", help="no Triton and no expandable segments, as on Windows")
    parser.add_argument("--scratch", help="a folder with 100 GB free, or 50 for the two Wan models or the other three")
    arguments = parser.parse_args()
    cases = [case for case in COMBINATIONS if ("fitted" if case.is_fitted else "held-out") in arguments.only]
    cases += preset_cases() if "presets" in arguments.only else []
    os.environ.update(AS_ON_WINDOWS if arguments.plain else {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    rows = []
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        writers = [write for model in arguments.models for write in files.writers(Path(name))[model]]
        with ProcessPoolExecutor(len(writers), SPAWN) as pool:
            list(pool.map(operator.call, writers))
        os.sync()  # Or the disk would still be busy when it is measured.
        for model in arguments.models:
            with ProcessPoolExecutor(1, SPAWN) as pool:
                rows += pool.submit(
                    jobs.run_cases, Path(name), [case for case in cases if case.model == model]
                ).result()
    measured = [row for row in rows if "phases" in row]
    summary = {"measured": len(measured), "failed": sum("failed" in row for row in rows)}
    summary |= {"with_2_gib_unused": sum(row["unused_gib"] >= 2 for row in measured)}
    print(json.dumps(summary | {"on_target": sum(not row["misses"] for row in measured)}))


if __name__ == "__main__":
    main()
