"""Writes a score in the ABC that YuE2 was trained on: two voices in turn, up to four bars at a time."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from backends.media.score.harmony import Chord, Key, pitch_class_of, place_of
from backends.media.score.model import INSTRUMENT, VOCAL, VOICES, Bar, Note, Score, on_grid, snapped

BARS_TO_A_LINE = 4
STEPS_TO_A_BEAT = 4
TUPLET_UNIT = 32
"""That ABC has no tuplets, so they are rounded to this part of a whole note."""
FINEST_UNIT = 1024
LENGTHS = (48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
"""Any other is tied together from these."""
MARKS = {2: "^^", 1: "^", 0: "=", -1: "_", -2: "__"}
WHOLE_BAR_REST = "Z"


def write_abc(score: Score) -> str:
    """The score as text, ending in a line feed."""
    unit = _unit_for(score)
    lines = [
        "X:1",
        "T:",
        f"M:{score.bars[0].meter}",
        f"L:1/{unit}",
        f"Q:1/4={score.tempo}",
        f'V: {VOCAL} clef=treble name="Vocal Melody" snm="Vocal"',
        f'V: {INSTRUMENT} clef=treble name="Ins Melody" snm="Inst."',
        f"K:{score.bars[0].key.name}",
    ]
    chords = {on_grid(start, unit): chord for start, chord in score.chords.items()}
    texts = {
        voice: list(_bar_texts(score, snapped(score.voices[voice], unit), chords if voice == VOCAL else {}, unit))
        for voice in VOICES
    }
    for group in _groups(score.bars):
        first = score.bars[group.start]
        before = score.bars[max(0, group.start - 1)]
        if first.section:
            lines.append(f"% {first.section}")
        for voice in VOICES:
            lines.append(f"V: {voice}")
            if first.meter != before.meter:
                lines.append(f"M:{first.meter}")
            if first.key != before.key:
                lines.append(f"K:{first.key.name}")
            lines.append(_line(texts[voice][group]))
    return "\n".join(lines) + "\n"


def _unit_for(score: Score) -> int:
    times = (time for notes in score.voices.values() for note in notes for time in (note.start, note.end))
    parts = {time.denominator for time in (*times, *score.chords)}
    needed = (part if part.bit_count() == 1 else TUPLET_UNIT for part in parts)
    beat_types = {bar.meter.beat_type for bar in score.bars}
    return min(max(score.unit, STEPS_TO_A_BEAT * max(beat_types), *needed), FINEST_UNIT)


def _groups(bars: Sequence[Bar]) -> Iterator[slice]:
    start = 0
    for index, (before, bar) in enumerate(itertools.pairwise(bars), 1):
        if index - start == BARS_TO_A_LINE or bar.section or (bar.meter, bar.key) != (before.meter, before.key):
            yield slice(start, index)
            start = index
    yield slice(start, len(bars))


def _line(bars: Sequence[str]) -> str:
    merged = []
    for text, same in itertools.groupby(bars):
        run = list(same)
        merged += [f"{text}{len(run)}"] if text == WHOLE_BAR_REST and len(run) > 1 else run
    return "|".join(merged) + "|"


def _bar_texts(score: Score, notes: Sequence[Note], chords: Mapping[Fraction, Chord], unit: int) -> Iterator[str]:
    """A bar is cut wherever a note or a chord starts or ends, and restates the chord that it opens on."""
    bar_lines = score.bar_lines()
    starts = [note.start for note in notes]
    cuts = sorted({*bar_lines, *starts, *(note.end for note in notes), *chords})
    chord = None
    for bar, (bar_start, bar_end) in zip(score.bars, itertools.pairwise(bar_lines), strict=True):
        accidentals: dict[str, int] = {}
        text = ""
        is_empty = True
        within = cuts[bisect.bisect_left(cuts, bar_start) : bisect.bisect_right(cuts, bar_end)]
        for start, end in itertools.pairwise(within):
            chord = chords.get(start, chord)
            if chord and (start in chords or start == bar_start):
                text += f'"{chord.name}"'
                is_empty = False
            latest = bisect.bisect_right(starts, start) - 1
            lengths = _lengths(int((end - start) * unit))
            if latest < 0 or notes[latest].end <= start:
                text += "".join(f"z{length}" for length in lengths)
                continue
            mark, name = _spelled(notes[latest].pitch, bar.key, accidentals)
            text += mark + "-".join(name + length for length in lengths)
            text += "-" if end < min(notes[latest].end, bar_lines[-1]) else ""
            is_empty = False
        yield WHOLE_BAR_REST if is_empty else text


def _lengths(units: int) -> list[str]:
    parts = []
    while units:
        parts.append(next(length for length in LENGTHS if length <= units))
        units -= parts[-1]
    return ["" if length == 1 else str(length) for length in parts]


def _spelled(pitch: int, key: Key, accidentals: dict[str, int]) -> tuple[str, str]:
    """The accidental that a note needs at this point of its bar, and its letter with its octave."""
    letter, sharps = key.spell(pitch)
    mark = "" if accidentals.get(letter, key.sharps_on(letter)) == sharps else MARKS[sharps]
    accidentals[letter] = sharps
    octave = (pitch - sharps - pitch_class_of(place_of(letter))) // 12 - 5  # Middle C's is 0.
    return mark, letter.lower().ljust(octave, "'") if octave > 0 else letter.ljust(1 - octave, ",")
