"""Sound files: writing a song, drawing it, and reading a recording."""

import io
import os
import struct
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import BadInput
from backends.files import replacing
from backends.media.ffmpeg import ffmpeg_path
from backends.media.sound import Sound
from backends.media.tags import read_comment

BLOCK_SAMPLES = 1 << 18
PEAK_RATE = 8000
MAX_SONG_SECONDS = 3600
ENCODINGS: dict[str, dict[str, object]] = {
    ".flac": {"format": "FLAC", "subtype": "PCM_24"},
    ".wav": {"format": "WAV", "subtype": "PCM_24"},
    ".mp3": {"format": "MP3", "subtype": "MPEG_LAYER_III", "compression_level": 0.0, "bitrate_mode": "VARIABLE"},
}


class _Sink(io.FileIO):
    """Keeps a failed write's error until it is closed, since none can pass through libsndfile's callbacks."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data)
        try:
            while left and not self.failure:
                left = left[super().write(left) :]
        except OSError as error:
            self.failure = error
        return len(data)

    def __exit__(self, *_: object) -> None:
        self.close()
        if self.failure:
            raise self.failure


def save_sound(wave: NDArray[np.float32], rate: int, path: Path, title: str = "", comment: str = "") -> Path:
    """`wave` is [channels, samples] in -1..1, and the name's ending picks the format. The tags must be ASCII."""
    import soundfile  # It loads a native library, which a job without sound should not need.

    is_wav = path.suffix == ".wav"
    with replacing(path) as partial, _Sink(partial, "w+") as file:
        with soundfile.SoundFile(file, "w", rate, len(wave), **ENCODINGS[path.suffix]) as sound:
            if title:
                sound.title = title
            if comment and not is_wav:
                sound.comment = comment
            for start in range(0, wave.shape[1], BLOCK_SAMPLES):
                sound.write(wave[:, start : start + BLOCK_SAMPLES].T)
        if comment and is_wav:
            _append_wav_comment(file, comment)
    return path


def _append_wav_comment(file: _Sink, comment: str) -> None:
    """After the samples: libsndfile puts it before them, and writes a broken file if it is long."""
    text = comment.encode("ascii") + b"\0" * (2 - len(comment) % 2)
    file.seek(0, os.SEEK_END)
    file.write(struct.pack("<4sI4s4sI", b"LIST", len(text) + 12, b"INFO", b"ICMT", len(text)) + text)
    size = file.tell() - 8
    file.seek(4)
    file.write(struct.pack("<I", size))


def convert_sound(source: Path, target: Path) -> Path:
    """Writes a song that `save_sound` wrote again, with its tags, in the format of `target`'s ending."""
    import soundfile

    if target.suffix not in ENCODINGS:
        raise BadInput(f"{target.name} does not end in one of {', '.join(ENCODINGS)}. Choose one of those.")
    try:
        with source.open("rb") as file, soundfile.SoundFile(file) as sound:
            wave = sound.read(dtype="float32", always_2d=True).T.clip(-1, 1)
            rate = sound.samplerate
            title = sound.title
    except (OSError, soundfile.SoundFileError) as error:
        raise BadInput(f"{source} is missing or damaged. Make the song again.") from error
    return save_sound(wave, rate, target, title, read_comment(source) or "")


def read_mono(path: Path, rate: int, max_seconds: float) -> NDArray[np.float32]:
    """The mean of the channels of a sound or video file, for at most so long."""
    if not path.is_file():
        raise BadInput(f"{path} is not a file. Check the path.")
    reading = [ffmpeg_path(), "-nostdin", "-v", "error", *Sound(path, seconds=max_seconds).as_input(), "-map", "0:a:0"]
    mixing = ["-af", f"aresample={rate}:rematrix_maxval=1", "-ac", "1", "-f", "f32le", "-"]
    decoded = subprocess.run([*reading, *mixing], capture_output=True)
    samples = np.frombuffer(decoded.stdout, "<f4", len(decoded.stdout) // 4)
    if decoded.returncode or not len(samples) or not np.isfinite(samples).all():
        reason = "it has no sound track" if b"matches no streams" in decoded.stderr else "it is damaged, or not sound"
        raise BadInput(f"{path} cannot be played: {reason}. Give a WAV, FLAC, MP3, M4A or Ogg file.")
    return samples


def waveform_peaks(path: Path, count: int = 800) -> tuple[float, list[float]]:
    """A song's seconds, and its loudest sample in each of so many equal parts, where 1 is the loudest of all."""
    levels = np.abs(read_mono(path, PEAK_RATE, MAX_SONG_SECONDS))
    peaks = np.maximum.reduceat(levels, np.arange(count) * len(levels) // count)
    return len(levels) / PEAK_RATE, (peaks.astype(float) / (peaks.max() or 1)).round(3).tolist()
