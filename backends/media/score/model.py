"""What a score says, whatever its file's format. Times and lengths are in whole notes, and pitches are MIDI's."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

from backends.media.score.harmony import Chord, Key

VOCAL = "Vocal"
INSTRUMENT = "Ins"
VOICES = (VOCAL, INSTRUMENT)
USUAL_TEMPO = 120
MAX_BARS = 4000
"""Over two hours at the usual tempo."""
SECTIONS = (
    "silence", "intro", "outro", "verse", "chorus", "bridge", "pre-chorus", "post-chorus", "interlude", "fade-out",
    "loop", "rap", "preshot", "irregular", "instrumental", "intro and verse", "pre-chorus and chorus",
    "verse and pre-chorus", "solo", "theme", "development", "variation", "pre-outro",
)  # fmt: skip
"""The names that YuE2 knows, in the order of SheetSage2's tokens for them."""


class Meter(NamedTuple):
    """A time signature."""

    beats: int
    beat_type: int

    @property
    def length(self) -> Fraction:
        """Of one bar."""
        return Fraction(self.beats, self.beat_type)

    def __str__(self) -> str:
        return f"{self.beats}/{self.beat_type}"


COMMON_TIME = Meter(4, 4)


@dataclass(frozen=True, order=True)
class Note:
    start: Fraction
    end: Fraction
    pitch: int


@dataclass(frozen=True)
class Bar:
    meter: Meter
    key: Key
    section: str = ""
    """The name of the section that starts here."""


@dataclass(frozen=True)
class Score:
    """Bars, the voices' notes, and chords by the time that they start."""

    bars: Sequence[Bar]
    voices: Mapping[str, Sequence[Note]]
    """Both of `VOICES`, each one note at a time and in order."""
    chords: Mapping[Fraction, Chord]
    """By when they start, in order."""
    tempo: int = USUAL_TEMPO
    """Quarter notes a minute."""
    unit: int = 16
    """ABC counts lengths in this part of a whole note, or in a finer one if they need it."""

    def bar_lines(self) -> list[Fraction]:
        """When each bar starts, and when the last one ends."""
        return list(itertools.accumulate((bar.meter.length for bar in self.bars), initial=Fraction(0)))

    @property
    def seconds(self) -> float:
        return self._seconds(self.bar_lines()[-1])

    def timed_notes(self) -> list[dict[str, Any]]:
        """Every note with its times in seconds, for a player."""
        return [
            {
                "voice": voice,
                "pitch": note.pitch,
                "start": self._seconds(note.start),
                "seconds": self._seconds(note.end - note.start),
            }
            for voice, notes in self.voices.items()
            for note in notes
        ]

    def _seconds(self, length: Fraction) -> float:
        return float(length * 4 * 60 / self.tempo)


def on_grid(time: Fraction, unit: int) -> Fraction:
    """The nearest multiple of 1/`unit`."""
    return Fraction(round(time * unit), unit)


def monophonic(notes: Iterable[Note]) -> list[Note]:
    """Of notes that start together the highest stays, and each ends by the start of the next."""
    highest = {note.start: note for note in sorted(notes, key=lambda note: (note.start, note.pitch))}
    ordered = list(highest.values())
    cut = [replace(note, end=min(note.end, later.start)) for note, later in itertools.pairwise(ordered)]
    return cut + ordered[-1:]


def snapped(notes: Iterable[Note], unit: int) -> list[Note]:
    """One at a time on a grid of 1/`unit`, each at least one step long."""
    moved = []
    for note in notes:
        start = on_grid(note.start, unit)
        moved.append(Note(start, max(on_grid(note.end, unit), start + Fraction(1, unit)), note.pitch))
    return monophonic(moved)
