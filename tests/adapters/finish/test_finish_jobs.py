"""Finishing as jobs: of a clip on disk, and after a video model."""

import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from backends.adapters import parse_request
from backends.adapters.contract import Context, Result
from backends.adapters.finish import ADAPTER
from backends.adapters.video.finishing.rife_config import RIFE
from backends.adapters.video.finishing.upscaler_config import REALESRGAN
from backends.errors import BadInput, Cancelled, JobFailed
from backends.media.audio import read_mono
from backends.media.footage import open_footage
from backends.media.sound import Sound
from tests.support.finishing import pan, psnr, save_clip, weight_file
from tests.support.jobs import Recorder
from tests.support.media import ffmpeg

RATE = 8000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("finishing")


@pytest.fixture(scope="module")
def clip(folder):
    return save_clip(pan(8), folder / "pan")


@pytest.fixture(scope="module")
def networks(folder):
    return {"interpolator": weight_file("rife 4.15.lite", folder), "upscaler": weight_file("compact x3", folder)}


@pytest.fixture(scope="module")
def tune(folder):
    """Silent for a second, and then a tone for two."""
    return ffmpeg("-f", "lavfi", "-i", "aevalsrc='0.5*sin(2000*t)*gte(t,1)':d=3", folder / "曲 1.FLAC")


def finishing(video, video_format="png", **finish):
    return {"model": "finish", "video": str(video), "format": video_format, "finish": finish}


def prepared(request, folder, find=lambda _: None, can_fetch=True):
    context = Context(folder, "none", find, can_fetch=lambda _: can_fetch)
    return ADAPTER.prepare(parse_request(request, folder), context)


def loudness(path, start, stop):
    return np.abs(read_mono(path, RATE, 60)[int(start * RATE) : int(stop * RATE)]).max()


def test_optical_flow_beats_a_cross_fade_by_6_db_on_a_pan(shoehorn, clip):
    frames = shoehorn.run(finishing(clip, fps=32, interpolator="flow")).frames
    truth = pan(15, step=2)
    assert len(frames) == 16
    assert np.array_equal(frames[::2], pan(8))
    assert np.array_equal(frames[-1], frames[-2])
    faded = (truth[:-1:2].astype(float) + truth[2::2]) / 2
    assert psnr(frames[1:-1:2], truth[1::2]) > psnr(faded, truth[1::2]) + 6


@pytest.mark.parametrize(("fps", "step"), [(24, 4), (12, 8), (8, 12)])
def test_any_rate_keeps_the_length_and_the_speed(shoehorn, tmp_path, fps, step):
    frames = shoehorn.run(finishing(save_clip(pan(8, step=6), tmp_path), fps=fps)).frames
    assert len(frames) == fps / 2
    assert psnr(frames[:-1], pan(len(frames) - 1, step)) > 35


@pytest.mark.parametrize("interpolator", ["flow", "rife"])
def test_no_frame_is_made_across_a_cut(shoehorn, tmp_path, networks, interpolator):
    scenes = np.concatenate([pan(4), pan(4, seed=1)])
    method = "flow" if interpolator == "flow" else networks["interpolator"]
    job = shoehorn.run(finishing(save_clip(scenes, tmp_path), fps=48, interpolator=method))
    assert job.result["held_at_cuts"] == [4]
    frames = job.frames
    assert np.array_equal(frames[::3], scenes)
    is_held = [np.array_equal(frames[index + 1], frames[index]) for index in range(20)]
    assert np.flatnonzero(is_held).tolist() == [9, 10]


def test_a_video_models_finish_is_that_of_its_clip(shoehorn, networks):
    clip = {"model": "starter", "prompt": "a red circle", "frames": 5, "steps": 1, "seed": 1, "format": "png"}
    finish = {"fps": 40, "height": 96, "upscaler": networks["upscaler"]}
    whole = shoehorn.run(clip | {"finish": finish})
    assert [phase["name"] for phase in whole.result["plan"]["phases"]][-3:] == ["decode", "upscale", "interpolate"]
    assert "The starter downloads nothing" in " ".join(whole.result["warnings"])
    assert np.array_equal(whole.frames, shoehorn.run(finishing(shoehorn.run(clip).out / "frames", **finish)).frames)


