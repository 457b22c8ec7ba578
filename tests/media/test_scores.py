"""Scores in ABC and MIDI: what they say, what is wrong with them, and what survives a round trip."""

import io
import itertools
import random
from dataclasses import replace
from fractions import Fraction

import mido
import pytest

from backends.errors import BadInput
from backends.media.score import (
    instrumental,
    midi_bytes,
    midi_tracks,
    read_abc,
    read_midi,
    transposed,
    without_chords,
    write_abc,
)
from backends.media.score.harmony import CHORD_TONES, Chord, Key
from backends.media.score.model import VOICES, Bar, Meter, Note, Score

HEADER = """X:1
T:
M:4/4
L:1/16
Q:1/4=90
V: Vocal clef=treble name="Vocal Melody" snm="Vocal"
V: Ins clef=treble name="Ins Melody" snm="Inst."
K:D
"""
SONG = (
    HEADER
    + """% intro
V: Vocal
"D"z16|"D"z12A,4|
V: Ins
d8f8|a16|
% verse
V: Vocal
"Bm7/F#"D4^E4e4^G4-|"E7"^G4-"A"G4B,8|
V: Ins
Z2|
V: Vocal
M:3/4
K:Gm
"Gm"B8-B2z2|
V: Ins
M:3/4
K:Gm
z4e'8|
"""
)


def sixteenths(notes):
    return [(16 * note.start, 16 * (note.end - note.start), note.pitch) for note in notes]


def played(contents):
    """Each channel's notes in seconds, as mido's own player times them."""
    now, sounding, notes = 0.0, {}, []
    for message in mido.MidiFile(file=io.BytesIO(contents)):
        now += message.time
        if message.type == "note_on" and message.velocity:
            sounding[message.channel, message.note] = now
        elif message.type in ("note_on", "note_off"):
            start = sounding.pop((message.channel, message.note))
            notes.append((message.channel, round(start, 3), round(now - start, 3), message.note))
    return sorted(notes)


def write_midi(path, tracks, ticks=96, first=()):
    """Each track is a name, a channel, and its notes as (start, length, pitch) in ticks."""
    file = mido.MidiFile(ticks_per_beat=ticks, tracks=[mido.MidiTrack(first)])
    for name, channel, notes in tracks:
        events = [(start, 80, pitch) for start, _, pitch in notes]
        events += [(start + length, 0, pitch) for start, length, pitch in notes]
        track, now = file.add_track(name.encode().decode("latin-1")), 0
        for tick, velocity, pitch in sorted(events):
            track.append(mido.Message("note_on", channel=channel, note=pitch, velocity=velocity, time=tick - now))
            now = tick
    file.save(path)
    return path


