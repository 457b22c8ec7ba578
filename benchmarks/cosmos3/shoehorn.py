"""Whole jobs through the product's runner, under a cap, with a double of the guardrail."""

import itertools
import shutil
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from backends.adapters import parse_request
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress
from backends.jobs.runner import Runner
from backends.store.home import Home
from benchmarks.cosmos3.cases import Case
from benchmarks.measure import Silent, recorded
from tests.support.guardrail import GuardrailDouble


class StepClock(Silent):
    """Notes the last report of each step, so the gaps hold everything that a step does, the solver included."""

    def __init__(self) -> None:
        self.ends: dict[str, float] = {}

    def progress(self, progress: Progress) -> None:
        if progress.phase == "denoise" and progress.detail:
            self.ends[progress.detail] = time.perf_counter()


def run_job(runner: Runner, folder: Path, case: Case, listener: Silent) -> dict[str, Any]:
    shutil.rmtree(runner.engine.cache / "text-towers", ignore_errors=True)  # Every job pays for the text tower.
    fields = {"model": "cosmos3-nano", "checkpoint": str(folder), "recipe": "diffusers", "format": "png"}
    fields["speed"] = case.speed
    options = MemoryOptions(budget_gib=case.budget_gib, quantization="none")
    out = folder.parent / f"shoehorn-{case.label}"
    return runner.run(parse_request(case.request() | fields, folder), options, out, listener, save_latents=True)


def open_runner(folder: Path) -> Runner:
    return Runner(Home(folder.parent / "home"), guardrail=GuardrailDouble)


def time_cases(folder: Path, cases: Sequence[Case]) -> None:
    runner = open_runner(folder)
    for case in cases:
        contender, clock = f"shoehorn, {runner.engine.kernels.name}", StepClock()
        with recorded(weights=folder.name, clip=case.label, contender=contender, budget=case.budget_gib) as row:
            result = run_job(runner, folder, case, clock)
            gaps = [later - earlier for earlier, later in itertools.pairwise(clock.ends.values())]
            plan = {phase["name"]: phase for phase in result["plan"]["phases"]}
            row |= {"step": round(statistics.median(gaps), 4), "phases": result["seconds"]}
            row |= {"torch_gib": result["peak_vram_gib"], "phase_gib": result["phase_peak_vram_gib"]}
            row |= {"planned_gib": [phase["peak_vram_gib"] for phase in plan.values()]}
            row |= plan["denoise"]["blocks"] | plan["denoise"]["settings"] | {"replayed": result["plan"]["replayed"]}
            row |= {"lossy": result["lossy"], "passes": result.get("passes")}


def one_job(folder: Path, case: Case) -> None:
    run_job(open_runner(folder), folder, case, Silent())