def test_a_films_own_cut_is_held_though_both_shots_look_alike(shoehorn):
    film = {"model": "starter", "prompt": "a red circle", "frames": 5, "steps": 1, "fps": 8, "format": "png"}
    shots = [{"seed": 1}, {"seed": 1, "cut": True}]
    job = shoehorn.run(film | {"shots": shots, "finish": {"fps": 16, "height": 32}})
    assert 5 in job.result["held_at_cuts"]
    assert job.frames.shape == (20, 32, 32, 3)
    assert np.array_equal(job.frames[9], job.frames[8])


def test_lanczos_is_pillows_and_a_picture_stays_a_picture(shoehorn, clip):
    job = shoehorn.run(finishing(clip / "00000.png", "h264", height=151, upscaler="Lanczos"))
    assert job.result["outputs"][0] == "image.png"
    assert np.array_equal(job.frames[0], Image.fromarray(pan(1)[0]).resize((226, 151), Image.Resampling.LANCZOS))


def test_the_smallest_budget_changes_no_frame(shoehorn, tmp_path):
    request = finishing(
        save_clip(pan(1, size=(24, 64)), tmp_path), height=128, upscaler=weight_file("esrgan x2", tmp_path)
    )
    whole = shoehorn.run(request)
    tiled = shoehorn.run(request, tight_phase="upscale")
    assert tiled.phase("upscale")["settings"]["tile_rows"] < whole.phase("upscale")["settings"]["tile_rows"] == 64
    assert whole.frames.std() > 10
    assert np.abs(tiled.frames.astype(int) - whole.frames).max() <= 1


@pytest.mark.parametrize("stopped_in", ["upscale", "interpolate", "loop"])
def test_an_interrupted_job_makes_no_saved_frame_again(shoehorn, clip, networks, tmp_path, stopped_in):
    request = finishing(clip, fps=24, height=96, loop=True, upscaler=networks["upscaler"], interpolator="flow")

    def stop(progress):
        if progress.phase == stopped_in and progress.detail.startswith("frame 6 "):
            raise Cancelled

    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(stop), tmp_path / "out")
    resumed = shoehorn.run(request, listener := Recorder(), tmp_path / "out")
    first = next(each for each in listener.heard if each.detail.startswith("frame"))
    assert (first.phase, first.detail.split()[1]) == (stopped_in, "1" if stopped_in == "loop" else "6")
    assert np.array_equal(resumed.frames, shoehorn.run(request).frames)


def test_a_faded_loop_has_no_jump_where_it_starts_again(shoehorn, tmp_path):
    greys = np.broadcast_to(np.arange(0, 160, 10, dtype=np.uint8)[:, None, None, None], (16, 16, 16, 3)).copy()
    levels = shoehorn.run(finishing(save_clip(greys, tmp_path), loop=True)).frames[:, 0, 0, 0]
    assert levels.tolist() == [40, 50, 60, 70, 80, 90, 100, 110, 96, 82, 68, 54]


def test_a_video_file_bounces_without_its_sound(shoehorn, tmp_path, tune):
    video = save_clip(pan(5), tmp_path, "h264", sound=Sound(tune, 1, 5 / 16))
    source = np.stack(list(open_footage(video, "video").frames(range(5))))
    job = shoehorn.run(finishing(video, loop=True, loop_style="bounce"))
    assert np.array_equal(job.frames, source[[0, 1, 2, 3, 4, 3, 2, 1]])
    assert job.result["outputs"] == ["frames"]
    assert "leaves out the clip's own sound" in " ".join(job.result["warnings"])


