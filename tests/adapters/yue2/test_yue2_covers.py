"""Covers: SheetSage2 against ComfyUI's, the score that its events make, and recordings that cannot be used.

sheetsage_expected.json holds what ComfyUI's SheetSage2 (commit 5d7d72e, on the CPU in float32) gave for the weights,
the recording and the token rows of `tests.support.sheetsage`.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from backends.adapters.yue2.sheetsage import pipeline
from backends.adapters.yue2.sheetsage.config import FEATURES, PUBLISHED, SAMPLE_RATE, SheetSageConfig
from backends.adapters.yue2.sheetsage.decoder import Decoder
from backends.adapters.yue2.sheetsage.events import Transcript
from backends.adapters.yue2.sheetsage.notation import score_of
from backends.adapters.yue2.sheetsage.recording import Recording
from backends.adapters.yue2.sheetsage.vocabulary import PROMPT
from backends.engine.weights.stored import placeholder
from backends.errors import BadInput
from backends.jobs.demo.transcriber import TUNE, write_transcriber
from backends.media.score import read_abc, write_abc
from backends.units import GIB
from tests.support.jobs import Recorder
from tests.support.sheetsage import chirp, improvised, write_random_sheetsage

EXPECTED = json.loads(Path(__file__).with_name("sheetsage_expected.json").read_text("utf-8"))


def sha256(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def silence(seconds):
    return Recording(np.broadcast_to(np.float32(0), seconds * SAMPLE_RATE), "")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("cover") / "原曲 1.WAV"
    soundfile.write(path, chirp(8), SAMPLE_RATE, "FLOAT", format="WAV")
    return str(path)


def test_the_tensor_table_is_the_published_files():
    shapes = SheetSageConfig().shapes()
    assert sha256(sorted(shapes.items())) == EXPECTED["tensor_table_sha256"]
    header = {}
    end = 0
    for name in sorted(shapes, key=lambda name: (not name.startswith(FEATURES), name)):
        data = placeholder(shapes[name], "F32" if name.startswith(FEATURES) else "BF16").data
        header[name] = {"dtype": data.type, "shape": data.shape, "data_offsets": (end, end + data.file_bytes)}
        end += data.file_bytes
    left_for_metadata = PUBLISHED.nbytes - 8 - len(json.dumps(header, separators=(",", ":"))) - end
    assert 0 <= left_for_metadata < 256  # The smallest of its layers' tensors takes more.


def test_frames_logits_and_tokens_equal_comfyuis(shoehorn, ask, recording, tmp_path):
    weights = write_random_sheetsage(tmp_path / "random.safetensors")
    job = shoehorn.plan(ask(cover=recording, files={"transcriber": str(weights)}), offload="disk")
    model = job.task.components.transcriber
    with shoehorn.runner.engine.run(job.plan, Recorder()) as run:
        [frames] = pipeline.listen(run, model, job.task.recording)
        with run.phase("transcribe") as phase, phase.blocks(model.config.decoder_blocks(model.weights, "F32")) as store:
            decoder = Decoder(phase, model, store, torch.float32)
            tokens = decoder.write(frames, PROMPT, 301, lambda _: None)
    assert tokens == EXPECTED["tokens"][:-1]  # It ran out of room, where ComfyUI adds an end token.
    for found, name in ((frames[[0, 57, 199, 200, 7499], ::16], "frames"), (decoder.logits[::1000], "last_logits")):
        torch.testing.assert_close(found.flatten(), torch.tensor(EXPECTED[name]), atol=1e-4, rtol=0)


def test_a_long_recordings_windows_are_joined_as_comfyui_joins_them():
    transcript = Transcript(430, 5120)
    windows = []
    for seed, window in enumerate(silence(430).windows()):
        windows.append(improvised(transcript.opening(window), window.stop - window.start, seed))
        transcript.add(window, windows[-1])
    notes = [
        (round(note.start, 3), round(note.end, 3), note.pitch, note.is_sung)
        for event in transcript.events
        for note in event.notes
    ]
    assert ([len(tokens) for tokens in windows], len(notes)) == (EXPECTED["window_lengths"], EXPECTED["notes"])
    assert (sha256(windows), sha256(notes)) == (EXPECTED["windows_sha256"], EXPECTED["notes_sha256"])


@pytest.mark.parametrize("seed", range(8))
def test_any_events_make_a_faultless_score_or_a_refusal(seed):
    transcript = Transcript(200, 5120)
    [window] = silence(200).windows()
    transcript.add(window, improvised(PROMPT, 200, seed))
    try:
        score = score_of(transcript.events, 200)
    except BadInput as error:
        assert "was found in the recording" in str(error)  # noqa: PT017
        return
    reading = read_abc(write_abc(score))
    assert not reading.faults
    assert reading.score.voices == score.voices


def test_a_cover_is_transcribed_once_and_sung_from_its_melody(shoehorn, ask, recording, tmp_path):
    files = {"transcriber": str(write_transcriber(tmp_path / "sheetsage.safetensors"))}
    # The plan allows for a score of 6 tokens, so it is made again once the score is known.
    job = shoehorn.run(ask(cover=recording, files=files, transpose=2))
    assert list(job.result["seconds"]) == ["listen", "transcribe", "tokens", "solve", "sound"]
    assert job.result["request"]["cot"] == "melody"
    text = (job.out / "score.abc").read_text("utf-8")
    score = read_abc(text).score
    assert [note.pitch for note in score.voices["Vocal"]] == [pitch + 2 for beat in 2 * TUNE for pitch in beat]
    assert (score.tempo, score.bars[0].key.name, score.bars[0].section, score.chords) == (120, "D", "verse", {})
    assert torch.equal(job.latents, shoehorn.run(ask(abc=text, cot="melody")).latents)

    copy = str(shutil.copy(recording, tmp_path / "copy.wav"))
    again = shoehorn.run(ask(cover=copy, files=files, cot="full", stage="plan", seed=9, style="metal"))
    assert again.result["seconds"] == {}
    assert [chord.name for chord in read_abc((again.out / "score.abc").read_text("utf-8")).score.chords.values()] == [
        "C"
    ]


@pytest.mark.parametrize(
    ("samples", "rate", "words"),
    [
        (np.zeros(24000), 8000, "is silent"),
        (np.ones(4000) / 2, 8000, "under 2 seconds"),
        (np.ones(602_000) / 2, 1000, "over the limit of 10 minutes"),
        (None, 0, "damaged, or not sound"),
    ],
)
def test_a_recording_that_cannot_be_covered_is_refused_before_any_download(
    shoehorn, ask, tmp_path, samples, rate, words
):
    path = tmp_path / "song.wav"
    path.write_text("not sound")
    if rate:
        soundfile.write(path, samples, rate)
    with pytest.raises(BadInput, match=words) as refusal:
        shoehorn.plan(ask(cover=str(path)))
    assert refusal.value.field == "cover"


def test_another_models_file_is_no_transcriber(shoehorn, ask, recording, yue2):
    with pytest.raises(BadInput, match="is not SheetSage2"):
        shoehorn.plan(ask(cover=recording, files={"transcriber": str(yue2.folder / "model.safetensors")}))


def test_a_six_minute_cover_is_planned_in_the_documented_budget(full_size, tmp_path):
    soundfile.write(tmp_path / "long.wav", np.ones(360_000) / 2, 1000)
    job = full_size({"cover": "long.wav", "lyrics": ""}, quantization="none", budget_gib=4.5)
    assert job.plan.vram_bytes <= 4.5 * GIB
    assert [phase.name for phase in job.plan.phases] == ["listen", "transcribe", "tokens", "solve", "sound"]
    assert job.plan.phase("tokens").placement.streamed == 0
    assert PUBLISHED in job.task.downloads
    assert any("words are not written down" in notice for notice in job.notices)
