"""A file is whole or absent after a power cut, a full disk or a rename that Windows refuses."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from backends import files
from backends.errors import JobFailed
from backends.media.audio import save_sound
from backends.media.video import Sound, extract_sound, write_frames
from tests.support.processes import needs_symlinks

FRAMES = np.zeros((3, 16, 16, 3), np.uint8)
WAVE = np.random.default_rng(0).uniform(-1, 1, (2, 4800)).astype(np.float32)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot flush a folder")
@pytest.mark.parametrize("video_format", ["h264", "png"])
def test_bytes_reach_the_disk_before_their_name_and_the_name_after(tmp_path, monkeypatch, video_format):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("rename") or replace(*paths))
    path = write_frames(FRAMES, tmp_path / "new", video_format, 16)
    at = events.index("rename")
    assert {each.stat().st_ino for each in (tmp_path, path, *path.glob("*"))} <= set(events[:at])
    assert events[at + 1 :] == [path.parent.stat().st_ino]


@pytest.mark.parametrize("video_format", [None, "png"])
def test_a_rename_is_tried_again_while_windows_has_the_file_open(tmp_path, monkeypatch, video_format):
    in_use, replace, refusals = PermissionError(13, "Access is denied"), os.replace, []
    in_use.winerror = 5

    def refusing(source, target):
        if not target.name.startswith(".") and refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(files, "RENAME_PAUSES", (0, 0, 0))
    refusals += [in_use] * 3
    path = write_frames(FRAMES[:1], tmp_path, video_format, 16)
    before = {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")}
    refusals += [in_use] * 4
    with pytest.raises(PermissionError, match=f"Another program has it open.*{path.name}"):
        write_frames(FRAMES[:1] + 9, tmp_path, video_format, 16)
    assert {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")} == before


WRITERS = {
    "result.json": lambda out: files.write_json(out / "result.json", {}),
    "image.png": lambda out: write_frames(FRAMES[:1], out, None, 16),
    "video.mp4": lambda out: write_frames(FRAMES, out, "h264", 16),
    "frames": lambda out: write_frames(FRAMES, out, "png", 16),
    "sound.wav": lambda out: extract_sound(Sound(save_sound(WAVE, 48000, out.parent / "in.wav")), out / "sound.wav"),
} | {name: lambda out, name=name: save_sound(WAVE, 48000, out / name) for name in ("a.flac", "a.wav", "a.mp3")}


@needs_symlinks
@pytest.mark.skipif(not Path("/dev/full").is_char_device(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, monkeypatch, name):
    out, hidden_beside = tmp_path / "out", files.hidden_beside
    out.mkdir()

    def full(path):
        if path.is_relative_to(out):
            path.symlink_to("/dev/full")
        return path

    monkeypatch.setattr(files, "hidden_beside", lambda path: full(hidden_beside(path)))
    monkeypatch.setattr("backends.media.video.make_folder", lambda path: path.mkdir() or full(path / "00001.png"))
    with pytest.raises(JobFailed, match=re.escape(f"disk is full, so {out / name} could not")):
        WRITERS[name](out)
    assert not any(out.iterdir())
