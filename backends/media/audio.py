"""Sound files."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from backends.files import replacing


def save_wav(wave: NDArray[np.float32], rate: int, path: Path) -> Path:
    """`wave` is [channels, samples] in -1..1."""
    import soundfile  # It loads a native library, which a job without sound should not need.

    with replacing(path) as partial, partial.open("wb") as file:
        soundfile.write(file, wave.T, rate, format="WAV", subtype="PCM_24")
    return path
