"""The smallest change that makes a job fit: first its memory settings, then its size or its length."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from backends.adapters import adapter_for
from backends.adapters.reductions import Ladder
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.jobs.planning import FIXES, PlannedJob

Fields = Mapping[str, Any]
Planner = Callable[[dict[str, Any], MemoryOptions], Plan]


@dataclass(frozen=True)
class Fix:
    """Changes to a job's memory settings and to its request."""

    memory: Fields = field(default_factory=dict)
    fields: Fields = field(default_factory=dict)
    """A field set to None is to be left out."""
    words: tuple[str, ...] = ()
    kept: float = 1.0
    """The share of the job's area times length that is left."""

    def __add__(self, other: "Fix") -> "Fix":
        memory = {**self.memory, **other.memory}
        fields = {**self.fields, **other.fields}
        return Fix(memory, fields, self.words + other.words, self.kept * other.kept)

    @property
    def label(self) -> str:
        return f"Use {' and '.join(self.words)}"


def nearest_fit(job: PlannedJob, fields: Fields, options: MemoryOptions, plan: Planner) -> Fix | None:
    """`job` is what `fields` and `options` make. None if it fits as it is, or if nothing does."""
    if job.plan.fits:
        return None
    if job.fix:
        return _memory(FIXES[job.fix], options)

    def fits(fix: Fix) -> bool:
        try:
            return plan({**fields, **fix.fields}, replace(options, **fix.memory)).fits
        except BadInput:
            return False

    def first(ladder: Sequence[Fix], base: Fix) -> Fix | None:
        """Each rung needs no more memory than the one before it."""
        if not ladder or not fits(base + ladder[-1]):
            return None
        return base + ladder[bisect_left(ladder, True, hi=len(ladder) - 1, key=lambda rung: fits(base + rung))]

    filled = {**fields, **job.task.request.model_dump(mode="json", exclude_none=True)}
    adapter = adapter_for(job.task.request.model)
    sizes = _fixes(adapter.sizes, filled)
    lengths = _fixes(adapter.lengths, filled)
    bases = {base.words: base for base in (_memory(changes, options) for changes in FIXES.values())}
    for base in bases.values():
        found = [fix for ladder in (lengths, sizes) if (fix := first(ladder, base))]
        if fix := max(found, key=lambda fix: fix.kept) if found else first(_both(sizes, lengths), base):
            return fix
    return None


def _memory(changes: Fields, options: MemoryOptions) -> Fix:
    changed = {name: value for name, value in changes.items() if getattr(options, name) != value}
    return Fix(changed, words=tuple(f"{name} {value}" for name, value in changed.items()))


def _fixes(ladder: Ladder, request: Fields) -> list[Fix]:
    return [Fix(fields=rung.fields, words=(rung.words,), kept=rung.kept) for rung in ladder(request)]


def _both(sizes: Sequence[Fix], lengths: Sequence[Fix]) -> list[Fix]:
    """Down both ladders at the same pace."""
    count = max(len(sizes), len(lengths)) if sizes and lengths else 0
    return [sizes[rung * len(sizes) // count] + lengths[rung * len(lengths) // count] for rung in range(count)]
