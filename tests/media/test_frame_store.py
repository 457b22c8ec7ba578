"""Frames pass between steps without loss, and an interrupted store goes on from its last whole frame."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from backends.errors import Cancelled, PlanOutdated
from backends.media import video
from backends.media.audio import save_sound
from backends.media.footage import open_footage
from backends.media.frame_store import FrameStore
from backends.media.images import is_whole_png, write_quick_png
from backends.media.sound import Sound, extract_sound
from backends.media.tags import read_comment

FRAMES = np.random.default_rng(0).integers(0, 256, (12, 18, 26, 3), np.uint8)


@pytest.fixture
def store(tmp_path):
    filled = FrameStore(tmp_path / "场景 1")
    filled.fill(lambda done: FRAMES[done:])
    return filled


def test_frames_come_back_as_they_went_in_and_in_any_order(store):
    assert store.is_complete
    assert len(store) == 12
    assert np.array_equal(list(store.frames()), FRAMES)
    assert np.array_equal(list(store.frames([7, 0, 7])), FRAMES[[7, 0, 7]])


def test_an_interrupted_store_asks_only_for_what_is_not_whole(tmp_path):
    store = FrameStore(tmp_path / "store")

    def interrupted(done):
        yield from FRAMES[done:7]
        raise Cancelled

    with pytest.raises(Cancelled):
        store.fill(interrupted)
    assert not store.is_complete
    assert len(store) == 7
    torn = store.folder / "00005.png"
    torn.write_bytes(torn.read_bytes()[:-20])
    asked = []
    store.fill(lambda done: asked.append(done) or FRAMES[done:])
    store.fill(lambda done: asked.append(done))
    assert asked == [5]
    assert np.array_equal(list(store.frames()), FRAMES)


@pytest.mark.parametrize("left", [None, 0, 200])
def test_a_lost_frame_is_made_again(store, left):
    path = store.folder / "00004.png"
    path.unlink() if left is None else path.write_bytes(path.read_bytes()[:left])
    with pytest.raises(PlanOutdated):
        store.frame(4)
    assert not store.is_complete
    assert len(store) == 4


def test_large_pngs_keep_their_pixels_and_their_comment(store, tmp_path, monkeypatch):
    monkeypatch.setattr(video, "LARGE_FRAME_PIXELS", 0)
    folder = video.write_frames(store.frames(), tmp_path, "png", 16, comment='{"a": 1}')
    assert np.array_equal(list(open_footage(folder, "video").frames(range(12))), FRAMES)
    assert read_comment(folder / "00011.png") == '{"a": 1}'


def test_a_sound_is_cut_faded_and_padded(tmp_path):
    tone = save_sound(np.full((2, 8000), 0.5, np.float32), 8000, tmp_path / "tone.flac")
    sound = Sound(tone, seconds=0.5, fade_in=0.1, fade_out=0.2, padded_to=0.75)
    wave = soundfile.read(extract_sound(sound, tmp_path / "sound.wav"))[0][:, 0]
    assert len(wave) == 6000
    assert wave[[400, 1600, 3200, 5000]] == pytest.approx([0.25, 0.5, 0.25, 0], abs=0.01)


def test_a_broadcast_rate_is_kept_exactly(store, tmp_path):
    path = video.write_frames(store.frames(), tmp_path, "h264", 30000 / 1001)
    assert open_footage(path, "video").rate == pytest.approx(30000 / 1001, rel=1e-9)


@pytest.mark.parametrize("shape", [(1, 1, 3), (64, 5, 3), (131, 67, 3)])
def test_a_quick_png_is_read_back_by_pillow(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)[:, ::-1]
    write_quick_png(pixels, tmp_path / "a.png", "a comment")
    assert is_whole_png(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as picture:
        assert np.array_equal(picture, pixels)
        assert picture.text == {"Comment": "a comment"}
