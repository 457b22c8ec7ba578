"""Reading a recording, drawing a song, and writing it in another format."""

import numpy as np
import pytest
import soundfile

from backends.media.audio import convert_sound, read_mono, save_sound, waveform_peaks
from backends.media.tags import read_comment


def tone(rate, seconds=1):
    return np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate).astype(np.float32)


def test_a_recording_is_the_mean_of_its_channels_at_the_rate_asked_for(tmp_path):
    path = save_sound(np.stack([0.8 * tone(44100), 0.2 * tone(44100)]), 44100, tmp_path / "我的 歌.flac")
    assert read_mono(path, 24000, 10)[100:-100] == pytest.approx(0.5 * tone(24000)[100:-100], abs=1e-3)
    assert len(read_mono(path, 24000, 0.5)) == 12000


def test_the_waveform_follows_the_loudness(tmp_path):
    wave = np.concatenate([0.5 * tone(48000), 0 * tone(48000), 0.25 * tone(48000)])
    seconds, peaks = waveform_peaks(save_sound(wave[None], 48000, tmp_path / "a.wav"), 9)
    assert (seconds, peaks[1::3]) == (3, pytest.approx([1, 0, 0.5], abs=0.02))


def test_another_format_keeps_the_samples_and_the_tags(tmp_path):
    wave, comment = np.stack([0.5 * tone(48000)] * 2), '{"a": "' + "x" * 5000 + '"}'
    source = save_sound(wave, 48000, tmp_path / "a.wav", "song", comment)
    with soundfile.SoundFile(convert_sound(source, tmp_path / "a.flac")) as sound:
        assert (sound.format, sound.title) == ("FLAC", "song")
        assert np.abs(sound.read().T - wave).max() < 1e-6
    assert read_comment(convert_sound(source, tmp_path / "a.mp3")) == comment
