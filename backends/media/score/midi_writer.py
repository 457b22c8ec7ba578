"""A score as a Standard MIDI File: a track for the tempo, meters, keys and sections, one for each voice, and chords."""

import io
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import mido

from backends.media.score.model import INSTRUMENT, VOCAL, Note, Score

TICKS_TO_A_QUARTER = 3840
"""Whole for every length that a score can have, and for triplets and quintuplets."""
CHORD_TRACK = "Chords"
PROGRAMS = {VOCAL: 53, INSTRUMENT: 0, CHORD_TRACK: 48}
"""General MIDI's voice, piano and strings."""
LOUDNESS = {VOCAL: 96, INSTRUMENT: 88, CHORD_TRACK: 56}
MAX_BEATS = 255

Timed = tuple[Fraction, Any]


def midi_bytes(score: Score) -> bytes:
    """The contents of a .mid file, which `read_midi` turns into the same score."""
    end = score.bar_lines()[-1]
    file = mido.MidiFile(type=1, ticks_per_beat=TICKS_TO_A_QUARTER)
    file.tracks.append(_track(list(_signatures(score)), end))
    for channel, (voice, notes) in enumerate(score.voices.items()):
        file.tracks.append(_track(list(_part(voice, channel, notes)), end))
    if score.chords:
        spans = zip(itertools.pairwise([*score.chords, end]), score.chords.values(), strict=True)
        tones = [Note(start, stop, pitch) for (start, stop), chord in spans for pitch in chord.pitches()]
        names = [(start, mido.MetaMessage("text", text=chord.name)) for start, chord in score.chords.items()]
        file.tracks.append(_track([*_part(CHORD_TRACK, len(score.voices), tones), *names], end))
    contents = io.BytesIO()
    file.save(file=contents)
    return contents.getvalue()


def _signatures(score: Score) -> Iterator[Timed]:
    yield Fraction(0), mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(score.tempo))
    for start, before, bar in zip(score.bar_lines(), [None, *score.bars], score.bars, strict=False):
        if (before is None or bar.meter != before.meter) and bar.meter.beats <= MAX_BEATS:
            yield start, mido.MetaMessage("time_signature", numerator=bar.meter.beats, denominator=bar.meter.beat_type)
        if before is None or bar.key != before.key:
            yield start, mido.MetaMessage("key_signature", key=bar.key.name)
        if bar.section:
            yield start, mido.MetaMessage("marker", text=bar.section)


def _part(name: str, channel: int, notes: Sequence[Note]) -> Iterator[Timed]:
    yield Fraction(0), mido.MetaMessage("track_name", name=name)
    yield Fraction(0), mido.Message("program_change", channel=channel, program=PROGRAMS[name])
    for note in notes:  # In order, so that a note ends before the next of its pitch starts.
        yield note.start, mido.Message("note_on", channel=channel, note=note.pitch, velocity=LOUDNESS[name])
        yield note.end, mido.Message("note_off", channel=channel, note=note.pitch)


def _track(messages: Sequence[Timed], end: Fraction) -> Any:
    track = mido.MidiTrack()
    last_tick = 0
    for time, message in [*sorted(messages, key=lambda timed: timed[0]), (end, mido.MetaMessage("end_of_track"))]:
        tick = round(time * 4 * TICKS_TO_A_QUARTER)
        track.append(message.copy(time=tick - last_tick))
        last_tick = tick
    return track
