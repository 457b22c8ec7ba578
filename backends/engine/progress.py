"""Turns each phase's share done into the whole job's, with the time left."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from PIL.Image import Image

BRIEF_SECONDS = 10.0
BRIEF_SHARE = 0.05
"""A phase that is under both is mostly its start, and its pace says nothing of the job's."""


@dataclass(frozen=True)
class Progress:
    """Where a job is. `fraction` and `seconds_left` are of the whole job."""

    phase: str
    detail: str = ""
    fraction: float = 0.0
    seconds_left: float | None = None


class Listener(Protocol):
    """Hears from a running job."""

    def progress(self, progress: Progress) -> None:
        """Called often. It may raise `Cancelled`."""

    def preview(self, picture: Image) -> None:
        """Called with a rough picture of the result so far."""


class Throttle:
    """Lets through each phase's first report, and then one in each interval."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._phase = ""
        self._passed_at = 0.0

    def passes(self, progress: Progress) -> bool:
        """True for a phase's first report, and then once in each interval."""
        if progress.phase == self._phase and time.monotonic() - self._passed_at < self._interval_seconds:
            return False
        self._phase = progress.phase
        self._passed_at = time.monotonic()
        return True


class Tracker:
    """Starts from the plan's times and corrects them by the pace it sees."""

    def __init__(self, planned_seconds: Mapping[str, float], clock: Callable[[], float] = time.monotonic) -> None:
        self._planned = planned_seconds
        self._clock = clock
        self._total = sum(planned_seconds.values()) or 1.0
        self._done = dict.fromkeys(planned_seconds, 0.0)
        self._spent = self._covered = 0.0
        self._last: tuple[str, float, float] | None = None

    def at(self, phase: str, fraction: float, detail: str = "", piece: int = 0, pieces: int = 1) -> Progress:
        """A job in pieces goes through some of its phases once for each."""
        names = list(self._planned)
        now = self._clock()
        for name in names[: names.index(phase)]:
            self._done[name] = max(self._done[name], (piece + 1) / pieces)
        self._done[phase] = (piece + fraction) / pieces
        position = sum(self._planned[name] * done for name, done in self._done.items())
        is_brief = self._planned[phase] < min(BRIEF_SECONDS, BRIEF_SHARE * self._total)
        # Only the pace inside a phase counts: a resumed job jumps ahead, and loading is not typical.
        if self._last and self._last[0] == phase and position > self._last[1] and not is_brief:
            self._covered += position - self._last[1]
            self._spent += now - self._last[2]
        self._last = (phase, position, now) if fraction > 0 else None
        trust = 0.002 * self._total  # How much of the job it takes to outweigh the plan.
        pace = (self._spent + trust) / (self._covered + trust)
        return Progress(phase, detail, position / self._total, max(0.0, self._total - position) * pace)
