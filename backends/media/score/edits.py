"""Changes to a whole score."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from backends.errors import BadInput
from backends.media.score.model import INSTRUMENT, VOCAL, Note, Score


def transposed(score: Score, semitones: int) -> Score:
    """With every note, key and chord moved up by so many semitones."""
    voices = {
        voice: [replace(note, pitch=note.pitch + semitones) for note in notes] for voice, notes in score.voices.items()
    }
    if any(not 0 <= note.pitch <= 127 for notes in voices.values() for note in notes):
        raise BadInput(f'Moved by {semitones} semitones, the score has notes out of range. Change "transpose".')
    bars = [replace(bar, key=bar.key.transposed(semitones)) for bar in score.bars]
    starts = score.bar_lines()[:-1]
    chords = {}
    for start, chord in score.chords.items():
        index = bisect.bisect_right(starts, start) - 1
        chords[start] = chord.moved(bars[index].key.fifths - score.bars[index].key.fifths)
    return replace(score, bars=bars, voices=voices, chords=chords)


def without_chords(score: Score) -> Score:
    """The melodies alone, which leaves the harmony to the model."""
    return replace(score, chords={})


def instrumental(score: Score) -> Score:
    """The instrument plays the sung melody, and keeps its own notes wherever the voice had none."""
    sung = score.voices[VOCAL]
    kept = [part for note in score.voices[INSTRUMENT] for part in _parts_outside(note, sung)]
    return replace(score, voices={VOCAL: [], INSTRUMENT: sorted([*sung, *kept])})


def _parts_outside(note: Note, others: Sequence[Note]) -> Iterator[Note]:
    start = note.start
    first = bisect.bisect_right(others, start, key=lambda other: other.end)
    last = bisect.bisect_left(others, note.end, key=lambda other: other.start)
    for other in others[first:last]:
        if start < other.start:
            yield Note(start, other.start, note.pitch)
        start = other.end
    if start < note.end:
        yield Note(start, note.end, note.pitch)
