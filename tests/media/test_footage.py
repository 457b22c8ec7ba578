"""Footage as cameras and editors leave it, and the corrections that are made to it."""

import random
from pathlib import Path

import cv2
import numpy as np
import pytest

from backends.errors import BadInput
from backends.media.corrections import Deflicker, Undistorter, brightness, with_brightness
from backends.media.footage import Footage, open_footage
from backends.media.framing import Framing
from backends.media.video import write_frames
from backends.media.video_input import end_frames
from tests.support.media import ffmpeg
from tests.support.transfer import moving_blocks, save_frames


def numbers(footage, picks):
    return [round(frame.mean() / 8) for frame in footage.frames(picks)]


@pytest.fixture
def counting(tmp_path):
    """Thirty frames in three seconds, each of a grey that gives its number."""
    return write_frames([np.full((32, 64, 3), 8 * index, np.uint8) for index in range(30)], tmp_path, "h264", 10)


def test_trimming_and_resampling_pick_the_frames_on_show(counting, tmp_path):
    footage = open_footage(counting, "video")
    assert (len(footage), footage.rate, footage.has_sound) == (30, pytest.approx(10), False)
    assert numbers(footage, footage.resampled(5, 1, 2)) == [10, 12, 14, 16, 18]
    assert numbers(footage, footage.resampled(20, 2.8, None)) == [28, 28, 29, 29]
    gaps = ffmpeg("-i", counting, "-vf", "select='not(between(n,5,14))'", "-fps_mode", "vfr", tmp_path / "变 rate.MKV")
    footage = open_footage(gaps, "video")
    assert numbers(footage, footage.resampled(10, 0, None)) == [0, 1, 2, 3, *[4] * 11, *range(15, 30)]


def test_a_steady_rate_keeps_every_frame_however_its_times_were_rounded():
    chance = random.Random(0)
    for _ in range(200):
        fps, count, start = chance.choice([10, 16, 24, 25, 30, 60]), chance.randint(1, 400), chance.uniform(0, 2)
        rate = fps / chance.choice([1, 1.001])
        footage = Footage(Path(), (2, 2), times=tuple(round(start + index / rate, 3) for index in range(count + 1)))
        assert footage.resampled(fps, 0, None) == list(range(count))


def test_rotation_tags_and_wide_pixels_are_honoured(tmp_path):
    frames = moving_blocks(2, (64, 32))
    plain = write_frames(frames, tmp_path, "h264", 10)
    turned = open_footage(ffmpeg("-display_rotation", 90, "-i", plain, "-c", "copy", tmp_path / "phone.MOV"), "video")
    assert turned.size == (32, 64)
    assert np.abs(next(turned.frames([0])).astype(int) - np.rot90(frames[0])).mean() < 8
    assert open_footage(ffmpeg("-i", plain, "-vf", "setsar=3/2", tmp_path / "wide.mp4"), "video").size == (96, 32)


def test_frames_sort_naturally_and_other_files_are_ignored(tmp_path):
    folder = Path(save_frames(tmp_path / "frames", [np.full((4, 4, 3), 8 * index, np.uint8) for index in range(12)]))
    (folder / "Frame2.png").rename(folder / "frame2.PNG")
    for name in ("._Frame1.png", "Thumbs.db"):
        (folder / name).write_text("not a picture")
    footage = open_footage(folder, "video")
    assert numbers(footage, footage.resampled(16, 0, None)) == list(range(12))


def test_what_is_no_footage_is_refused_with_its_cause(counting, tmp_path):
    with pytest.raises(BadInput, match=r"no pictures.*such as video\.mp4"):
        open_footage(counting.parent, "video")
    with pytest.raises(BadInput, match=r"\(it is sound, "):
        open_footage(ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", tmp_path / "song.flac"), "video")
    folder = Path(save_frames(tmp_path / "frames", moving_blocks(2)))
    cv2.imwrite(str(folder / "Frame1.jpg"), moving_blocks(1)[0])
    with pytest.raises(BadInput, match=r"both Frame1\.jpg and Frame1\.png"):
        open_footage(folder, "video")


def test_damaged_videos_are_refused_by_name(tmp_path):
    whole = write_frames(np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8), tmp_path, "h264", 10)
    raw = whole.read_bytes()
    sizes = [ffmpeg("-i", whole, "-s", size, tmp_path / f"{size}.ts").read_bytes() for size in ("64x64", "32x32")]
    cases = {
        "cut.mp4": raw[: len(raw) // 2],
        "holed.mp4": raw[: len(raw) // 2] + bytes(4000) + raw[len(raw) // 2 + 4000 :],
    }
    cases |= {"joined.ts": b"".join(sizes), "empty.mp4": b"", "list.mp4": b"ffconcat version 1.0\nfile video.mp4\n"}
    for name, content in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(BadInput, match=name):
            open_footage(tmp_path / name, "video")
    with pytest.raises(BadInput, match="is damaged"):
        end_frames(tmp_path / "cut.mp4", 5, "last", "video")


def test_framing_never_stretches():
    chance = random.Random(0)
    for _ in range(60):
        source, size = (
            (chance.randint(90, 300), chance.randint(90, 300)),
            (16 * chance.randint(5, 12), 16 * chance.randint(5, 12)),
        )
        framing, frame = Framing(source, size, pads=chance.random() < 0.5), np.zeros((*source[::-1], 3), np.uint8)
        cv2.circle(frame, (source[0] // 2, source[1] // 2), 14, (255, 255, 255), -1)
        entered = framing.enter(frame)
        shown, back = (framing.leave(entered, at_source_scale) for at_source_scale in (False, True))
        assert entered.shape[1::-1] == shown.shape[1::-1] == size
        assert not framing.pads or back.shape == frame.shape
        for picture, diameter in ((shown, 29 * framing.scaled[0] / source[0]), (back, 29)):
            assert cv2.boundingRect((picture[..., 0] > 127) * np.uint8(1))[2:] == pytest.approx(
                (diameter,) * 2, abs=3.5
            )


@pytest.mark.parametrize("is_fisheye", [False, True])
def test_undistortion_puts_a_point_where_a_pinhole_would(is_fisheye):
    radius = 0.5
    bent = np.arctan(radius) * (1 - 0.3 * np.arctan(radius) ** 2) if is_fisheye else radius * (1 - 0.3 * radius**2)
    frame = cv2.circle(np.zeros((200, 400, 3), np.uint8), (round(200 + 300 * bent), 100), 2, (255, 255, 255), -1)
    rows, columns = Undistorter((400, 200), (300, 300, 200, 100), [-0.3, 0, 0, 0], is_fisheye)(frame)[..., 0].nonzero()
    assert (columns.mean(), rows.mean()) == pytest.approx((350, 100), abs=1)


@pytest.mark.parametrize("target", [0.2, 0.45, 0.7])
def test_brightness_is_reached(target):
    assert brightness(with_brightness(moving_blocks(1)[0] // 2 + 20, target)) == pytest.approx(target, abs=0.01)


def test_deflicker_follows_motion_and_stops_at_a_cut():
    source = np.stack([cv2.GaussianBlur(frame, (0, 0), 2) for frame in moving_blocks(24, (96, 64))[::2] // 2 + 60])
    flickering, deflicker = source + np.tile(np.uint8([0, 24]), 6)[:, None, None, None], Deflicker()
    steady = np.stack([deflicker(frame, original) for frame, original in zip(flickering, source, strict=True)])
    assert np.abs(steady[4:] - (source[4:] + 12.0)).mean() < 6
    other = 255 - source[0] // 8
    assert np.abs(deflicker(other, other).astype(int) - other).mean() < 1
