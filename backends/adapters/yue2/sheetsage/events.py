"""Joins the windows' tokens into one row of timed events, and starts each window with what is known of it."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from backends.adapters.yue2.sheetsage.config import WINDOW_SECONDS
from backends.adapters.yue2.sheetsage.recording import Window
from backends.adapters.yue2.sheetsage.vocabulary import (
    END,
    IDS,
    NOTE_STEPS,
    PROMPT,
    STAMPS_PER_SECOND,
    kind_of,
    value_of,
)

USUAL_STEP_SECONDS = 0.125
SHORTEST_NOTE_SECONDS = 0.04
MARGIN_SECONDS = 1e-4
LASTING_KINDS = ("meter", "section", "key", "chord")
"""These hold until the next of their kind."""


@dataclass(frozen=True)
class HeardNote:
    start: float
    end: float
    pitch: int
    is_sung: bool


@dataclass
class Event:
    step: int
    """In quarters of a beat."""
    values: dict[str, int] = field(default_factory=dict)
    """By kind of token, but for the melody's."""
    melody: list[int] = field(default_factory=list)
    """Tokens of pitches and lengths."""
    seconds: float = 0.0
    notes: list[HeardNote] = field(default_factory=list)


class Transcript:
    """Takes the windows in order: for each, `opening` and then `add`."""

    def __init__(self, seconds: float, max_tokens: int) -> None:
        self.events: list[Event] = []
        self.known_seconds = 0.0
        """How far the recording has been written down."""
        self._seconds = seconds
        self._max_tokens = max_tokens
        self._first_step = 0

    def opening(self, window: Window) -> list[int]:
        """The prompt, and the events that earlier windows found in this one, so that it keeps their beat."""
        overlap = [event for event in self.events if event.seconds >= window.start - MARGIN_SECONDS]
        overlap = list(itertools.dropwhile(lambda event: not {"stamp", "meter", "eighth"} & set(event.values), overlap))
        tokens = [*PROMPT, *self._tokens_of(overlap, window)]
        if overlap and len(tokens) < 0.975 * self._max_tokens:
            self._first_step = overlap[0].step
            return tokens
        self._first_step = self.events[-1].step if self.events else 0
        return list(PROMPT)

    def add(self, window: Window, tokens: Sequence[int]) -> None:
        """Keeps the events that are new. If the tokens ran out early, the next window takes over from there."""
        events = list(_events_in(tokens[len(PROMPT) :]))
        clock = _clock_of(events)
        for event in events:
            event.seconds = window.start + clock(event.step)
            if not self.known_seconds <= event.seconds + MARGIN_SECONDS < window.stop:
                continue
            for pitch, steps in _pitches_and_steps(event.melody):
                end = max(window.start + clock(event.step + steps), event.seconds + SHORTEST_NOTE_SECONDS)
                event.notes.append(HeardNote(event.seconds, min(end, self._seconds), pitch % 128, pitch < 128))
            event.step += self._first_step
            self.events.append(event)
        self.events.sort(key=lambda event: (event.seconds, event.step))
        if tokens[-1] == END:
            self.known_seconds = window.stop
        elif self.events:
            self.known_seconds = self.events[-1].seconds + SHORTEST_NOTE_SECONDS

    def _tokens_of(self, events: Sequence[Event], window: Window) -> Iterator[int]:
        step = events[0].step if events else 0
        for event in events:
            values = dict(event.values)
            if event is events[0]:
                values = self._in_force_at(event) | values
            if "stamp" in values:
                stamp = round((event.seconds - window.start) * STAMPS_PER_SECOND)
                values["stamp"] = min(max(stamp, 0), len(IDS["stamp"]) - 1)
            shift = max(0, event.step - step)
            step += shift
            while shift >= len(IDS["shift"]):
                yield IDS["shift"][-1]
                shift -= len(IDS["shift"]) - 1
            yield IDS["shift"][shift]
            yield from sorted(IDS[kind][value] for kind, value in values.items())  # The ids are in an event's order.
            yield from event.melody

    def _in_force_at(self, event: Event) -> dict[str, int]:
        kinds = [kind for kind in LASTING_KINDS if kind != "meter" or "eighth" in event.values]
        earlier = (each for each in self.events if each.seconds <= event.seconds)
        return {kind: each.values[kind] for each in earlier for kind in kinds if kind in each.values}


def _events_in(tokens: Sequence[int]) -> Iterator[Event]:
    step = 0
    for is_shift, run in itertools.groupby(tokens, key=lambda token: token in IDS["shift"]):
        if is_shift:
            step += sum(map(value_of, run))
            continue
        event = Event(step)
        for token in run:
            if kind_of(token) in ("pitch", "length"):
                event.melody.append(token)
            elif token != END:
                event.values[kind_of(token)] = value_of(token)
        yield event


def _clock_of(events: Sequence[Event]) -> Callable[[int], float]:
    """From a step to seconds in the window: between time stamps evenly, and beyond them at their usual pace."""
    stamps = {event.step: event.values["stamp"] / STAMPS_PER_SECOND for event in events if "stamp" in event.values}
    steps = np.array(list(stamps) or [0])
    times = np.array(list(stamps.values()) or [0.0])
    pace = statistics.median(np.diff(times) / np.diff(steps)) if len(steps) > 1 else 0
    pace = pace if pace > 0 else USUAL_STEP_SECONDS

    def seconds_at(step: int) -> float:
        beyond = step - min(max(step, steps[0]), steps[-1])
        return float(min(max(np.interp(step, steps, times) + beyond * pace, 0), WINDOW_SECONDS))

    return seconds_at


def _pitches_and_steps(melody: Sequence[int]) -> Iterator[tuple[int, int]]:
    """A pitch with no length after it has the shortest."""
    for token, following in itertools.zip_longest(melody, melody[1:]):
        if token in IDS["pitch"]:
            yield value_of(token), NOTE_STEPS[value_of(following) if following and following in IDS["length"] else 0]
