"""Compiling ahead: what is compiled, what a plan counts for it, and what is remembered of a crash."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from backends.engine.devices.device import Device
from backends.engine.kernels.crashes import CrashedBefore, CrashLog
from backends.engine.kernels.launch import Launch
from backends.engine.planning.compiling import FIRST_WAIT, FURTHER_WAIT, compiled_keys
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.precompile import precompiling
from backends.errors import Cancelled
from backends.jobs.planning import plan_with
from tests.support.jobs import FIVE_B
from tests.support.kernels import require_triton
from tests.support.processes import ROOT
from tests.support.rehearsals import RTX_30


@pytest.fixture
def plan_of(shoehorn, ask):
    def plan(compiled, **fields):
        machine = nominal_machine(MemoryOptions(preset="8gb"))
        machine = replace(machine, has_fused_kernels=True, low_precision=RTX_30, compiled=compiled)
        return plan_with(shoehorn.plan(ask(FIVE_B, **fields)).task, machine, "disk", "int8")

    return plan


@pytest.fixture
def engine(tmp_path):
    require_triton()
    from backends.engine.kernels.fused import FusedKernels

    return SimpleNamespace(kernels=FusedKernels(), device=Device(), cache=tmp_path / "cache")


def waits(plan, compiled):
    seconds = {phase.name: phase.seconds - compiled.phase(phase.name).seconds for phase in plan.phases}
    assert seconds.pop("quantize", 0) == 0
    return seconds


def test_a_jobs_kernels_are_compiled_once_and_only_its_first_plan_counts_that(plan_of, engine, monkeypatch):
    compiled = []
    monkeypatch.setattr(Launch, "compile", lambda launch: compiled.append(launch) or {(1, 1, 1): None})
    first = plan_of(frozenset(), speed="fastest")
    with precompiling(engine, first):
        pass
    names = {launch.kernel.fn.__name__ for launch in compiled}
    assert names >= {"scaled", "quantize_rows", "through_pointers", "rms_rotate", "rms_silu"}
    assert len({launch.variant for launch in compiled}) == len(compiled)

    known = compiled_keys(engine.cache)
    second = plan_of(known, speed="fastest")
    assert waits(first, second) == pytest.approx({"text": FIRST_WAIT.leading, "denoise": FIRST_WAIT.rest, "decode": 0})
    assert not any(phase.uncompiled for phase in plan_of(known, speed="fastest", width=128).phases)
    another = plan_of(known, speed="exact")
    assert [phase.name for phase in another.phases if phase.uncompiled] == ["denoise"]
    assert list(waits(another, plan_of(None, speed="exact")).values()) == pytest.approx([*FURTHER_WAIT, 0])


def test_a_cancelled_job_notes_nothing_as_compiled(plan_of, engine):
    with pytest.raises(Cancelled), precompiling(engine, plan_of(frozenset())):
        raise Cancelled
    assert compiled_keys(engine.cache) == frozenset()


def test_a_kernel_that_killed_its_process_is_left_out_of_the_next(tmp_path):
    crash = (
        "import os, pathlib, sys, types; from backends.engine.kernels.crashes import CrashLog\n"
        "device = types.SimpleNamespace(name='CPU', synchronize=lambda: None)\n"
        "with CrashLog(pathlib.Path(sys.argv[1]), device) as log, log.watching('int8, tile 1'): os._exit(139)"
    )
    assert subprocess.run([sys.executable, "-c", crash, str(tmp_path)], cwd=ROOT).returncode == 139
    for _ in range(2):
        with CrashLog(tmp_path, Device()) as log:
            with log.watching("int8, tile 2"):
                pass
            with pytest.raises(CrashedBefore), log.watching("int8, tile 1"):
                pass
