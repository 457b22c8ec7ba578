"""Scores in a request: their faults, MIDI, and what is changed in them before they are sung."""

import mido
import pytest
import torch

from backends.adapters.yue2.stages import Written, save_written
from backends.errors import BadInput
from backends.media.score import read_abc, read_midi
from tests.support.jobs import Shoehorn

SCORE = 'X:1\nM:4/4\nL:1/8\nQ:1/4=92\nK:G\n% verse\nV:Vocal\n"G"G2 A2 B4|"C"c2 B2 A4|\n% chorus\n"G"G8|\n'
FAULTY = SCORE.replace("B2 A4", "B2 A6")


def pitches(score, voice="Vocal"):
    return [note.pitch for note in score.voices[voice]]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"abc": "this is not a score"}, "not a score in ABC notation"),
        ({"abc": FAULTY}, r'[Bb]ar 2 .* has 5 beats, where 4/4 needs 4\. Correct the score, or set "check_score"'),
        ({"abc": "nothing", "check_score": False, "transpose": 1}, "not a score"),
        ({"abc": SCORE.replace("G8", "g'''8"), "transpose": 24}, "out of range"),
        ({"cot": "off", "instrumental": True}, '"instrumental" changes the score'),
        ({"abc": SCORE, "midi_track": 1}, "needs a MIDI file"),
        ({"abc": SCORE, "cover": __file__}, 'both "abc" and "cover"'),
        ({"id": "my song!"}, "letters, digits, dots"),
        ({"speed": " Draft"}, 'is "draft", which is for video.*Use "fastest"'),
        ({"lyrics": None, "model": "yue2-3b"}, '"lyrics" is missing'),
    ],
)
def test_refusals(shoehorn, ask, fields, words):
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(ask(**fields))


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("song.flac", b"fLaC\0\0\0\x22", 'is a recording, not a score. Give it as "cover"'),
        ("song.abc", b"RIFF\0\0\0\0WAVEfmt ", "is a recording"),
        ("song.mscz", b"PK\3\4", "Export it as MIDI"),
        ("song.MID", b"MThd\0\0", "MIDI"),
    ],
)
def test_a_file_that_is_no_score_is_named_as_what_it_is(shoehorn, ask, tmp_path, name, contents, words):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(ask(abc_path=name))


def test_what_is_let_through_is_said(shoehorn, ask):
    notices = " ".join(shoehorn.plan(ask(abc=FAULTY, check_score=False, cot="melody", style="(folk:1.4)")).notices)
    assert "reads (folk:1.4) in the style as plain text" in notices
    assert "has 5 beats" in notices
    assert 'has chord symbols, which "cot" at melody does not expect' in notices
    assert "The score lasts 0:0" in notices


def test_yue2s_own_score_is_never_refused(shoehorn, ask, tmp_path):
    path = shoehorn.run(ask(stage="plan")).out / "score.abc"
    text = path.read_text("utf-8")
    assert read_abc(text).faults
    assert shoehorn.plan(ask(abc=text + "\r\n")).task.supplied_score
    elsewhere = Shoehorn(tmp_path / "elsewhere")
    assert elsewhere.plan(ask(abc_path=str(path))).task.supplied_score
    with pytest.raises(BadInput, match="not a score"):
        elsewhere.plan(ask(abc=text))


def test_a_songs_midi_file_sings_the_same_score(shoehorn, ask):
    job = shoehorn.run(ask(abc=SCORE, transpose=-2, stage="plan"))
    written = (job.out / "score.abc").read_text("utf-8")
    score = read_abc(written).score
    assert (pitches(score), [chord.name for chord in score.chords.values()]) == (
        [65, 67, 69, 70, 69, 67, 65],
        ["F", "Bb", "F"],
    )
    midi = job.out / job.result["midi"]
    assert read_midi(midi).score.voices == score.voices
    assert shoehorn.plan(ask(abc_path=str(midi))).task.request.abc == written
    as_cover = shoehorn.plan(ask(cover=str(midi))).task
    assert (as_cover.recording, as_cover.request.cot, read_abc(as_cover.request.abc).score.chords) == (
        None,
        "melody",
        {},
    )


def test_a_midi_track_can_be_chosen(shoehorn, ask, tmp_path):
    file = mido.MidiFile()
    for channel, (name, pitch) in enumerate([("Melody", 72), ("Alto", 64)]):
        notes = [mido.Message(kind, channel=channel, note=pitch, time=480) for kind in ("note_on", "note_off")]
        file.add_track(name).extend(notes)
    file.save(tmp_path / "two.mid")
    for track, pitch in ((None, 72), (2, 64)):
        request = shoehorn.plan(ask(abc_path="two.mid", midi_track=track)).task.request
        assert (pitches(read_abc(request.abc).score), request.cot) == ([pitch], "melody")


def test_an_instrumental_is_upstreams_request_for_the_score_that_yue2_wrote(shoehorn, ask):
    request = ask(instrumental=True)
    task = shoehorn.plan(request).task
    save_written(task.stages("none", "float32").score, Written(task.encode(SCORE)))
    job = shoehorn.run(request)
    text = (job.out / "score.abc").read_text("utf-8")
    score = read_abc(text).score
    assert (pitches(score), score.voices["Ins"]) == ([], read_abc(SCORE).score.voices["Vocal"])
    style = "Instrumental, folk, no vocals, no singing, no choir, no spoken words."
    assert torch.equal(job.latents, shoehorn.run(ask(abc=text, style=style, lyrics="[Verse]\n\n[Chorus]\n")).latents)


def test_a_written_score_that_cannot_be_changed_is_sung_with_a_warning(shoehorn, ask):
    assert any("notes were not changed" in each for each in shoehorn.run(ask(transpose=3)).result["warnings"])


def test_a_score_in_the_output_folder_is_not_replaced(shoehorn, ask, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "score.abc").write_text(SCORE)
    (out / "take.safetensors").write_text("someone's")
    job = shoehorn.run(ask(abc_path="out/score.abc", transpose=1), out=out)
    assert ((out / "score.abc").read_text(), (out / "take.safetensors").read_text()) == (SCORE, "someone's")
    assert (job.result["outputs"], job.result["take"]) == (
        ["audio.flac", "score-2.abc", "latents.safetensors"],
        "take-2.safetensors",
    )
    assert len(shoehorn.plan(ask(continue_from="out")).task.kept_codes) == 20