def test_a_soundtrack_is_trimmed_and_faded(shoehorn, clip, tune):
    request = finishing(clip, "h264", audio=tune, audio_start=0.75, audio_fade=0.5) | {"fps": 8}
    video = shoehorn.run(request).out / "video.mp4"
    assert len(read_mono(video, RATE, 60)) == pytest.approx(RATE, rel=0.05)
    assert loudness(video, 0, 0.2) < 0.02
    assert loudness(video, 0.3, 0.5) > 0.45
    assert loudness(video, 0.95, 1) < 0.08


def test_a_short_soundtrack_is_followed_by_silence_and_said(shoehorn, clip, tune):
    job = shoehorn.run(finishing(clip, audio=tune, audio_start=2.5) | {"fps": 8})
    assert job.result["outputs"] == ["frames", "sound.wav"]
    assert len(read_mono(job.out / "sound.wav", RATE, 60)) == RATE
    assert loudness(job.out / "sound.wav", 0.55, 1) == 0
    assert "ends after 0.5 s" in " ".join(job.result["warnings"])


def test_a_broadcast_clip_keeps_its_rate_and_its_sound_through_every_step(shoehorn, clip, tune, tmp_path):
    sound = ("-ss", 1, "-i", tune, "-t", 0.267, "-c:a", "flac")
    video = ffmpeg("-r", "30000/1001", "-i", clip / "%05d.png", *sound, tmp_path / "My clip.MKV")
    assert prepared(finishing(video, height=32), tmp_path).media.fps == pytest.approx(30000 / 1001, abs=1e-9)
    job = shoehorn.run(finishing(video, "h264", height=101, fps=59.94))
    made = open_footage(job.out / "video.mp4", "video")
    assert (made.size, len(made), round(made.rate, 2)) == ((152, 102), 16, 59.94)
    assert loudness(made.path, 0, 0.25) > 0.45


def test_a_varying_rate_is_followed_by_time(shoehorn, clip, tmp_path):
    gap = ("-vf", r"select=not(between(n\,2\,3))", "-fps_mode", "vfr", "-c:v", "ffv1", "-pix_fmt", "bgr0")
    video = ffmpeg("-r", 10, "-i", clip / "%05d.png", *gap, tmp_path / "phone.mkv")
    assert psnr(shoehorn.run(finishing(video, fps=10)).frames, pan(8)) > 35
    task = prepared(finishing(video, height=32), tmp_path)
    assert task.media.seconds == pytest.approx(0.8, abs=0.05)
    assert "varies" in task.notices[0]


def test_our_own_folder_of_frames_tells_its_rate(shoehorn, clip, tmp_path):
    assert "taken to be 16" in prepared(finishing(clip, height=32), tmp_path).notices[0]
    halved = shoehorn.run(finishing(clip, fps=8))
    task = prepared(finishing(halved.out / "frames", height=32), tmp_path)
    assert (task.media.fps, task.notices) == (8, [])


def test_the_learned_methods_are_the_default_where_they_can_be_had(clip, networks, tmp_path):
    def chosen(task):
        return task.request.finish.interpolator, task.request.finish.upscaler

    request = finishing(clip, fps=32, height=128) | {"fps": 16}
    online = prepared(request, tmp_path)
    assert chosen(online) == ("rife", "realesrgan")
    assert {each: each.is_optional for each in online.downloads} == {RIFE: True, REALESRGAN: True}
    on_disk = prepared(request, tmp_path, {RIFE: networks["interpolator"], REALESRGAN: networks["upscaler"]}.get, False)
    assert (chosen(on_disk), on_disk.downloads) == (("rife", "realesrgan"), [])
    offline = prepared(request, tmp_path, can_fetch=False)
    assert (chosen(offline), offline.downloads, len(offline.notices)) == (("flow", "lanczos"), [], 2)
    named = prepared(finishing(clip, fps=32, interpolator="rife"), tmp_path, can_fetch=False)
    assert [each.is_optional for each in named.downloads] == [False]
    assert prepared(finishing(clip, fps=8, height=32), tmp_path).downloads == []


