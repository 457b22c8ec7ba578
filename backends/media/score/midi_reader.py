"""Makes a score of a MIDI file: one note at a time from the chosen track, on a grid, at one tempo."""

import bisect
import io
import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any

import mido

from backends.errors import BadInput
from backends.files import read_bytes
from backends.media.score.abc_reader import Reading
from backends.media.score.harmony import Chord, Key
from backends.media.score.midi_writer import CHORD_TRACK
from backends.media.score.model import (
    COMMON_TIME,
    INSTRUMENT,
    MAX_BARS,
    SECTIONS,
    USUAL_TEMPO,
    VOCAL,
    VOICES,
    Bar,
    Meter,
    Note,
    Score,
    monophonic,
    on_grid,
    snapped,
)
from backends.units import MIB

MAX_FILE_BYTES = MIB
"""A song for a whole band takes a tenth of this."""
MAGIC = b"MThd"
RIFF_HEADER_BYTES = 20
"""Windows' .rmi files wrap the same data."""
UNKNOWN_KEY = re.compile(rb"\xff\x59\x02(?![\x00-\x07\xf9-\xff][\x00\x01])")
"""A key signature that names no key. Old sequencers write these and players skip them, but mido gives up."""
PRIVATE_EVENT = b"\xff\x7f\x02"
DRUM_CHANNEL = 9
MELODY_NAMES = re.compile(r"vocal|voice|vox|melod|sing|lead|旋律|人声|ボーカル|メロディ", re.IGNORECASE)
GRIDS = (16, 32, 64)
"""Parts of a whole note."""
SUNG_PITCHES = range(57, 83)
"""Where the middle of a melody lies in YuE2's own scores, whatever the singer: from A3 to A#5."""


@dataclass(frozen=True)
class Track:
    """The notes of one channel of one of the file's tracks."""

    number: int
    name: str
    notes: Sequence[Note]

    @property
    def label(self) -> str:
        """How messages list it."""
        return f"{self.number}: {self.name or 'unnamed'}, {len(self.notes)} notes"


@dataclass
class _Contents:
    tracks: list[Track] = field(default_factory=list)
    tempos: dict[Fraction, int] = field(default_factory=dict)
    meters: dict[Fraction, Meter] = field(default_factory=dict)
    keys: dict[Fraction, Key] = field(default_factory=dict)
    sections: dict[Fraction, str] = field(default_factory=dict)
    chords: dict[Fraction, Chord] = field(default_factory=dict)
    end: Fraction = Fraction(0)


def is_midi(start: bytes) -> bool:
    """By a file's first bytes."""
    return start.startswith(MAGIC) or start[RIFF_HEADER_BYTES:].startswith(MAGIC)


def midi_tracks(path: Path) -> list[Track]:
    """Those that have notes, other than drums."""
    return _open(path).tracks


def read_midi(path: Path, track: int | None = None) -> Reading:
    """The track with that number is sung. Tracks named as `midi_bytes` names them keep their roles."""
    contents = _open(path)
    tracks, remarks = _cast(path, contents.tracks, track)
    unit = _grid_for([note for each in tracks.values() for note in each.notes])
    voices = {voice: snapped(tracks[voice].notes, unit) if voice in tracks else [] for voice in VOICES}
    for voice, each in tracks.items():
        remarks += _changes(each, voices[voice], unit)
    end = max(notes[-1].end for notes in voices.values() if notes)
    is_ours = all(each.name == voice for voice, each in tracks.items())
    bars = list(itertools.islice(_bars(contents, max(end, contents.end) if is_ours else end), MAX_BARS + 1))
    if len(bars) > MAX_BARS:
        raise BadInput(f"{path} is over the limit of {MAX_BARS:,} bars. Export one song.")
    tempo = _main_tempo(contents.tempos, end)
    if len(set(contents.tempos.values())) > 1:
        remarks.append(f"The MIDI file changes its tempo. The score keeps one: {tempo} beats a minute.")
    if voices[VOCAL] and (middle := statistics.median_low(note.pitch for note in voices[VOCAL])) not in SUNG_PITCHES:
        semitones = max(-24, min(24, 12 * round((statistics.mean(SUNG_PITCHES) - middle) / 12)))
        remarks.append(f'The melody lies outside the range of YuE2\'s own scores. Try "transpose" at {semitones}.')
    length = sum(bar.meter.length for bar in bars)
    chords = {start: chord for start, chord in contents.chords.items() if start < length}
    return Reading(Score(bars, voices, chords, tempo, unit), remarks=remarks)


