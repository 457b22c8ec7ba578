"""Whole jobs at full size, each phase's peak and the job's time held against the plan. Linux only.

python -m benchmarks.predictions FOLDER [--models MODEL ...] [--only timed presets busy largest]

timed    short jobs in every offload mode and at every speed, with each model's first job and one on the plain path
presets  each preset's default jobs under its budget
busy     the 8 GB preset's, with 5.5 GiB free
largest  each model's largest job, plain, with no pinned memory and only torch's "efficient" attention

FOLDER needs 100 GB. The weights written there, and the card's calibration and autotuning, serve later runs too.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.measure import environment_of
from benchmarks.predictions import files, jobs
from benchmarks.predictions.cases import COMBINATIONS, LARGEST, MODELS, Case, preset_cases
from benchmarks.whole_job.homes import tuned_home

GROUPS = ("timed", "presets", "busy", "largest")
Row = dict[str, Any]


class Worker:
    """A process for one model's cases."""

    def __init__(self, pool: ProcessPoolExecutor, root: Path, tuned: Path, cases: Sequence[Case]) -> None:
        self._pool = pool
        self._root = root
        self._tuned = tuned
        self.cases = cases

    def start(self, work: Callable[..., Any], cases: Sequence[Case], **labels: Any) -> Future[Any]:
        return self._pool.submit(work, self._root, self._tuned, cases, **labels)


@contextmanager
def workers_for(root: Path, cases: Sequence[Case], is_plain: bool, is_bare: bool = False) -> Iterator[list[Worker]]:
    """One for each model that has cases on that path, ready when all have imported torch."""
    setup = jobs.strip_features if is_bare else None
    with mock.patch.dict(os.environ, environment_of(is_plain)), ExitStack() as stack:
        workers = []
        starting = []
        for model in MODELS:
            if own := [case for case in cases if (case.model, case.is_plain) == (model, is_plain)]:
                tuned = tuned_home(root, is_plain)
                pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), setup)
                workers.append(Worker(stack.enter_context(pool), root, tuned, own))
                starting.append(pool.submit(os.sync))  # Or the disk would still be busy when it is read.
        for each in starting:
            each.result()
        yield workers


def timed(root: Path, cases: Sequence[Case]) -> Iterator[Row]:
    """One job at a time. Only the warming up runs side by side."""
    with workers_for(root, cases, is_plain=False) as workers:
        for worker in workers:
            yield from worker.start(jobs.run_cases, worker.cases[:1], first=True).result()
        for each in [worker.start(jobs.warm_up, worker.cases[1:]) for worker in workers]:
            each.result()
        for worker in workers:
            yield from worker.start(jobs.run_cases, worker.cases[1:]).result()
    with workers_for(root, cases, is_plain=True) as workers:
        for worker in workers:
            yield from worker.start(jobs.run_cases, worker.cases, first=True).result()


def untimed(root: Path, cases: Sequence[Case], group: str) -> Iterator[Row]:
    """The models run side by side, unless each must find a given amount free."""
    is_largest = group == "largest"
    with workers_for(root, cases, is_plain=is_largest, is_bare=is_largest) as workers:
        runs = (worker.start(jobs.run_cases, worker.cases) for worker in workers)
        for each in runs if group == "busy" else list(runs):
            yield from each.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--only", nargs="*", default=GROUPS, choices=GROUPS)
    arguments = parser.parse_args()
    root = arguments.folder.absolute()
    files.write_weights(root, arguments.models)
    every = (*COMBINATIONS, *LARGEST, *preset_cases())
    for group in arguments.only:
        cases = [case for case in every if case.group == group and case.model in arguments.models]
        rows = list(timed(root, cases) if group == "timed" else untimed(root, cases, group))
        measured = [row for row in rows if "phases" in row]
        summary = {"group": group, "measured": len(measured), "failed": sum("failed" in row for row in rows)}
        print(json.dumps(summary | {"on_target": sum(not row["misses"] for row in measured)}))


if __name__ == "__main__":
    main()
