"""Which of a clip's frames each frame at another rate is made from."""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from backends.adapters.steps import FrameSource
from backends.media.video import Frame

SAME_MOMENT = 0.02
"""A frame that is due within this share of an interval of a source frame is that frame, untouched."""


@dataclass(frozen=True)
class Interval:
    """From one source frame to the next, and the new frames that are due in it."""

    index: int
    moments: tuple[float, ...]
    """Each from 0, which is the source frame itself, up to 1."""

    @property
    def needs_next(self) -> bool:
        """Whether any of its frames lies between two source frames."""
        return any(self.moments)


@dataclass(frozen=True)
class Timeline:
    """A clip's frame times, and the rate that it is brought to."""

    times: Sequence[float]
    """In seconds from 0: when each source frame starts, and when the last one ends."""
    fps: float
    holds_end: bool = True
    """The last frame is shown for as long as it was, so that the clip keeps its length. A loop would stutter."""

    @property
    def frames(self) -> int:
        """How many there are at the new rate."""
        if self.holds_end:
            return max(1, round(self.times[-1] * self.fps))
        return int(self.times[-2] * self.fps + SAME_MOMENT) + 1

    @cached_property
    def new_frames(self) -> int:
        """How many of them lie between two of the source's."""
        return sum(bool(self.place(frame)[1]) for frame in range(self.frames))

    def place(self, frame: int) -> tuple[int, float]:
        """The source frame before a new one, and the moment after it."""
        time = frame / self.fps
        last = len(self.times) - 2
        index = bisect.bisect_right(self.times, time) - 1
        if index >= last:
            return last, 0.0
        moment = (time - self.times[index]) / (self.times[index + 1] - self.times[index])
        if moment > 1 - SAME_MOMENT:
            return index + 1, 0.0
        return index, moment if moment > SAME_MOMENT else 0.0

    def first_from(self, index: int) -> int:
        """The first new frame that shows this source frame or a later one."""
        return bisect.bisect_left(range(self.frames), index, key=lambda frame: self.place(frame)[0])

    def intervals(self, cuts: Collection[int] = (), first: int = 0) -> Iterator[Interval]:
        """For the new frames from `first` on. Before a cut, the scene's last frame is held."""
        places = map(self.place, range(first, self.frames))
        for index, group in itertools.groupby(places, key=lambda place: place[0]):
            yield Interval(index, tuple(0.0 if index + 1 in cuts else moment for _, moment in group))


def even_times(frames: int, fps: float) -> tuple[float, ...]:
    """The `Timeline.times` of a clip at a constant rate."""
    return tuple(index / fps for index in range(frames + 1))


@dataclass(frozen=True)
class Span(Interval):
    """An interval with its source frames."""

    first: Frame
    second: Frame | None
    """None if no frame is due between the two."""


def spans(intervals: Iterable[Interval], source: FrameSource) -> Iterator[Span]:
    """Reads each source frame that is needed once, and holds two."""
    intervals = list(intervals)
    wanted = sorted({each.index + step for each in intervals for step in range(1 + each.needs_next)})
    numbered = zip(wanted, source.frames(wanted), strict=True)
    held: dict[int, Frame] = {}
    for interval in intervals:
        held = {index: frame for index, frame in held.items() if index == interval.index}
        held.update(itertools.islice(numbered, 1 + interval.needs_next - len(held)))
        yield Span(interval.index, interval.moments, held[interval.index], held.get(interval.index + 1))
