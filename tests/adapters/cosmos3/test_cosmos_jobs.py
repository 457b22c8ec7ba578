"""The split, the guardrail, and bad input."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image

from backends.adapters.components import guardrail
from backends.adapters.cosmos3.config import GENERATION, SoundConfig, TransformerConfig
from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput, Cancelled, JobFailed
from backends.files import trim_folder
from backends.jobs.nearest_fit import nearest_fit
from backends.media.video import ffmpeg_path, write_frames
from tests.support.cosmos import COSMOS, reference_cosmos, rewrite_transformer
from tests.support.guardrail import GuardrailDouble
from tests.support.jobs import FIVE_B, Recorder, Shoehorn


@pytest.fixture
def guarded(tmp_path):
    double = GuardrailDouble()
    app = Shoehorn(tmp_path / "guarded", guardrail=lambda: double)
    yield app, double
    app.runner.engine.close()


def without(cosmos, folder, *prefixes):
    state = reference_cosmos(cosmos).transformer.state_dict()
    return rewrite_transformer(cosmos, folder, {name: state[name] for name in state if not name.startswith(prefixes)})


def test_the_text_tower_runs_once_for_each_set_of_token_ids(shoehorn, ask, pictures):
    changes = [{}, {"seed": 8, "steps": 2, "guidance": 3, "sound": True, "image": pictures["image"]}, {"frames": 5}]
    assert ["text" in shoehorn.run(ask(**change)).result["seconds"] for change in changes] == [True, False, True]


def test_the_cache_drops_its_oldest_files(tmp_path):
    for age in range(4):
        (tmp_path / str(age)).write_bytes(bytes(10))
        os.utime(tmp_path / str(age), (0, 1000 - age))
    trim_folder(tmp_path, 25)
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_sound_is_muxed_into_the_mp4_and_a_job_resumes(shoehorn, ask, tmp_path):
    def stop(progress):
        if progress.phase == "decode":
            raise Cancelled

    request = ask(sound=True, format=None, frames=24)
    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(stop), tmp_path / "job")
    job = shoehorn.run(request, out=tmp_path / "job")
    assert "denoise" not in job.result["seconds"]
    assert job.result["outputs"][:2] == ["video.mp4", "sound.wav"]
    assert any("25 frames, not 24" in warning for warning in job.result["warnings"])
    streams = subprocess.run([ffmpeg_path(), "-i", job.out / "video.mp4"], capture_output=True, text=True).stderr
    assert all(words in streams for words in ("Video: h264", "80x48", "Audio: aac", "48000 Hz, stereo"))


def test_weights_that_the_mode_does_not_use_are_not_required(shoehorn, ask, cosmos, tmp_path):
    folder = without(cosmos, tmp_path / "lean", "action", "audio", "lm_head", "norm.")
    assert torch.equal(shoehorn.run(ask(checkpoint=folder)).latents, shoehorn.run(ask()).latents)
    with pytest.raises(BadInput, match="cannot make sound: its transformer has no sound layers"):
        shoehorn.plan(ask(checkpoint=folder, sound=True))
    shutil.copytree(cosmos, tmp_path / "mute", ignore=shutil.ignore_patterns("sound_tokenizer"))
    with pytest.raises(BadInput, match="no sound_tokenizer folder"):
        shoehorn.plan(ask(checkpoint=str(tmp_path / "mute"), sound=True))
    patterns = [shoehorn.plan(ask(checkpoint=None, sound=sound)).task.downloads[0].patterns for sound in (False, True)]
    assert [any("sound" in pattern for pattern in each) for each in patterns] == [False, True]


@pytest.mark.parametrize(
    "name", ["layers.2.mlp_moe_gen.up_proj.weight", "layers.0.self_attn.to_q.weight", "audio_proj_out.bias"]
)
def test_any_other_missing_tensor_is_named(shoehorn, ask, cosmos, tmp_path, name):
    with pytest.raises(BadInput, match=f"incomplete: it lacks {name}"):
        shoehorn.plan(ask(checkpoint=without(cosmos, tmp_path / "broken", name), sound=True))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"frames": 1, "image": "a.png"}, "does not edit images"),
        ({"frames": 1, "sound": True}, 'no "sound"'),
        ({"image": "a.png", "video": "a.mp4"}, "Keep one"),
        ({"video": "short/video.mp4", "frames": 5}, "at least 9"),
        ({"video": "short/video.mp4", "video_keep": "last"}, "has 3 frames, and 5 are needed"),
        ({"video": "list.mp4"}, "cannot be read as a video"),
        ({"recipe": "lightning"}, '"recipe"'),
        ({"loras": []}, 'unknown field "loras"'),
    ],
)
def test_bad_input(shoehorn, ask, tmp_path, fields, words):
    write_frames(np.zeros((3, 32, 32, 3), np.uint8), tmp_path / "short", "h264", 24)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\n" + "file short/video.mp4\n" * 3)
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(ask(**fields))


def test_nvidias_negative_prompt_comes_from_the_folder_or_with_the_download(shoehorn, ask, cosmos, tmp_path):
    request = ask(recipe="official", checkpoint=str(shutil.copytree(cosmos, tmp_path / "copy")))
    job = shoehorn.plan(request)
    assert (job.task.request.negative_prompt, job.task.downloads) == ("", ())
    assert any("negative prompt is empty" in notice for notice in job.notices)
    (tmp_path / "copy/assets").mkdir()
    (tmp_path / "copy/assets/negative_prompt.json").write_text('{\n"lighting": "flat"}')
    assert shoehorn.plan(request).task.request.negative_prompt == '{"lighting": "flat"}'
    assert shoehorn.plan(request | {"frames": 1}).task.request.negative_prompt == ""
    assert shoehorn.plan(ask(recipe="official", checkpoint=None)).task.downloads[-1].name.endswith("prompt.json")


def test_another_models_folder(shoehorn, ask, checkpoints):
    with pytest.raises(BadInput, match="is another model"):
        shoehorn.plan(ask(checkpoint=str(checkpoints[FIVE_B])))


def test_full_size_shapes_give_the_published_parameter_counts():
    config = TransformerConfig()
    shapes = config.shapes(with_sound=True)
    tower = [shapes[name] for layer in config.block_names(GENERATION) for name in layer.values()]
    assert sum(torch.Size(shape).numel() for shape in tower) == 6_946_071_552
    assert round(sum(torch.Size(shape).numel() for shape in SoundConfig().decoder().shapes().values()) / 1e6) == 473


def test_the_guardrail_checks_the_prompt_first_and_the_frames_before_they_are_shown(guarded, shoehorn, ask):
    (app, double), listener = guarded, Recorder()
    request = ask(negative_prompt="bleeding")
    job, unguarded = app.run(request | {"guardrail": None}, listener), shoehorn.run(request).frames
    assert list(job.result["seconds"]) == ["check_text", "text", "denoise", "decode", "check_frames"]
    assert (double.texts, double.slices, listener.previews) == (
        [request["prompt"]],
        [(8, 48, 80, 3), (1, 48, 80, 3)],
        [],
    )
    unguarded[:, :4, :4] = 7
    assert np.array_equal(job.frames, unguarded)


@pytest.mark.parametrize(
    ("prompt", "fault", "raised", "words"),
    [
        ("a bleeding fox", None, BadInput, "Exact Match Word: bleeding"),
        ('{"a": "bl\\u0065eding"}', None, BadInput, "Exact Match Word: bleeding"),
        ("a fox", "text", JobFailed, "nothing has passed"),
        ("a fox", "frames raise", JobFailed, "nothing has passed.*MemoryError"),
        ("a fox", "frames blocked", JobFailed, "blocked frames 9 to 9"),
    ],
)
def test_what_has_not_passed_is_not_saved(guarded, ask, tmp_path, prompt, fault, raised, words):
    (app, double), listener = guarded, Recorder()
    double.fault = fault
    with pytest.raises(raised, match=words):
        app.run(ask(prompt=prompt, guardrail=True, format=None, sound=True, steps=1), listener, tmp_path / "job")
    assert os.listdir(tmp_path / "job") == [".resume"]
    assert ("denoise" in {progress.phase for progress in listener.heard}) == str(fault).startswith("frames")


@pytest.mark.parametrize(
    ("ending", "words"),
    [("bleeding", "Match Word: bleeding"), ("darn it", r"a fox \*{4} it"), ("**a**: b/c?", r"takes any \* for")],
)
def test_a_long_prompt_that_is_blocked_is_told_which_word(ending, words):
    double = GuardrailDouble()
    double.fault = "text"  # The language model is not asked.
    with pytest.raises(BadInput, match=words):
        guardrail.check_text("a fox " * 200 + ending, lambda: double)


@pytest.mark.parametrize(
    ("fields", "changed"),
    [
        ({"controls": {"edge": {}, "vis": {}}, "chunk_frames": 201}, {"chunk_frames", "resolution"}),
        ({"actions": {"mode": "policy", "resolution": 720}, "frames": 17}, {"actions"}),
    ],
)
def test_a_job_that_does_not_fit_is_offered_what_its_mode_can_lower(shoehorn, tmp_path, fields, changed):
    def plan(request, options):
        return shoehorn.plan(request, budget_gib=options.budget_gib, dtype="bfloat16")

    Image.new("RGB", (1280, 720)).save(tmp_path / "still.png")
    request = {"model": COSMOS, "prompt": "-", "video": "still.png", "guardrail": False} | fields
    least = plan(request, MemoryOptions(budget_gib=1e-9)).plan.vram_bytes / 2**30
    options = MemoryOptions(budget_gib=0.9 * least)
    job = plan(request, options)
    assert not job.plan.fits
    fix = nearest_fit(job, request, options, lambda *asked: plan(*asked).plan)
    assert fix.fields.keys() & changed
    assert plan(request | fix.fields, options).plan.fits
