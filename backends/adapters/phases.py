"""One list of phases, from which both a task's estimates and its run follow.

A family's `job.py` holds a checked request and its files. Its `pipeline.py` imports that, and has a method for each
phase. Its `task.py` lists the phases, and imports the pipeline, and with it torch, only to run them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from backends.adapters.contract import Output
from backends.engine.planning.demand import PhaseDemand

Pipeline = TypeVar("Pipeline")


@dataclass(frozen=True)
class PhaseSpec(Generic[Pipeline]):
    """One phase: its resource estimate, and the function that runs it."""

    estimate: PhaseDemand | None
    """None keeps it out of the plan, as when what it makes is cached. It still runs, to read that."""
    run: Callable[[Pipeline], Output | None]
    """The job's last phase returns its output."""
    caches: str = ""
    """Identifies what it leaves in a cache. Of a chain's phases that leave the same, only the first is planned."""


@dataclass(frozen=True)
class Rounds(Generic[Pipeline]):
    """Phases that a job goes through once for each of its pieces. Their estimates are for all rounds together."""

    each: Callable[[Pipeline], Iterable[object]]
    """Yields once for each round that is still to do, with the pipeline set up for it."""
    phases: Sequence[PhaseSpec[Pipeline]]


Phases: TypeAlias = Sequence[PhaseSpec[Pipeline] | Rounds[Pipeline]]


def specs_of(phases: Phases[Pipeline]) -> Iterator[PhaseSpec[Pipeline]]:
    """Each phase once, in the order of its first turn."""
    for entry in phases:
        yield from entry.phases if isinstance(entry, Rounds) else [entry]


def estimates_of(phases: Phases[Pipeline]) -> list[PhaseDemand]:
    """What `Task.demands` returns."""
    return [spec.estimate for spec in specs_of(phases) if spec.estimate]


def run_phases(phases: Phases[Pipeline], pipeline: Pipeline) -> Output:
    """Runs them in order, and returns the last output that one of them gave."""
    outputs = []
    for entry in phases:
        if isinstance(entry, Rounds):
            outputs += [spec.run(pipeline) for _ in entry.each(pipeline) for spec in entry.phases]
        else:
            outputs.append(entry.run(pipeline))
    return next(output for output in reversed(outputs) if output)
