"""Makes a score of timed events. Its bars follow the beats that were heard, and all else snaps to their quarters."""

import bisect
import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from backends.adapters.yue2.sheetsage.events import Event
from backends.adapters.yue2.sheetsage.vocabulary import METERS, chord_of, key_of
from backends.errors import BadInput
from backends.media.score.harmony import Chord, Key
from backends.media.score.model import INSTRUMENT, SECTIONS, VOCAL, Bar, Meter, Note, Score, monophonic

STEPS_TO_A_BEAT = 4
SHORTEST_BEAT_SECONDS = 0.05


@dataclass(frozen=True)
class Beat:
    seconds: float
    number: int
    """In its bar, from 0."""
    meter: Meter


def score_of(events: Sequence[Event], seconds: float) -> Score:
    """For a recording of that length. Refuses one in which no music was found."""
    beats = list(_beats(events))
    if len(beats) < 2:
        raise BadInput('No beat was found in the recording. Give "cover" a recording of music.')
    grid = _Grid(_continued(beats, seconds))
    voices = {}
    for voice in (VOCAL, INSTRUMENT):
        heard = [note for event in events for note in event.notes if note.is_sung == (voice == VOCAL)]
        notes = (Note(grid.time_at(note.start), grid.time_at(note.end), note.pitch) for note in heard)
        voices[voice] = monophonic(note for note in notes if note.start < note.end)
    if not any(voices.values()):
        raise BadInput('No melody was found in the recording. Give "cover" one with a voice or a lead instrument.')

    def changes(kind: str) -> dict[Fraction, int]:
        return {grid.time_at(event.seconds): event.values[kind] for event in events if kind in event.values}

    keys = {time: key_of(value) for time, value in changes("key").items()}
    fitting = Key.fitting(Counter(note.pitch for notes in voices.values() for note in notes))
    bars = list(_bars(grid, keys or {Fraction(0): fitting}, changes("section")))
    chords: dict[Fraction, Chord] = {}
    for time, value in changes("chord").items():
        if time < grid.bar_lines[-1]:
            chord = chord_of(value, bars[bisect.bisect_right(grid.bar_lines, time) - 1].key)
            if chord and chord != next(reversed(chords.values()), None):
                chords[time] = chord
    return Score(bars, voices, chords, grid.tempo)


def _beats(events: Sequence[Event]) -> Iterator[Beat]:
    """One that does not fit its meter, or comes no later than the last, is left out."""
    meter = None
    latest = -1.0
    for event in events:
        meter = METERS[event.values["meter"]] if "meter" in event.values else meter
        if meter and "eighth" in event.values:
            number, rest = divmod(event.values["eighth"] * meter.beat_type, 8)
            if not rest and number < meter.beats and event.seconds >= latest + SHORTEST_BEAT_SECONDS:
                latest = event.seconds
                yield Beat(event.seconds, number, meter)


def _continued(beats: list[Beat], seconds: float) -> list[Beat]:
    """At the pace of the last few, to the recording's end."""
    pace = statistics.median(later.seconds - beat.seconds for beat, later in itertools.pairwise(beats[-9:]))
    while beats[-1].seconds < seconds - 1e-6:
        last = beats[-1]
        beats.append(Beat(last.seconds + pace, (last.number + 1) % last.meter.beats, last.meter))
    return beats


class _Grid:
    """The bars that the beats make, and the score's time at each moment of the recording."""

    def __init__(self, beats: Sequence[Beat]) -> None:
        self.meters: list[Meter] = []
        self.bar_lines = [Fraction(0)]
        self._seconds = [beat.seconds for beat in beats]
        self._times = [Fraction(beats[0].number, beats[0].meter.beat_type)]
        self._units = [STEPS_TO_A_BEAT * beat.meter.beat_type for beat in beats]
        for before, beat in itertools.pairwise(beats):
            if beat.number == 0:  # A downbeat that comes early makes a short bar.
                self._close_bar(before.meter._replace(beats=before.number + 1))
            elif beat.number <= before.number or beat.meter.beat_type != before.meter.beat_type:
                self._close_bar(before.meter)
            self._times.append(self.bar_lines[-1] + Fraction(beat.number, beat.meter.beat_type))
        if beats[-1].number:
            self._close_bar(beats[-1].meter)
        quarters = 4 * (self._times[-1] - self._times[0])
        self.tempo = min(max(round(60 * quarters / (self._seconds[-1] - self._seconds[0])), 10), 999)

    def time_at(self, seconds: float) -> Fraction:
        """The nearest quarter of a beat."""
        index = min(max(bisect.bisect_right(self._seconds, seconds), 1), len(self._seconds) - 1)
        earlier, later = self._seconds[index - 1 : index + 1]
        start, end = self._times[index - 1 : index + 1]
        share = min(max((seconds - earlier) / (later - earlier), 0), 1)
        unit = self._units[index - 1]
        return min(start + Fraction(round(share * (end - start) * unit), unit), end)

    def _close_bar(self, meter: Meter) -> None:
        self.meters.append(meter)
        self.bar_lines.append(self.bar_lines[-1] + meter.length)


def _bars(grid: _Grid, keys: dict[Fraction, Key], sections: dict[Fraction, int]) -> Iterator[Bar]:
    """A key counts from the next bar line, and a section from the bar that it starts in."""
    key = next(iter(keys.values()))
    section = ""
    for meter, (start, end) in zip(grid.meters, itertools.pairwise(grid.bar_lines), strict=True):
        key = next((keys[time] for time in reversed(keys) if time <= start), key)
        latest = next((SECTIONS[sections[time]] for time in reversed(sections) if time < end), "")
        bar = Bar(meter, key)
        yield bar if latest == section else replace(bar, section=latest)
        section = latest
