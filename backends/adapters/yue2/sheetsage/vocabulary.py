"""What SheetSage2's tokens mean, and which may follow which.

After a prompt, a sequence is a row of events. Each is a shift, counted in quarters of a beat, and then some of: a time
stamp, a meter, a place in the bar, a section, a key, a chord, and pitches with their lengths.
"""

import bisect
import itertools
from collections.abc import Sequence

from backends.media.score.harmony import Chord, Key, place_from
from backends.media.score.model import SECTIONS, Meter

STAMPS_PER_SECOND = 100
MAX_SHIFTS_IN_A_ROW = 4
METERS = [Meter(beats, 1 << power) for beats in range(1, 33) for power in range(6)]
NOTE_STEPS = (1, *(length << power for power in range(11) for length in (2, 3)), 4096)
"""The lengths that a note can have, in quarters of a beat."""
BASSES_OF_CHORD = {
    "": (2, 4, 1), "m": (2, -3, 1), "dim": (), "aug": (), "maj7": (4, 1, 5), "m7": (-3, 1, -2), "7": (4, 1, -2),
    "m7b5": (), "dim7": (), "m(maj7)": (), "sus2": (), "sus4": (), "7sus4": (), "6": (), "m6": (),
}  # fmt: skip
"""For each kind in the tokens' order, its inversions' bass notes, in fifths from the root."""
_CHORDS = [
    (root, kind, bass) for kind, basses in BASSES_OF_CHORD.items() for root in range(12) for bass in (*basses, None)
]
_COUNTS = {
    "pad": 1, "start": 1, "end": 1, "output": 1, "task": 256, "shift": 257, "stamp": 30_000, "meter": len(METERS),
    "eighth": 256, "section": len(SECTIONS), "key": 24, "triad": 25, "chord": 1 + len(_CHORDS), "pitch": 256,
    "length": len(NOTE_STEPS),
}  # fmt: skip
_FIRST_IDS = [0, *itertools.accumulate(_COUNTS.values())]
IDS = {kind: range(*span) for kind, span in zip(_COUNTS, itertools.pairwise(_FIRST_IDS), strict=True)}
KINDS = tuple(IDS)
VOCABULARY_SIZE = _FIRST_IDS[-1]
END = IDS["end"][0]
PROMPT = (IDS["start"][0], *(IDS["task"][task] for task in (0, 1, 2, 3, 5, 7)), IDS["output"][0])
"""Asks for time stamps, bars, sections, keys, full chords and both melodies."""
_IN_AN_EVENT = ("stamp", "meter", "eighth", "section", "key", "chord", "pitch")
_FOLLOWERS = {"meter": ("eighth",), "pitch": ("length", "pitch"), "length": ("pitch",)}


def kind_of(token: int) -> str:
    """Its key in `IDS`."""
    return KINDS[bisect.bisect_right(_FIRST_IDS, token) - 1]


def value_of(token: int) -> int:
    """Its number among the tokens of its kind."""
    return token - IDS[kind_of(token)].start


def kinds_after(tokens: Sequence[int]) -> tuple[str, ...]:
    """The kinds of token that keep the sequence well formed."""
    last = kind_of(tokens[-1])
    if last in ("output", "shift"):
        may_shift = any(token not in IDS["shift"] for token in tokens[-MAX_SHIFTS_IN_A_ROW:])
        return ("shift", *_IN_AN_EVENT) if may_shift else _IN_AN_EVENT
    return ("end", "shift", *(_FOLLOWERS.get(last) or _IN_AN_EVENT[_IN_AN_EVENT.index(last) + 1 :]))


def key_of(value: int) -> Key:
    """The twelve major keys from C come first."""
    return Key.on(value % 12, is_minor=value >= 12)


def chord_of(value: int, key: Key) -> Chord | None:
    """Spelled to suit the key. None where no chord sounds."""
    if value == 0:
        return None
    pitch, kind, bass = _CHORDS[value - 1]
    root = place_from(pitch, key.fifths - 4)
    return Chord(root, kind, None if bass is None else root + bass).moved(0)