def _cast(path: Path, tracks: Sequence[Track], number: int | None) -> tuple[dict[str, Track], list[str]]:
    """Each voice's track, and a remark if that is a guess."""
    listing = "; ".join(track.label for track in tracks[:20])
    named = {track.name: track for track in reversed(tracks) if track.name in VOICES}
    if number is not None:
        if number > len(tracks):
            raise BadInput(f'{path} has no track {number}. Set "midi_track" to one of these. {listing}.')
        others = {INSTRUMENT: named[INSTRUMENT]} if INSTRUMENT in named and named[INSTRUMENT].number != number else {}
        return {VOCAL: tracks[number - 1]} | others, []
    if named and all(track.name in (*VOICES, CHORD_TRACK) for track in tracks):
        return named, []
    likeliest = max(tracks, key=_likeness_to_a_melody)
    remark = (
        f'Track {likeliest.number} of {path.name} is taken for the melody. "midi_track" chooses another. {listing}.'
    )
    return {VOCAL: likeliest}, [remark] if len(tracks) > 1 else []


def _likeness_to_a_melody(track: Track) -> tuple[bool, bool, bool, int]:
    starts = len({note.start for note in track.notes})
    is_one_at_a_time = starts > 0.9 * len(track.notes)
    is_in_range = statistics.median_low(note.pitch for note in track.notes) in SUNG_PITCHES
    return bool(MELODY_NAMES.search(track.name)), is_in_range, is_one_at_a_time, starts


def _grid_for(notes: Sequence[Note]) -> int:
    """The coarsest that the notes lie on. Played ones get sixteenths, unless those would lose some."""
    starts = {note.start for note in notes}
    for times in (starts | {note.end for note in notes}, starts):
        for unit in GRIDS:
            if all(unit % time.denominator == 0 for time in times):
                return unit
    kept = [len({on_grid(start, unit) for start in starts}) for unit in GRIDS[:2]]
    return GRIDS[0] if kept[0] == kept[1] else GRIDS[1]


def _changes(track: Track, kept: Sequence[Note], unit: int) -> Iterator[str]:
    if left_out := len(track.notes) - len(kept):
        yield f"A voice has one note at a time, so {left_out} lower notes of track {track.number} are left out."
    if monophonic(track.notes) != kept:
        yield f"The notes of track {track.number} are moved to a grid of 1/{unit} notes."


def _main_tempo(tempos: Mapping[Fraction, int], end: Fraction) -> int:
    """The one that holds longest."""
    lengths: dict[int, Fraction] = defaultdict(Fraction)
    changes = {Fraction(0): USUAL_TEMPO} | {time: tempos[time] for time in sorted(tempos) if time < end}
    for (start, stop), tempo in zip(itertools.pairwise([*changes, end]), changes.values(), strict=True):
        lengths[tempo] += stop - start
    return max(lengths, key=lambda tempo: lengths[tempo])


