"""Sound files."""

import io
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.files import replacing

BLOCK_SAMPLES = 1 << 18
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
