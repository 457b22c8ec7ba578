"""SIGKILL at random moments, at most twice to a job, with each result held against an unbroken one."""

import itertools
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

from backends.jobs.queue.database import MAX_CRASHES
from benchmarks.faults.cases import Cases
from benchmarks.faults.harness import Harness, phase_seconds, running, wait_for


def measure(root: Path, cases: Cases) -> dict[str, Any]:
    kills = cases.counts.kills
    chance = random.Random(0)
    numbers = itertools.count()
    phases: Counter[str] = Counter()
    by_model: Counter[str] = Counter()
    tally: Counter[str] = Counter()
    with running(root / "unbroken") as unbroken, running(root / "killed", meddling="save_often") as killed:
        while by_model.total() < kills:
            requests = [cases.request(model, next(numbers)) for model in cases.kinds]
            expected = [unbroken.done(number) for number in [unbroken.add(request) for request in requests]]
            for number, reference in zip([killed.add(request) for request in requests], expected, strict=True):
                seconds = sum(phase_seconds(reference).values())
                while (job := killed.job(number)).crashes < min(MAX_CRASHES - 1, kills - by_model.total()):
                    if not (phase := _kill_after(killed, number, chance.uniform(0, seconds / (1 + job.crashes)))):
                        break
                    phases[phase] += 1
                job = killed.ended(number)
                by_model[job.request["model"]] += job.crashes
                tally["resumed"] += any("Resumed" in warning for warning in (job.result or {}).get("warnings", ()))
                tally.update(jobs=1, done=job.status == "done", equal=killed.hashes(job) == unbroken.hashes(reference))
        folders = len(list(killed.home.outputs.iterdir()))
    return {"kills": by_model.total(), **tally, "folders": folders, "by_model": by_model, "by_phase": phases}


def _kill_after(harness: Harness, number: int, seconds: float) -> str | None:
    """The phase that the job last reported, or None if it ended first."""
    wait_for(lambda: harness.job(number).status != "queued")
    time.sleep(seconds)
    job = harness.job(number)
    worker = harness.worker
    if job.finished or worker is None:
        return None
    worker.kill()
    wait_for(lambda: harness.worker is not worker)
    return job.progress.phase if job.progress else "start"