def random_score(seed):
    draw = random.Random(seed)
    bars = []
    for _ in range(draw.randint(1, 9)):
        bar = Bar(Meter(draw.randint(2, 7), draw.choice((4, 8))), Key(draw.randint(-7, 7), draw.random() < 0.5))
        bar = draw.choice([bar, *bars[-1:], *bars[-1:]])
        bars.append(replace(bar, section=draw.choice(("", "", "verse", "pre-chorus"))))
    steps = int(32 * sum(bar.meter.length for bar in bars))
    voices = {}
    for voice in VOICES:
        cuts = [Fraction(step, 32) for step in sorted(draw.sample(range(steps + 1), draw.randint(2, steps // 2)))]
        notes = [Note(start, end, draw.randint(40, 90)) for start, end in itertools.pairwise(cuts)]
        voices[voice] = notes[:1] + [note for note in notes[1:] if draw.random() < 0.7]
    starts = sorted(draw.sample(range(steps), 3))
    roots = draw.sample(range(-6, 9), 3)
    chords = {
        Fraction(start, 32): Chord(root, draw.choice(list(CHORD_TONES)), draw.choice((None, root + 1)))
        for start, root in zip(starts, roots, strict=True)
    }
    return Score(bars, voices, chords, draw.randint(50, 200), 32)


def test_a_score_as_yue2_writes_it():
    reading = read_abc(SONG)
    score = reading.score
    assert (reading.faults, reading.remarks, score.tempo, score.seconds) == ([], [], 90, pytest.approx(19 * 60 / 90))
    # An accidental holds in the octave above, and the tie carries the sharp over the bar line and a change of chord.
    assert sixteenths(score.voices["Vocal"]) == [
        (28, 4, 57), (32, 4, 62), (36, 4, 65), (40, 4, 77), (44, 12, 68), (56, 8, 59), (64, 10, 70),
    ]  # fmt: skip
    assert sixteenths(score.voices["Ins"]) == [(0, 8, 74), (8, 8, 78), (16, 16, 81), (68, 8, 87)]
    assert [chord.name for chord in score.chords.values()] == ["D", "Bm7/F#", "E7", "A", "Gm"]
    assert score.timed_notes()[0] == {"voice": "Vocal", "pitch": 57, "start": 14 / 3, "seconds": 2 / 3}
    assert write_abc(score) == SONG


def test_a_folk_tune_with_a_pickup_repeats_and_tuplets():
    reading = read_abc("X:1\nM:2/4\nL:1/8\nQ:1/8=160\nK:A dor\nE|:A>B (3cde|1 [FA]2 ~G/z/ z:|2 a3|]\nw: la la\n")
    turn = [(3, 69), (1, 71), *((Fraction(4, 3), pitch) for pitch in (72, 74, 76))]
    assert [note[1:] for note in sixteenths(reading.score.voices["Vocal"])] == [
        (2, 64), *turn, (4, 69), (1, 67), *turn, (6, 81),
    ]  # fmt: skip
    assert (reading.faults, reading.score.tempo, reading.score.voices["Vocal"][0].start) == ([], 80, Fraction(3, 8))
    assert "repeat signs, broken rhythms, tuplets" in reading.remarks[0]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("this is not a score", "not a score in ABC notation"),
        ("K:C\nthis is not a score", "Bar 1 (line 2) has 'this is not a score', which is not ABC"),
        (HEADER + "V: Vocal\nZ2|", "The score has no notes"),
        (SONG.replace("B,8", "B,12"), "Bar 4 of Vocal (line 16) has 5 beats, where 4/4 needs 4"),
        (SONG.replace("a16", "a14"), "Bar 2 of Ins (line 13) has 3.5 beats"),
        (SONG.replace("d8f8", "d8f4"), "Bar 1 of Ins (line 13) has 3 beats"),
        (SONG.replace("^E4", "^E4?"), "Bar 3 of Vocal (line 16) has '?e4^G4-'"),
        (SONG.replace("B8-B2", "B8-c2"), "Bar 5 of Vocal (line 22) has a tie"),
        (SONG.replace("Z2", "Z"), "Ins ends after bar 4, while the other voice goes on to bar 5"),
        (SONG.replace("K:D", "K:H"), 'Line 8 has "K:H"'),
        (SONG.replace("a16", "a''''''16"), "Bar 2 of Ins (line 13) has the note a'''''', which is out of range"),
        ("M:4/4\nK:C\nC8|" + "Z9999|" * 9999, "over the limit of 4,000 bars"),
    ],
    ids=lambda value: value[:12],
)
def test_a_fault_names_its_bar(text, fault):
    assert fault in read_abc(text).faults[0]


def test_a_damaged_score_is_read_or_refused_and_what_is_read_can_be_written():
    draw = random.Random(0)
    for _ in range(300):
        text = list(SONG)
        for _ in range(draw.randint(1, 6)):
            text[draw.randrange(len(text))] = draw.choice([*"|:[]()\"^_=/<>-,'0139zZAcKLMV\n 星", "", "(3", ":|", "/7"])
        reading = read_abc("".join(text))
        assert reading.score or reading.faults
        if reading.score:
            assert read_abc(write_abc(reading.score)).faults == []
            midi_bytes(reading.score)


@pytest.mark.parametrize("seed", range(40))
def test_round_trips_keep_every_pitch_and_length(seed, tmp_path):
    score = random_score(seed)
    reading = read_abc(write_abc(score))
    assert (reading.score, reading.faults, reading.remarks) == (score, [], [])
    (tmp_path / "a.mid").write_bytes(midi_bytes(score))
    assert replace(read_midi(tmp_path / "a.mid").score, unit=32) == score
    expected = [
        (VOICES.index(note["voice"]), note["start"], note["seconds"], note["pitch"]) for note in score.timed_notes()
    ]
    found = played(midi_bytes(without_chords(score)))
    assert [value for note in found for value in note] == pytest.approx(
        [v for note in expected for v in note], abs=2e-3
    )


def test_another_programs_midi_comes_back_through_abc(tmp_path):
    notes = [(0, 48, 60), (48, 12, 61), (72, 312, 66), (384, 96, 66), (480, 24, 79)]
    first = [mido.MetaMessage("set_tempo", tempo=750_000), mido.MetaMessage("time_signature", numerator=3)]
    path = write_midi(tmp_path / "a.mid", [("Flute", 0, notes)], first=first)
    reading = read_midi(path)
    assert played(midi_bytes(read_abc(write_abc(reading.score)).score)) == played(path.read_bytes())
    assert (reading.remarks, reading.score.bars[0].meter) == ([], (3, 4))


def test_a_band_has_a_choice_of_track_and_guesses_are_said(tmp_path):
    melody = [(2, 90, 66), (95, 47, 67), (146, 40, 69), (193, 190, 74)]
    piano = [(start, 96, pitch) for start in (0, 96, 192) for pitch in (62, 66, 69)]
    tracks = [("Drums", 9, melody), ("Bass", 1, [(0, 384, 38)]), ("Piano", 2, piano), ("主旋律", 3, melody)]
    tempos = [mido.MetaMessage("set_tempo", tempo=500_000), mido.MetaMessage("set_tempo", tempo=600_000, time=96)]
    path = write_midi(tmp_path / "band.mid", tracks, first=tempos)
    labels = [track.label for track in midi_tracks(path)]
    assert labels == ["1: Bass, 1 notes", "2: Piano, 9 notes", "3: 主旋律, 4 notes"]
    guessed = read_midi(path)
    assert sixteenths(guessed.score.voices["Vocal"]) == [(0, 4, 66), (4, 2, 67), (6, 2, 69), (8, 8, 74)]
    assert (guessed.score.tempo, guessed.score.bars[0].key.name) == (100, "G")
    for remark, words in zip(guessed.remarks, ("Track 3 of band.mid", "grid of 1/16", "keeps one: 100"), strict=True):
        assert words in remark
    assert [note.pitch for note in read_midi(path, 2).score.voices["Vocal"]] == [69, 69, 69]
    assert "6 lower notes of track 2" in read_midi(path, 2).remarks[0]
    assert 'Try "transpose" at 24' in read_midi(path, 1).remarks[-1]
    with pytest.raises(BadInput, match=r"no track 4.*2: Piano"):
        read_midi(path, 4)


@pytest.mark.parametrize(("signature", "key"), [(b"\x0c\x00", "C"), (b"\x00\xff", "C"), (b"\xff\x00", "F")])
def test_a_key_signature_that_names_no_key_is_skipped(tmp_path, signature, key):
    notes = [(96 * beat, 96, pitch) for beat, pitch in enumerate((60, 62, 64, 65, 67, 69, 71, 72))]
    path = write_midi(tmp_path / "a.mid", [("Flute", 0, notes)], first=[mido.MetaMessage("key_signature", key="D")])
    path.write_bytes(path.read_bytes().replace(b"\x59\x02\x02\x00", b"\x59\x02" + signature))
    assert read_midi(path).score.bars[0].key.name == key


def test_a_damaged_midi_file_is_read_or_refused(tmp_path):
    whole, draw, path = midi_bytes(read_abc(SONG).score), random.Random(0), tmp_path / "a.mid"
    refusals = 0
    for _ in range(200):
        damaged = bytearray(whole[: draw.choice((len(whole), len(whole), draw.randrange(len(whole))))] or b"M")
        damaged[draw.randrange(len(damaged))] = draw.randrange(256)
        path.write_bytes(damaged)
        try:
            assert read_abc(write_abc(read_midi(path).score)).faults == []
        except BadInput:
            refusals += 1
    assert 0 < refusals < 200
    with pytest.raises(BadInput, match="no notes, other than drums"):
        read_midi(write_midi(path, [("Drums", 9, [(0, 96, 36)])]))


def test_transposing_moves_notes_keys_and_chords():
    score = read_abc(SONG).score
    moved = read_abc(write_abc(transposed(score, -4))).score
    assert [bar.key.name for bar in moved.bars[3:]] == ["Bb", "D#m"]
    assert [chord.name for chord in moved.chords.values()] == ["Bb", "Gm7/D", "C7", "F", "D#m"]
    for voice in VOICES:
        assert moved.voices[voice] == [replace(note, pitch=note.pitch - 4) for note in score.voices[voice]]
    assert transposed(moved, 4) == score


def test_an_instrumental_gives_the_sung_notes_to_the_instrument():
    score = read_abc(SONG).score
    moved = read_abc(write_abc(instrumental(score))).score
    sung = sixteenths(score.voices["Vocal"])
    assert sixteenths(moved.voices["Ins"]) == [(0, 8, 74), (8, 8, 78), (16, 12, 81), *sung, (74, 2, 87)]
    assert (moved.voices["Vocal"], moved.chords, moved.bars) == ([], score.chords, score.bars)
