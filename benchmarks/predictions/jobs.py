"""Runs a model's cases in one process, as the worker would, and holds each against its plan."""

import ctypes
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from backends.adapters import parse_request
from backends.engine.devices.card import CONTEXT_BYTES
from backends.engine.devices.device import Accelerator
from backends.engine.kernels.attention import sdpa
from backends.jobs.planning import plan_task, prepare
from backends.jobs.runner import Runner
from backends.store.home import Home
from backends.units import GIB, MIB
from benchmarks.measure import Silent, recorded
from benchmarks.predictions.cases import Case
from benchmarks.predictions.files import forget_results, request_fields
from tests.support.guardrail import GuardrailDouble

MOST_ABOVE_SHARE = 0.05
MOST_ABOVE_GIB = 200 * MIB / GIB
TIME_TOLERANCE = 0.15
DOUBLED_PHASES = ("check_text", "check_frames")
"""The guardrail's double takes no time, so these count on neither side."""


@contextmanager
def leaving_free(free_gib: float | None) -> Iterator[None]:
    """Takes the rest of the card behind torch's back. A consumer card's context comes out of what is left."""
    if free_gib is None:
        yield
        return
    driver = ctypes.CDLL("libcuda.so.1")
    pointer = ctypes.c_uint64()
    nbytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - int(free_gib * GIB) + CONTEXT_BYTES
    if status := driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(nbytes)):
        raise RuntimeError(f"cuMemAlloc failed with {status}")
    try:
        yield
    finally:
        driver.cuMemFree_v2(pointer)


def strip_features() -> None:
    """For this process: what a Turing card has on a Windows that refuses to pin."""
    mock.patch.object(Accelerator, "pin", return_value=None).start()
    mock.patch.dict(sdpa.BACKENDS, {"efficient": sdpa.BACKENDS["efficient"]}, clear=True).start()


def compared(result: dict[str, Any], is_timed: bool) -> dict[str, Any]:
    """Each phase as predicted GiB, measured GiB, predicted seconds and measured seconds, and what is off target."""
    plan = result["plan"]
    peaks = result["phase_peak_vram_gib"]
    phases = {
        name: [phase["peak_vram_gib"], peaks[name], phase["seconds"], result["seconds"][name]]
        for phase in plan["phases"]
        if (name := phase["name"]) in peaks
    }
    timed = [figures[2:] for name, figures in phases.items() if name not in DOUBLED_PHASES]
    predicted, measured = map(sum, zip(*timed, strict=True))
    is_close = plan["kernels"] == "triton"  # The plain path's count is only an upper bound.
    misses = [
        name
        for name, (planned, peak, *_) in phases.items()
        if planned < peak or (is_close and planned > peak + max(MOST_ABOVE_SHARE * peak, MOST_ABOVE_GIB))
    ]
    if is_timed and abs(predicted / measured - 1) > TIME_TOLERANCE:
        misses.append("time")
    misses += [warning for warning in result["warnings"] if "ran out" in warning]
    row = {name: plan[name] for name in ("offload", "quantization", "budget_gib")}
    row |= {"unused_gib": round(plan["budget_gib"] - result["peak_vram_gib"], 2), "phases": phases}
    return row | {"time_ratio": round(predicted / measured, 3) if is_timed else None, "misses": misses}


class Bench:
    """One model's runner, in a home that knows the card's speeds and no past job."""

    def __init__(self, root: Path, model: str, tuned: Path) -> None:
        self._root = root
        self._tuned = tuned
        self._home = Home(tuned.with_name(model))
        shutil.rmtree(self._home.root, ignore_errors=True)
        shutil.copytree(tuned, self._home.root)
        os.environ["TRITON_CACHE_DIR"] = str(self._home.root / "triton")
        self.runner = Runner(self._home, guardrail=GuardrailDouble)
        self._ran: dict[str, str] = {}
        self._count = 0

    def run(self, case: Case) -> dict[str, Any]:
        """The job's figures beside its plan's, or the label of a case that had the same plan."""
        self._count += 1
        request = parse_request(request_fields(case, self._root, self._count), self._root)
        self.forget(keeps_weights=case.is_warm)
        with leaving_free(case.free_gib):
            if case.group == "presets":
                task = prepare(request, case.options, self._home, GuardrailDouble)
                plan = plan_task(task, case.options, self.runner.machine(case.options, case.speed)).plan
                choices = repr([case.fields, plan.offload, [(each.placement, each.settings) for each in plan.phases]])
                if self._ran.setdefault(choices, case.label) != case.label:
                    return {"same_plan_as": self._ran[choices]}
            return compared(self.runner.run(request, case.options, self._home.outputs, Silent()), case.group == "timed")

    def forget(self, keeps_weights: bool = False) -> None:
        """So that only the calibration informs the next plan, and every phase runs."""
        shutil.rmtree(self._home.cache / "timings", ignore_errors=True)
        shutil.copytree(Home(self._tuned).cache, self._home.cache, dirs_exist_ok=True)
        forget_results(self._home.cache)
        shutil.rmtree(self._home.outputs, ignore_errors=True)
        if keeps_weights:
            self.runner.engine.tidy()
        else:
            self.runner.engine.drop()


_bench = cache(Bench)


def _shortened(case: Case) -> Case:
    if "config" in case.fields:
        stage = {"min_tokens": 40, "max_tokens": 40}
        changes: dict[str, Any] = {"config": {"abc": stage, "semantic": stage, "ode_steps": 1}, "max_minutes": None}
    else:
        changes = {"width": 256, "height": 256, "steps": 2}
        changes |= {"video": 5, "chunk_frames": 5} if "video" in case.fields else {"frames": 5}
    return replace(case, fields=case.fields | changes, options=replace(case.options, preset=None), free_gib=None)


def warm_up(root: Path, tuned: Path, cases: Sequence[Case]) -> None:
    """A short job of each kind compiles the kernels and quantizes the weights, which a user waits for once."""
    kinds = {
        (case.options.quantization, case.speed, case.fields.get("kv_cache"), "style_image" in case.fields): case
        for case in cases
    }
    bench = _bench(root, cases[0].model, tuned)
    for case in kinds.values():
        with recorded(model=case.model, warming_up=case.label):
            bench.run(_shortened(case))
    bench.forget()


def run_cases(root: Path, tuned: Path, cases: Sequence[Case], **labels: Any) -> list[dict[str, Any]]:
    """Prints a row for each of one model's cases, and returns the rows."""
    bench = _bench(root, cases[0].model, tuned)
    rows = []
    for case in cases:
        with recorded(model=case.model, case=case.label, speed=case.speed, plain=case.is_plain, **labels) as row:
            row |= bench.run(case)
        rows.append(row)
    bench.forget()
    return rows
