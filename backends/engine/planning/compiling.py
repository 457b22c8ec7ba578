"""Which phases' Triton kernels this machine has compiled, and how long a job waits for the others."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from backends.engine.planning.demand import PhaseDemand
from backends.engine.planning.low_precision import autotune_conditions
from backends.engine.planning.machine import Machine
from backends.engine.planning.plan import PhasePlan
from backends.files import digest

FORMAT_VERSION = 1


class Wait(NamedTuple):
    """The seconds that compiling adds to a job on the usual host."""

    leading: float
    """In the first phase on the card, which compiles kernels of its own and shares the interpreter."""
    rest: float
    """In the first phase that is compiled for."""


FIRST_WAIT = Wait(3.7, 0.85)
FURTHER_WAIT = Wait(0.65, 2.7)
"""Where some of the job's phases have been compiled, as for a new speed."""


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
    """Marks the phases to compile for, and counts the wait where it falls."""
    if not machine.has_fused_kernels or machine.compiled is None:
        return list(planned)
    keys = [_key(phase, machine) if phase.rehearse else "" for phase in phases]
    missing = [index for index, key in enumerate(keys) if key and key not in machine.compiled]
    marked = list(planned)
    if not missing:
        return marked
    for index in missing:
        marked[index] = replace(marked[index], uncompiled=keys[index])
    wait = FURTHER_WAIT if machine.compiled.intersection(keys) else FIRST_WAIT
    leading = next((index for index, phase in enumerate(phases) if phase.weight_bytes), missing[0])
    for index, seconds in ((leading, wait.leading), (missing[0], wait.rest)):
        marked[index] = replace(marked[index], seconds=marked[index].seconds + seconds * machine.speeds.cold_slowdown)
    return marked


def _key(phase: PhaseDemand, machine: Machine) -> str:
    """The weights' sizes stand for their shapes and encodings. A clip's size changes no kernel."""
    used = machine.low_precision.within(phase.setups[0].roundable)
    kernels = [config and (config.kind, config.tile) for config in (used.products, used.attention)]
    weights = phase.block_bytes, phase.fixed_bytes
    return digest(FORMAT_VERSION, machine.name, machine.dtype, autotune_conditions(), kernels, used.is_sparse, weights)
