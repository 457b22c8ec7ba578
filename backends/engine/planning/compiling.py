"""Which phases' Triton kernels this machine has compiled, and how long a job waits for the others."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from backends.engine.planning.demand import PhaseDemand
from backends.engine.planning.low_precision import autotune_conditions
from backends.engine.planning.machine import Machine
from backends.engine.planning.plan import PhasePlan
from backends.files import digest

FORMAT_VERSION = 1
COMPILE_SECONDS = 4.4
"""What compiling adds to a job. Earlier phases hide little of it: they compile too, and share the interpreter."""
FURTHER_SECONDS = 3.4
"""The same where some of its phases have been compiled, as for a new speed."""


def compiled_keys(cache: Path) -> frozenset[str]:
    """Each is an empty file's name. Losing one only costs a rehearsal, since Triton keeps the kernels."""
    return frozenset(path.name for path in (cache / "compiled").glob("*"))


def note_compiled(cache: Path, keys: Iterable[str]) -> None:
    """Later plans then count no compiling for these keys."""
    with suppress(OSError):  # A full disk must not fail a job for this.
        (cache / "compiled").mkdir(parents=True, exist_ok=True)
        for key in keys:
            (cache / "compiled" / key).touch()


def with_compiling(planned: Sequence[PhasePlan], phases: Sequence[PhaseDemand], machine: Machine) -> list[PhasePlan]:
    """Marks the phases to compile for. The first of them counts the time for all."""
    if not machine.has_fused_kernels or machine.compiled is None:
        return list(planned)
    keys = [_key(phase, machine) if phase.rehearse else "" for phase in phases]
    remaining = FURTHER_SECONDS if machine.compiled.intersection(keys) else COMPILE_SECONDS
    remaining *= machine.speeds.cold_slowdown
    marked = []
    for plan, key in zip(planned, keys, strict=True):
        if key and key not in machine.compiled:
            marked.append(replace(plan, uncompiled=key, seconds=plan.seconds + remaining))
            remaining = 0.0
        else:
            marked.append(plan)
    return marked


def _key(phase: PhaseDemand, machine: Machine) -> str:
    """The weights' sizes stand for their shapes and encodings. A clip's size changes no kernel."""
    used = machine.low_precision.within(phase.setups[0].roundable)
    kernels = [config and (config.kind, config.tile) for config in (used.products, used.attention)]
    weights = phase.block_bytes, phase.fixed_bytes
    return digest(FORMAT_VERSION, machine.name, machine.dtype, autotune_conditions(), kernels, used.is_sparse, weights)
