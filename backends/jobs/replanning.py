"""Plans a job that has begun: with the settings that it had, and in less memory where it ran out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

from backends.adapters.contract import Task
from backends.engine.devices.shortage import Memory
from backends.engine.planning.demand import PhaseDemand
from backends.engine.planning.machine import Machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import PhasePlan
from backends.jobs.planning import PlannedJob, plan_task, unscoped
from backends.jobs.resume import Choices
from backends.units import gib

STEP_DOWN = 0.75
"""A phase that ran out is planned again for this share of what it was planned to take."""
PLACING_SETTINGS = ("spill_bytes", "table_on_card", "branches_together")
"""They move data or reorder work, and leave every sum as it is."""


@dataclass(frozen=True)
class Shortage:
    """A memory that ran out, and the phase as it was planned then."""

    memory: Memory
    phase: PhasePlan

    def size_of(self, phase: PhasePlan) -> int:
        """What a phase takes of the memory that ran out."""
        return phase.vram_bytes if self.memory == "card" else phase.ram_bytes

    def is_no_smaller_than(self, earlier: "Shortage") -> bool:
        """Whether stepping down after the earlier one gained nothing."""
        is_alike = (self.memory, self.phase.name) == (earlier.memory, earlier.phase.name)
        return is_alike and self.size_of(self.phase) >= self.size_of(earlier.phase)

    def reduced(self, machine: Machine) -> Machine:
        """The machine to plan the phase for next."""
        limit = int(STEP_DOWN * self.size_of(self.phase))
        if self.memory == "card":
            return replace(machine, budget_bytes=min(machine.budget_bytes, limit))
        return replace(machine, ram_bytes=min(machine.ram_bytes, limit))

    @property
    def cause(self) -> str:
        return f"The {'card' if self.memory == 'card' else 'system'} ran out of memory in the {self.phase.name} phase"

    def notice(self, job: PlannedJob) -> str:
        """What happened, and how the job went on."""
        sizes = [gib(self.size_of(phase)) for phase in job.plan.phases if phase.name == self.phase.name]
        before = gib(self.size_of(self.phase))
        how = "".join(f", in {size:g} GiB where it had {before:g}" for size in sizes if size < before)
        return f"{self.cause}. The job went on with offload {job.plan.offload}{how}, at the same quality."


def plan_again(
    task: Task, options: MemoryOptions, machine: Machine, choices: Choices, shortages: Sequence[Shortage]
) -> PlannedJob:
    """The plan's budget stays the machine's, so what a phase gives up is room for whatever its plan had missed."""
    options = replace(options, quantization=choices.quantization)
    if shortages:
        spares_ram = options.wanted_offload == "disk" or any(shortage.memory == "ram" for shortage in shortages)
        options = replace(options, offload="disk" if spares_ram else "stream")
    as_before = cast(Task, _AsBefore(task, choices.settings))
    job = plan_task(as_before, options, machine)
    options = replace(options, offload=job.plan.offload)

    @cache  # A film has hundreds of phases, and only a few different limits.
    def phases_within(budget_bytes: int, ram_bytes: int, is_as_before: bool) -> dict[str, PhasePlan]:
        limits = replace(machine, budget_bytes=budget_bytes, ram_bytes=ram_bytes)
        plan = plan_task(as_before if is_as_before else task, options, limits).plan
        return {phase.name: phase for phase in plan.phases}

    def settled(phase: PhasePlan) -> PhasePlan:
        # What one shot ran out in, the later ones would too.
        own = [shortage for shortage in shortages if unscoped(shortage.phase.name) == unscoped(phase.name)]
        limits = machine
        for shortage in own:
            limits = shortage.reduced(limits)
        if own:
            phase = phases_within(limits.budget_bytes, limits.ram_bytes, True)[phase.name]
        fits = phase.vram_bytes <= machine.budget_bytes and phase.ram_bytes <= machine.ram_bytes
        if fits and all(shortage.size_of(phase) < shortage.size_of(shortage.phase) for shortage in own):
            return phase
        return phases_within(limits.budget_bytes, limits.ram_bytes, False)[phase.name]

    plan = replace(job.plan, phases=tuple(map(settled, job.plan.phases)))
    if plan.fits:
        return replace(job, task=task, plan=plan, problem=None, fix=None)
    return plan_task(task, options, machine)


class _AsBefore:
    """A task that offers each phase only the setups that round as its earlier one did."""

    def __init__(self, task: Task, settings: Mapping[str, Mapping[str, int]]) -> None:
        self._task = task
        self._settings = settings

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def demands(self, *arguments: Any) -> list[PhaseDemand]:
        return [self._narrowed(demand) for demand in self._task.demands(*arguments)]

    def _narrowed(self, demand: PhaseDemand) -> PhaseDemand:
        kept = {item for item in self._settings.get(demand.name, {}).items() if item[0] not in PLACING_SETTINGS}
        alike = tuple(setup for setup in demand.setups if kept <= setup.settings.items())
        return replace(demand, setups=alike or demand.setups)
