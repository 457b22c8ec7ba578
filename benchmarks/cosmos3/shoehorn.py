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
from benchmarks.measure import Silent, recorded, speed_of
from tests.support.guardrail import GuardrailDouble


class StepClock(Silent):
    """Notes the last report of each step, so the gaps hold everything that a step does, the solver included."""

    def __init__(self) -> None:
        self.ends: dict[str, float] = {}

    def progress(self, progress: Progress) -> None:
        if progress.phase == "denoise" and progress.detail:
            self.ends[progress.detail] = time.perf_counter()


def run_job(runner: Runner, folder: Path, case: Case, listener: Silent) -> dict[str, Any]:
    root = folder.parent
    shutil.rmtree(runner.engine.cache / "text-towers", ignore_errors=True)  # Every job pays for the text tower.
    options = MemoryOptions(budget_gib=case.budget_gib, ram_budget_gib=case.ram_budget_gib, quantization="none")
    with speed_of(case.speed) as speed:
        request = parse_request(case.request(root) | {"checkpoint": str(folder), "speed": speed}, root)
        return runner.run(request, options, root / f"shoehorn-{case.label}", listener, save_latents=True)


def open_runner(root: Path) -> Runner:
    return Runner(Home(root / "home"), guardrail=GuardrailDouble)


def time_cases(root: Path, cases: Sequence[Case], weights: str | None = None) -> None:
    """The jobs with a RAM budget come first, since a process never gives all its RAM back."""
    runner = open_runner(root)
    for case in sorted(cases, key=lambda case: case.ram_budget_gib is None):
        folder = root / (weights or case.weights)
        contender = f"shoehorn, {runner.engine.kernels.name}"
        clock = StepClock()
        with recorded(weights=folder.name, clip=case.label, contender=contender, budget=case.budget_gib) as row:
            result = run_job(runner, folder, case, clock)
            gaps = [later - earlier for earlier, later in itertools.pairwise(clock.ends.values())]
            plan = {phase["name"]: phase for phase in result["plan"]["phases"]}
            row |= {"step": round(statistics.median(gaps), 4), "phases": result["seconds"]}
            row |= {"torch_gib": result["peak_vram_gib"], "phase_gib": result["phase_peak_vram_gib"]}
            row |= {"planned_gib": [phase["peak_vram_gib"] for phase in plan.values()]}
            row |= {"ram_gib": result["peak_ram_gib"], "offload": result["plan"]["offload"]}
            row |= plan["denoise"]["blocks"] | plan["denoise"]["settings"] | {"replayed": result["plan"]["replayed"]}
            row |= {"lossy": result["lossy"], "passes": result.get("passes")}
    runner.engine.close()


def one_job(root: Path, case: Case) -> None:
    run_job(open_runner(root), root / case.weights, case, Silent())
