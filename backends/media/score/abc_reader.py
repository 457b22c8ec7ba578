"""Reads and checks a score in ABC notation. A fault names its bar, and the rest of the score is still read."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

from backends.errors import BadInput
from backends.media.score.abc_parser import MAX_BAR_LENGTH, MAX_FAULTS, Parser, Voice, WrittenBar, bar_name
from backends.media.score.harmony import Chord
from backends.media.score.model import COMMON_TIME, USUAL_TEMPO, VOICES, Bar, Meter, Note, Score

FINEST_BEAT_TYPE = 64


@dataclass(frozen=True)
class Reading:
    """A score, with what was wrong or ignored in its text."""

    score: Score | None
    """None if there is no score to be had. A faulty bar is taken as it is written."""
    faults: Sequence[str] = ()
    remarks: Sequence[str] = ()
    """What is no fault, but worth saying."""

    def require_score(self) -> Score:
        """The score, with or without faulty bars."""
        if self.score is None:
            raise BadInput(self.faults[0])
        return self.score


@lru_cache(maxsize=4)
def read_abc(text: str) -> Reading:
    """Never raises: whatever is wrong is among the reading's faults."""
    parsed = Parser(text)
    if not parsed.has_key:
        return Reading(None, ['This is not a score in ABC notation, where a key such as "K:C" comes before the notes.'])
    voices = _melodies(parsed.voices)
    faults = [*parsed.faults, *itertools.islice(_length_faults(list(voices.values())), MAX_FAULTS)]
    score = _lay_out({name: list(_as_played(voice.bars)) for name, voice in voices.items()})
    if not any(score.voices.values()):
        return Reading(None, [*faults, "The score has no notes."])
    remarks = []
    if parsed.foreign:
        remarks.append(f"The score has {', '.join(list(parsed.foreign)[:6])}, which YuE2's own scores never have.")
    if len([voice for voice in parsed.voices.values() if voice.bars]) > len(VOICES):
        names = " and ".join(voice.name for voice in voices.values())
        remarks.append(f"The score has more voices than YuE2's two. Only {names} are checked, played and edited.")
    unit = parsed.header.note_length.denominator
    return Reading(replace(score, tempo=parsed.tempo or USUAL_TEMPO, unit=unit), faults, remarks)


def _melodies(voices: Mapping[str, Voice]) -> dict[str, Voice]:
    """Voices of other names stand in for those that are missing, in their order."""
    others = (voice for name, voice in voices.items() if name not in VOICES and voice.bars)
    found = {name: voices.get(name) or next(others, None) for name in VOICES}
    return {name: voice for name, voice in found.items() if voice and voice.bars}


def _length_faults(voices: Sequence[Voice]) -> Iterator[str]:
    count = max((len(voice.bars) for voice in voices), default=0)
    for index in range(count):
        bars = {voice.name: voice.bars[index] for voice in voices if index < len(voice.bars)}
        do_voices_agree = len({bar.length for bar in bars.values()}) == 1
        for name, bar in bars.items():
            # A pickup is short, as is the bar that it completes, also at a repeat sign or a double bar line.
            is_at_edge = index in (0, count - 1) or bar.opening.strip("|") or bar.closing != "|" or "||" in bar.opening
            place = bar_name(index + 1, name, bar.line)
            if bar.meter is None:
                if bar.length >= MAX_BAR_LENGTH:
                    yield f"{place} is far too long. Divide it with bar lines."
            elif bar.length > bar.meter.length or (
                bar.length < bar.meter.length and not (is_at_edge and do_voices_agree)
            ):
                beats = f"{float(bar.length * bar.meter.beat_type):.4g}"
                yield f"{place} has {beats} beats, where {bar.meter} needs {bar.meter.beats}."
    for voice in voices:
        if len(voice.bars) < count:
            yield f"{voice.name} ends after bar {len(voice.bars)}, while the other voice goes on to bar {count}."


def _as_played(bars: Sequence[WrittenBar]) -> Iterator[WrittenBar]:
    """With each repeat written out, and a first ending left out the second time."""
    repeated: list[WrittenBar] = []
    is_first_ending = False
    for bar in bars:
        if re.search(r"[|:]:", bar.opening):
            repeated = []
        is_first_ending = is_first_ending or bar.opening.endswith("1")
        yield bar
        if not is_first_ending:
            repeated.append(bar)
        if bar.closing.startswith(":"):
            yield from repeated
            repeated = []
            is_first_ending = False


def _lay_out(voices: Mapping[str, Sequence[WrittenBar]]) -> Score:
    """Puts the voices' bars side by side, so that one faulty bar does not move the rest out of step."""
    count = max(map(len, voices.values()), default=0)
    bars: list[Bar] = []
    notes: dict[str, list[Note]] = {name: [] for name in VOICES}
    is_tied = dict.fromkeys(VOICES, False)
    chords: dict[Fraction, Chord] = {}
    bar_start = Fraction(0)
    for index in range(count):
        written = {name: voice[index] for name, voice in voices.items() if index < len(voice)}
        first = next(iter(written.values()))
        length = min(max(bar.length for bar in written.values()), Fraction(MAX_BAR_LENGTH))
        meter = _meter_of(length, first.meter or COMMON_TIME, may_be_short=index in (0, count - 1))
        bar_end = bar_start + meter.length
        for name, bar in written.items():
            time = bar_end - length if index == 0 and count > 1 else bar_start
            for sound in bar.sounds:
                end = min(time + sound.length, bar_end)
                if end == time:
                    break
                if sound.chord:
                    chords.setdefault(time, sound.chord)
                if sound.pitch is not None:
                    goes_on = is_tied[name] and notes[name][-1].pitch == sound.pitch
                    notes[name].append(Note(notes[name].pop().start if goes_on else time, end, sound.pitch))
                is_tied[name] = sound.is_tied and sound.pitch is not None
                time = end
        bars.append(Bar(meter, first.key, max(bar.section for bar in written.values())))
        bar_start = bar_end
    changes = itertools.groupby(sorted(chords.items(), key=lambda item: item[0]), key=lambda item: item[1])
    return Score(bars, notes, dict(next(same) for _, same in changes))


def _meter_of(length: Fraction, stated: Meter, may_be_short: bool) -> Meter:
    """The stated one if the bar fits it, or else one of the bar's own length."""
    if length == stated.length or (may_be_short and length < stated.length):
        return stated
    rounded = Fraction(math.ceil(length * FINEST_BEAT_TYPE), FINEST_BEAT_TYPE)
    beat_type = max(rounded.denominator, stated.beat_type)
    return Meter(int(rounded * beat_type), beat_type)