def test_a_default_that_cannot_be_fetched_gives_way_to_the_plain_method(shoehorn, clip, monkeypatch):
    def unreachable(downloads, listener):
        raise JobFailed("No network.")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("backends.store.hub.fetch", unreachable)
    result = shoehorn.run(finishing(clip, fps=32, height=96)).result
    assert [result["request"]["finish"][name] for name in ("interpolator", "upscaler")] == ["flow", "lanczos"]
    assert sum("cannot be downloaded" in warning for warning in result["warnings"]) == 2
    with pytest.raises(JobFailed, match="No network"):
        shoehorn.run(finishing(clip, height=96, upscaler="realesrgan"))


def test_memory_does_not_grow_with_length(shoehorn, tmp_path):
    def peak_bytes(frames):
        still = save_clip((pan(1, size=(256, 192))[0] for _ in range(frames)), tmp_path / str(frames), "h264")
        tracemalloc.start()
        shoehorn.run(finishing(still, fps=8, height=128, loop=True))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    short, long = peak_bytes(40), peak_bytes(140)
    assert long - short < 0.7 * 50 * 170 * 128 * 3


@pytest.mark.parametrize(
    ("finish", "order"),
    [
        ({"fps": 32, "height": 128, "loop": True}, ["upscale", "interpolate", "loop"]),
        ({"fps": 32, "height": 128, "loop": True, "upscaler": "lanczos"}, ["interpolate", "loop", "upscale"]),
        ({"fps": 12, "height": 128}, ["interpolate", "upscale", "export"]),
        ({"fps": 32, "height": 32}, ["upscale", "interpolate"]),
    ],
)
def test_a_network_upscales_the_fewest_frames_and_other_steps_get_small_ones(clip, tmp_path, finish, order):
    assert [each.name for each in prepared(finishing(clip, **finish), tmp_path).demands("none", "float16")] == order


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        ({}, "nothing to do"),
        ({"fps": 32, "interpolator": "rive"}, 'Did you mean "rife"'),
        ({"fps": 32, "interpolator": "gone.pth"}, 'is not a file. Correct the field "finish.interpolator"'),
        ({"height": 128, "upscaler": "notes.txt"}, "notes.txt"),
        ({"height": 5000}, "at most 4320"),
        ({"audio": "notes.txt"}, '"finish.audio": it is damaged, or not sound'),
        ({"audio": "tune.flac", "audio_start": 9}, "ends before 9 s"),
        ({"fps": 4, "loop": True}, "A loop needs 4 frames"),
    ],
)
def test_bad_input_is_refused_when_the_job_is_planned(clip, tune, tmp_path, finish, message):
    (tmp_path / "notes.txt").write_text("Not what it should be. " * 9)
    shutil.copy(tune, tmp_path / "tune.flac")
    with pytest.raises(BadInput, match=message):
        prepared(finishing(clip, **finish), tmp_path)


def test_what_is_ignored_is_said(clip, tmp_path):
    task = prepared(finishing(clip, fps=16, height=64, audio_start=2) | {"fps": 16}, tmp_path)
    assert task.notices == [
        '"finish.audio_start" does nothing without "finish.audio".',
        "The clip already has 16 frames a second.",
        "The clip is already 64 pixels high.",
    ]


@pytest.mark.parametrize(
    ("made", "kind", "finish"),
    [
        ({"width": 832, "height": 480, "fps": 16}, "video", {"fps": 32, "height": 1080}),
        ({"width": 480, "height": 832, "fps": 30}, "video", {"height": 1872}),
        ({"width": 1024, "height": 1024, "fps": 16}, "image", {"height": 2048}),
        (
            {"model": "starter", "width": 64, "height": 64, "fps": 16},
            "video",
            {"fps": 32, "height": 256, "interpolator": "flow", "upscaler": "lanczos"},
        ),
    ],
)
def test_the_follow_up_proposes_what_the_result_lacks(clip, made, kind, finish):
    finish_it, use_as_soundtrack = (each.request(Result(made, clip, kind, "")) for each in ADAPTER.follow_ups)
    assert finish_it == {"model": "finish", "video": str(clip), "finish": finish}
    assert use_as_soundtrack is None