def _bars(contents: _Contents, end: Fraction) -> Iterator[Bar]:
    """A change inside a bar counts from the next one, but a section from the bar that it starts in."""
    weights = Counter(note.pitch for track in contents.tracks for note in track.notes)
    meters = sorted(({Fraction(0): COMMON_TIME} | contents.meters).items())
    keys = sorted(({Fraction(0): Key.fitting(weights)} | contents.keys).items(), key=lambda item: item[0])
    sections = sorted(contents.sections.items(), reverse=True)
    start = Fraction(0)
    while start < end:
        meter = meters[bisect.bisect_right(meters, start, key=lambda item: item[0]) - 1][1]
        key = keys[bisect.bisect_right(keys, start, key=lambda item: item[0]) - 1][1]
        start += meter.length
        section = ""
        while sections and sections[-1][0] < start:
            section = sections.pop()[1]
        yield Bar(meter, key, section)


def _open(path: Path) -> _Contents:
    raw = read_bytes(path, MAX_FILE_BYTES)
    if not is_midi(raw):
        raise BadInput(f"{path} is not a MIDI file. Export it as a Standard MIDI File.")
    try:
        contents = _parse(raw[raw.index(MAGIC) :])
    except (OSError, EOFError, ValueError, LookupError, mido.KeySignatureError) as error:
        reason = str(error) or "it ends too early"
        raise BadInput(f"{path} cannot be read as MIDI: {reason}. Export it again.") from error
    if not contents.tracks:
        raise BadInput(f"{path} has no notes, other than drums. Export the melody's track too.")
    return contents


@lru_cache(maxsize=2)
def _parse(raw: bytes) -> _Contents:
    file = mido.MidiFile(file=io.BytesIO(UNKNOWN_KEY.sub(PRIVATE_EVENT, raw)), clip=True)
    if file.ticks_per_beat <= 0:
        raise ValueError("it counts time in frames of film, not in beats")
    contents = _Contents()
    for messages in file.tracks:
        ticks = itertools.accumulate(message.time for message in messages)
        timed = [(Fraction(tick, 4 * file.ticks_per_beat), each) for tick, each in zip(ticks, messages, strict=True)]
        # mido reads text as Latin-1, and today's programs write UTF-8.
        name = messages.name.encode("latin-1").decode(errors="ignore").strip("\0 ")[:40]
        for time, message in timed:
            contents.end = max(contents.end, time)
            if message.is_meta:
                _note_down(contents, time, message, name)
        for notes in _notes_by_channel(timed):
            contents.tracks.append(Track(len(contents.tracks) + 1, name, notes))
    return contents


def _note_down(contents: _Contents, time: Fraction, message: Any, track_name: str) -> None:
    if message.type == "set_tempo" and message.tempo:
        contents.tempos[time] = min(round(mido.tempo2bpm(message.tempo)), 999)
    elif message.type == "time_signature" and 0 < message.numerator < 100 and message.denominator <= GRIDS[-1]:
        contents.meters[time] = Meter(message.numerator, message.denominator)
    elif message.type == "key_signature" and (key := Key.parse(message.key)):
        contents.keys[time] = key
    elif message.type == "marker" and (section := message.text.lower().strip("[] 0123456789")) in SECTIONS:
        contents.sections[time] = section
    elif message.type == "text" and track_name == CHORD_TRACK and (chord := Chord.parse(message.text)):
        contents.chords[time] = chord


def _notes_by_channel(timed: Sequence[tuple[Fraction, Any]]) -> list[list[Note]]:
    """A note that is never released ends with its track."""
    notes: dict[int, list[Note]] = defaultdict(list)
    sounding: dict[tuple[int, int], list[Fraction]] = defaultdict(list)
    for time, message in timed:
        if message.type not in ("note_on", "note_off") or message.channel == DRUM_CHANNEL:
            continue
        starts = sounding[message.channel, message.note]
        if message.type == "note_on" and message.velocity:
            starts.append(time)
        elif starts:
            notes[message.channel].append(Note(starts.pop(0), time, message.note))
    for (channel, pitch), starts in sounding.items():
        notes[channel] += [Note(start, timed[-1][0], pitch) for start in starts]
    return [sorted(notes[channel]) for channel in sorted(notes) if notes[channel]]
