"""Several clips' sound, end to end and in step with their frames."""

import subprocess
import wave
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from backends.files import replacing
from backends.media.ffmpeg import check_written, ffmpeg_path
from backends.media.sound import Sound

RATE = 48_000
CHANNELS = 2
SAMPLE_BYTES = 2
FADE_SECONDS = 0.005
"""On each side of a join, where two unrelated waves would click."""


def join_sounds(parts: Sequence[tuple[Sound | None, float]], path: Path) -> Path:
    """Writes a WAV file in which each part, or silence for None, lasts exactly its seconds."""
    seconds_so_far = 0.0
    with replacing(path) as partial, wave.open(str(partial), "wb") as joined:
        joined.setparams((CHANNELS, SAMPLE_BYTES, RATE, 0, "NONE", ""))
        for sound, seconds in parts:
            seconds_so_far += seconds
            samples = round(seconds_so_far * RATE) - joined.tell()
            size = samples * CHANNELS * SAMPLE_BYTES
            decoded = _decoded(sound, seconds, path) if sound else b""
            joined.writeframes(decoded[:size].ljust(size, b"\0"))
    return path


def _decoded(sound: Sound, seconds: float, path: Path) -> bytes:
    faded = replace(sound, seconds=seconds, fade_in=FADE_SECONDS, fade_out=FADE_SECONDS)
    output = ("-map", "0:a:0", *faded.as_filter(), "-ar", str(RATE), "-ac", str(CHANNELS), "-f", "s16le", "-")
    done = subprocess.run([ffmpeg_path(), "-nostdin", "-v", "error", *faded.as_input(), *output], capture_output=True)
    check_written(path, done.returncode, done.stderr)
    return done.stdout
