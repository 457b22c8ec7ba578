"""Transfer jobs: long clips, interruptions, finishing, NVIDIA's files, bad input and the guardrail."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from backends.adapters import parse_request
from backends.adapters.transfer.config import ControlConfig, TextConfig, TransformerConfig
from backends.adapters.transfer.transformer import Network
from backends.adapters.video.controls import timeline
from backends.adapters.video.windows import chunk_starts, padded_chunk
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.sampling import solver
from backends.errors import BadInput, Cancelled, JobFailed
from backends.jobs.planning import plan_task, prepare
from backends.media import decoding
from backends.media.audio import save_sound
from backends.media.corrections import brightness
from backends.media.footage import open_footage
from backends.media.sound import Sound
from backends.media.video import write_frames
from backends.store.home import Home
from backends.units import GIB
from tests.support.guardrail import GuardrailDouble
from tests.support.jobs import Recorder, Shoehorn, error
from tests.support.media import ffmpeg
from tests.support.transfer import TRANSFER, moving_blocks, save_frames


def test_chunks_cover_every_frame_once():
    chance = random.Random(0)
    for _ in range(500):
        frames, length = chance.randint(1, 300), 4 * chance.randint(1, 24) + 1
        overlap, mirrors = chance.randrange(length), chance.random() < 0.5
        chunks = [
            (start, padded_chunk(start, frames, length, mirrors)) for start in chunk_starts(frames, length, overlap)
        ]
        assert all(len(picks) == length and start <= min(picks) <= max(picks) < frames for start, picks in chunks)
        new = [picks[overlap * bool(start) : frames - start] for start, picks in chunks]
        assert all(new)
        assert [pick for picks in new for pick in picks] == list(range(frames))


@pytest.mark.parametrize(
    ("phase", "detail"), [("denoise", "step 2 of 2, part 2"), ("decode", "frame 3 of 9, part 3"), ("finish", "")]
)
def test_a_stopped_job_goes_on_to_the_same_video(shoehorn, ask, tmp_path, monkeypatch, phase, detail):
    monkeypatch.setattr(solver, "SAVE_EVERY_SECONDS", 0)
    request = ask(overlap=5, recipe="diffusers", guidance=1)

    def interrupt(progress):
        if progress.phase == phase and progress.detail.startswith(detail):
            raise Cancelled

    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(interrupt), out=tmp_path / "stopped")
    resumed = shoehorn.run(request, after := Recorder(), out=tmp_path / "stopped")
    steps = {progress.detail for progress in after.heard if progress.phase == "denoise" and progress.detail}
    assert len(steps) == (3 if phase == "denoise" else 0)
    unbroken = shoehorn.run(request, whole := Recorder())
    assert np.array_equal(resumed.frames, unbroken.frames)
    shares = [progress.fraction for progress in whole.heard]
    assert shares == sorted(shares)


def test_a_fast_job_runs_the_passes_that_it_planned_and_names_those_it_skips(shoehorn, ask, tmp_path, monkeypatch):
    request, predict, passes = ask(steps=10, speed="fastest", max_frames=10), Network.predict, []

    def counting(*arguments):
        passes.append(len(velocities := predict(*arguments)))
        return velocities

    def interrupt(progress):
        if progress.detail.startswith("step 9 of 10, part 2"):
            raise Cancelled

    monkeypatch.setattr(Network, "predict", counting)
    fast = shoehorn.run(request)
    run = sum(passes)
    assert (set(passes), len(passes) < 20) == ({1, 2}, True)
    assert fast.result["passes"] == {"run": run, "skipped": 40 - run}
    assert fast.result["lossy"][0].startswith(f"passes: {20 - run // 2} of 20 skipped")
    [denoise] = [each for each in shoehorn.plan(request).task.demands("none", "float32") if each.name == "denoise"]
    assert denoise.setups[0].sweeps == run
    assert not shoehorn.plan(request | {"stage": "controls"}).plan.lossy
    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(interrupt), out=tmp_path / "stopped")
    assert shoehorn.run(request, out=tmp_path / "stopped").latents.equal(fast.latents)
    assert 0 < error(fast.latents, shoehorn.run(request | {"speed": "exact"}).latents) < 0.2


def test_a_crossfade_changes_only_the_shared_frames(shoehorn, ask):
    cut, faded = (shoehorn.run(ask(overlap=4, crossfade=crossfade, steps=1)).frames for crossfade in (False, True))
    assert [index for index in range(14) if not np.array_equal(cut[index], faded[index])] == [5, 6, 7, 8]


def test_a_black_control_is_dropped_and_one_frame_is_a_video(shoehorn, ask, tmp_path):
    Image.new("RGB", (48, 32)).save(tmp_path / "black.png")
    controls = {"edge": {}, "vis": {}}  # Both jobs then run NVIDIA's network for several controls.
    alone, beside = (
        shoehorn.run(ask(max_frames=1, controls=controls | more)) for more in ({}, {"seg": {"video": "black.png"}})
    )
    assert alone.frames.shape == (1, 32, 48, 3)
    assert np.array_equal(alone.frames, beside.frames)


@pytest.fixture
def clip(tmp_path):
    """Two dark seconds at 10 frames a second, silent for the first and humming for the second."""
    hum = np.sin(np.arange(96000) / 20, dtype=np.float32)[None] * (np.arange(96000) >= 48000) / 2
    sound = Sound(save_sound(hum.astype(np.float32), 48000, tmp_path / "hum.wav"))
    return str(write_frames(moving_blocks(20, (70, 34)) // 3, tmp_path / "in", "h264", 10, sound))


def test_finishing(shoehorn, ask, clip):
    finishing = dict.fromkeys(
        ("source_size", "match_brightness", "deflicker", "compare_source", "compare_controls"), True
    )
    job = shoehorn.run(ask(video=clip, start=1, fps=5, steps=1, **finishing))
    assert job.result["outputs"] == ["frames", "sound.wav", "comparison.mp4", "control_edge", "latents.safetensors"]
    assert (job.frames.shape, job.result["request"]["fit"]) == ((5, 34, 70, 3), "pad")
    assert any("9 frames become 5" in warning for warning in job.result["warnings"])
    source = list(open_footage(Path(clip), "").frames(range(10, 20, 2)))
    assert brightness(job.frames[0]) == pytest.approx(brightness(source[0]), abs=0.02)
    control, comparison = (open_footage(job.out / name, "") for name in ("control_edge", "comparison.mp4"))
    assert (len(control), control.size, len(comparison), comparison.size) == (5, (70, 34), 5, (3 * 48, 32))
    wave, rate = soundfile.read(job.out / "sound.wav")
    assert (len(wave) / rate, wave[: rate // 4].std()) == pytest.approx((1, 0.35), abs=0.04)


def test_nvidias_request_runs_unchanged(shoehorn, transfer, clip, tmp_path):
    (tmp_path / "prompt.txt").write_text(" a wet road \r\n", encoding="utf-8-sig")
    official = {
        "name": "rain",
        "video_path": "in/video.mp4",
        "prompt_path": "prompt.txt",
        "guidance": 0,
        "num_steps": 1,
    }
    official |= {"num_video_frames_per_chunk": 5, "num_conditional_frames": 2, "max_frames": 6, "sigma_max": "70"}
    official |= {
        "edge": {"control_weight": 0.5, "preset_edge_threshold": "low"},
        "depth": {"control_path": clip},
        "vis": None,
    }
    assert shoehorn.plan(official | {"resolution": "480"}).task.controls.chunk.width == 768
    job = shoehorn.run(official | {"checkpoint": str(transfer), "width": 64, "format": "h265"})
    request = job.result["request"]
    assert (request["model"], request["prompt"], request["seed"], request["overlap"]) == (
        TRANSFER,
        "a wet road",
        2025,
        2,
    )
    assert (request["controls"]["edge"]["weight"], request["controls"]["edge"]["threshold"]) == (0.5, "low")
    made = [open_footage(job.out / name, "") for name in ("video.mp4", "control_edge.mp4", "control_depth.mp4")]
    assert [(len(each), each.size, each.has_sound) for each in made] == [
        (6, (70, 34), True),
        *[(6, (70, 34), False)] * 2,
    ]
    assert 'These fields have no effect here: "sigma_max".' in job.result["warnings"]
    with pytest.raises(BadInput, match=r'"depth\.control_path" is an address'):
        shoehorn.plan(official | {"depth": {"control_path": "https://example.com/depth.mp4"}})
    assert shoehorn.plan(json.loads(json.dumps(request))).task.request.model_dump(mode="json") == request
    for field, words in (("guided_generation_mask", "cannot be honoured"), ("num_step", "unknown field")):
        with pytest.raises(BadInput, match=f'{words}.*"{field}"|"{field}".*{words}'):
            shoehorn.plan(official | {field: "mask.mp4"})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"video": "corrupt"}, r"Frame3\.png cannot be read as a picture"),
        ({"video": "mixed"}, r"Frame2\.png is 16x16, but Frame1\.png is 48x32"),
        ({"video": "nowhere.mp4"}, r"nowhere\.mp4 does not exist"),
        ({"controls": {"depth": {"video": "short"}}}, "short has 5 frames, but 源 frames has 14"),
        ({"controls": {"edge": {"mask": "black"}}}, "black is all black"),
        ({"controls": {"edge": {"weight": 2}}}, r"controls\.edge\.weight"),
        ({"controls": {"blur": {}}}, 'unknown field "blur"'),
        ({"controls": {}}, '"controls" is empty'),
        ({"controls": {"edge": {"weight": 0}}}, "weight of 0, so the source would be ignored"),
        ({"controls": {"depth": {"units": "mm"}}}, r'Give them as "controls\.depth\.video"'),
        ({"controls": {"edge": {"checkpoint": "./short"}}}, r"Cannot read .*short.config\.json"),
        ({"controls": {"vis": {}}, "style_frame": 1}, "both set the colours"),
        ({"style_frame": 14}, "has 14 frames"),
        ({"overlap": 9}, '"overlap" is 9'),
        ({"start": 5}, 'ends before the "start"'),
        ({"prompt": " "}, '"prompt" is empty'),
        ({"camera": {"fx": 1, "fy": 1, "cx": 0, "cy": 0, "distortion": [0]}}, "coefficients"),
        ({"guardrail": False}, "licence requires the guardrail"),
    ],
)
def test_bad_input(shoehorn, ask, tmp_path, fields, words):
    frames = moving_blocks(14)
    for name, content in {
        "corrupt": frames,
        "mixed": [frames[0], frames[0, :16, :16]],
        "short": frames[:5],
        "black": frames * 0,
    }.items():
        save_frames(tmp_path / name, content)
    (tmp_path / "corrupt/Frame3.png").write_bytes((tmp_path / "corrupt/Frame3.png").read_bytes()[:-60])
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(ask(**fields))


@pytest.mark.parametrize("name", ["header.mp4", "live.mkv", "raw.h264", "folder"])
def test_too_long_a_source_is_refused_before_it_is_decoded(shoehorn, ask, tmp_path, monkeypatch, name):
    """Thirty frames in three seconds."""
    if name == "folder":
        save_frames(tmp_path / name, moving_blocks(30))
    else:
        ffmpeg("-f", "lavfi", "-i", "testsrc=s=48x32:r=10:d=3", *["-live", 1] * ("live" in name), tmp_path / name)
        assert bool(decoding.open_stream(tmp_path / name).claimed_seconds) == ("header" in name)
    monkeypatch.setattr(timeline, "MAX_FRAMES", 20)
    monkeypatch.setattr(decoding, "COUNTED_TOGETHER", 4)
    with monkeypatch.context() as undecoded:
        undecoded.setattr("backends.media.footage._checked", None)
        for fields in ({}, {"max_frames": 21}, {"fps": 30, "end": 1}):
            with pytest.raises(BadInput, match="gives over 20 frames"):
                shoehorn.plan(ask(video=name, **fields))
    for fields in ({"max_frames": 20}, {"fps": 10, "start": 1}, {"fps": 20, "end": 1}):
        assert len(shoehorn.plan(ask(video=name, **fields)).task.controls.source.picks) == 20


@pytest.mark.parametrize(
    "pattern", ["vae/config.json", "tokenizer/chat_template.jinja", "transformer/*00002-of*", "scheduler/*.json"]
)
def test_a_missing_companion_file_is_named(shoehorn, ask, transfer, tmp_path, pattern):
    folder = shutil.copytree(transfer.parent, tmp_path / "copy") / "general"
    [missing] = folder.glob(pattern)
    missing.unlink()
    with pytest.raises(BadInput, match=missing.name):
        shoehorn.plan(ask(checkpoint=str(folder), recipe="diffusers"))


def test_the_guardrail_sees_the_prompt_and_every_frame_first(ask, tmp_path):
    double = GuardrailDouble()
    app = Shoehorn(tmp_path, guardrail=lambda: double)
    job = app.run(ask(steps=1), heard := Recorder())
    assert (double.texts, heard.previews) == (["a red car"], [])
    assert (job.frames[:, :4, :4] == 7).all()
    with pytest.raises(BadInput, match="bleeding"):
        app.run(ask(prompt="bleeding"))
    double.fault = "frames blocked"
    with pytest.raises(JobFailed, match="blocked frames 1 to 8"):
        app.run(ask(steps=1), out=tmp_path / "blocked")
    assert not [path for path in (tmp_path / "blocked").rglob("*") if path.suffix in (".rgb", ".png")]
    app.runner.engine.close()


def test_nvidias_weights_need_the_guardrail_and_fit_the_documented_budgets(pictures, tmp_path, monkeypatch):
    def planned(controls, budget):
        options = MemoryOptions(preset="8gb", budget_gib=budget)
        request = {"model": TRANSFER, "video": pictures["image"], "prompt": "a car", "width": 1280, "height": 704}
        task = prepare(
            parse_request(request | {"controls": {name: {} for name in controls}}, tmp_path), options, Home(tmp_path)
        )
        return plan_task(task, options, nominal_machine(options))

    assert planned(["edge"], 4).plan.phase("denoise").vram_bytes <= 4 * GIB
    job = planned(["edge", "vis", "depth", "seg"], 7)
    assert (job.plan.fits, job.plan.lossy) == (True, ())
    assert [download.revision for download in job.task.downloads[:3]] == [
        f"diffusers/{branch}" for branch in ("general", "controlnet/general/edge", "controlnet/general/blur")
    ]
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(BadInput, match="licence requires it"):
        job.require_runnable()


def test_full_size_shapes_give_the_published_parameter_counts():
    counts = [
        sum(torch.Size(shape).numel() for shape in kind().shapes().values())
        for kind in (TransformerConfig, ControlConfig, TextConfig)
    ]
    assert counts == [2_413_864_960, 471_255_040, 7_070_619_136]


def test_a_mask_drawn_on_a_clear_layer_applies_only_where_it_is_drawn(shoehorn, ask, tmp_path):
    layer = Image.new("RGBA", (48, 32))
    layer.paste("white", (0, 0, 24, 32))
    layer.save(tmp_path / "mask.png")
    request = ask(resolution="480P", controls={"edge": {"mask": "mask.png"}})
    mask = shoehorn.plan(request).task.controls.signals.masks["edge"].supplied
    assert next(mask.footage.frames(mask.picks))[0, :, 0].tolist() == [255] * 24 + [0] * 24
