"""The recording that a cover is made from, and the windows in which it is heard."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from backends.adapters.yue2.sheetsage.config import SAMPLE_RATE, WINDOW_SECONDS
from backends.errors import BadInput
from backends.files import fingerprint
from backends.media.audio import read_mono

MIN_SECONDS = 2
MAX_MINUTES = 10
SILENCE = 10 ** (-60 / 20)
"""No sample is louder than this in a silent recording."""
STRIDE_SECONDS = 100
"""Between the starts of windows. Each but the last also leaves this much of its end to the next."""


@dataclass(frozen=True)
class Window:
    """A part of the recording that is heard at once."""

    start: float
    stop: float
    """It is written down up to here. Both are seconds of the recording."""


@dataclass(frozen=True)
class Recording:
    """Decoded at the model's rate."""

    samples: NDArray[np.float32]
    """One channel."""
    key: str
    """Of the samples, so that a copy of the file is not transcribed again."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    def windows(self) -> list[Window]:
        """They overlap, and the last one ends with the recording."""
        last_start = max(0.0, self.seconds - WINDOW_SECONDS)
        starts = np.arange(0, last_start, STRIDE_SECONDS).tolist()
        earlier = [Window(start, start + WINDOW_SECONDS - STRIDE_SECONDS) for start in starts]
        return [*earlier, Window(last_start, self.seconds)]

    def heard_in(self, window: Window) -> NDArray[np.float32]:
        """A whole window's samples."""
        count = WINDOW_SECONDS * SAMPLE_RATE
        samples = self.samples[round(window.start * SAMPLE_RATE) :][:count]
        return np.pad(samples, (0, count - len(samples)))


def open_recording(path: Path) -> Recording:
    """Decodes all of it, and refuses one that cannot be transcribed."""
    try:
        if not path.is_file():
            raise BadInput(f'{path} is not a file. Correct the field "cover".')
        return _decode(path, fingerprint([path]))
    except BadInput as error:
        raise BadInput(str(error), field="cover") from error


@lru_cache(maxsize=1)
def _decode(path: Path, _fingerprint: str) -> Recording:
    samples = read_mono(path, SAMPLE_RATE, 60 * MAX_MINUTES + 1)
    if len(samples) > 60 * MAX_MINUTES * SAMPLE_RATE:
        raise BadInput(f'{path} is over the limit of {MAX_MINUTES} minutes for "cover". Cut it to one song.')
    if len(samples) < MIN_SECONDS * SAMPLE_RATE:
        raise BadInput(f'{path} is under {MIN_SECONDS} seconds long. Give "cover" at least a few bars.')
    if np.abs(samples).max() < SILENCE:
        raise BadInput(f'{path} is silent. Give "cover" a recording of music.')
    return Recording(samples, hashlib.sha256(samples.data).hexdigest())
