"""The smallest change that makes a job fit: first its memory settings, then its size or its length."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from backends.adapters.transfer.settings import SIZES, TIME_STRIDE
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.jobs.planning import FIXES, PlannedJob

SIDE_STEP, LEAST_SIDE, LEAST_FRAMES = 32, 192, 17
MINUTES_STEP = 0.25
Fields = Mapping[str, Any]
Planner = Callable[[dict[str, Any], MemoryOptions], Plan]


@dataclass(frozen=True)
class Fix:
    memory: Fields = field(default_factory=dict)
    fields: Fields = field(default_factory=dict)
    """A field set to None is to be left out."""
    words: tuple[str, ...] = ()
    kept: float = 1.0
    """The share of the job's area times length that is left."""

    def __add__(self, other: "Fix") -> "Fix":
        memory, fields = {**self.memory, **other.memory}, {**self.fields, **other.fields}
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

    filled = {**fields, **job.task.request.model_dump(exclude_none=True)}
    sizes, lengths = list(_sizes(filled)), list(_lengths(filled))
    bases = {base.words: base for base in (_memory(changes, options) for changes in FIXES.values())}
    for base in bases.values():
        found = [fix for ladder in (lengths, sizes) if (fix := first(ladder, base))]
        if fix := max(found, key=lambda fix: fix.kept) if found else first(_both(sizes, lengths), base):
            return fix
    return None


def _memory(changes: Fields, options: MemoryOptions) -> Fix:
    changed = {name: value for name, value in changes.items() if getattr(options, name) != value}
    return Fix(changed, words=tuple(f"{name} {value}" for name, value in changed.items()))


def _sizes(request: Fields) -> Iterator[Fix]:
    if "width" not in request:
        return
    width, height = request["width"], request["height"]
    if "resolution" in request:
        areas = {name: wide[0] * wide[1] for name, (wide, *_) in SIZES.items()}
        for name in sorted(areas, key=lambda name: -areas[name]):
            if areas[name] < width * height:
                fields = {"resolution": name, "width": None, "height": None}
                yield Fix(fields=fields, words=(f"resolution {name}",), kept=areas[name] / (width * height))
        return
    longer = max(width, height)
    for side in range((longer - 1) // SIDE_STEP * SIDE_STEP, 0, -SIDE_STEP):
        new = [round(each * side / longer / SIDE_STEP) * SIDE_STEP for each in (width, height)]
        if min(new) >= LEAST_SIDE and new[0] <= width and new[1] <= height:
            fields = {"width": new[0], "height": new[1]}
            yield Fix(fields=fields, words=(f"{new[0]}x{new[1]}",), kept=new[0] * new[1] / (width * height))


def _lengths(request: Fields) -> Iterator[Fix]:
    for name, words in (("frames", "{} frames"), ("chunk_frames", "chunks of {} frames")):
        least = max(LEAST_FRAMES, request.get("overlap", 0) + 1)
        for frames in range(request.get(name, 0) - TIME_STRIDE, least - 1, -TIME_STRIDE):
            yield Fix(fields={name: frames}, words=(words.format(frames),), kept=frames / request[name])
    longest = float(request.get("max_minutes", 0))
    for step in range(-int(-longest // MINUTES_STEP) - 1, 0, -1):
        minutes = step * MINUTES_STEP
        yield Fix(fields={"max_minutes": minutes}, words=(f"at most {minutes:g} minutes",), kept=minutes / longest)


def _both(sizes: Sequence[Fix], lengths: Sequence[Fix]) -> list[Fix]:
    """Down both ladders at the same pace."""
    count = max(len(sizes), len(lengths)) if sizes and lengths else 0
    return [sizes[rung * len(sizes) // count] + lengths[rung * len(lengths) // count] for rung in range(count)]
