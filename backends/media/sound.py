"""A clip's sound track: which part of which file, and how ffmpeg shapes it."""

import re
import subprocess
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from backends.errors import BadInput
from backends.files import fingerprint, replacing
from backends.media.ffmpeg import VIDEO_CONTAINERS, check_written, ffmpeg_path, only_files

SOUND_SUFFIXES = (".flac", ".wav", ".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".wma", ".caf")
ONLY_SOUND_FILES = only_files(*VIDEO_CONTAINERS, "mp3", "flac", "aac", "aiff", "caf", "w64", "ac3")
IN_STEP = "aresample=async=1:first_pts=0"
"""Silence fills in before a track that starts late, and in its gaps."""
AAC = ("-c:a", "aac", "-b:a", "192k")


@dataclass(frozen=True)
class Sound:
    """Part of a sound or video file's first sound track. All times are in seconds."""

    path: Path
    start: float = 0.0
    seconds: float | None = None
    fade_in: float = 0.0
    fade_out: float = 0.0
    """It ends at `seconds`."""
    padded_to: float | None = None
    """Silence follows, up to this length."""

    def as_input(self) -> list[str]:
        """ffmpeg's arguments that read it."""
        length = ["-t", f"{self.seconds:.6f}"] if self.seconds else []
        return [*ONLY_SOUND_FILES, "-ss", f"{self.start:.6f}", *length, "-i", f"file:{self.path}"]

    def as_filter(self) -> list[str]:
        """ffmpeg's arguments that fade and pad it."""
        filters = [IN_STEP]
        if self.fade_in:
            filters.append(f"afade=t=in:d={self.fade_in:.6f}")
        if self.fade_out and self.seconds:
            filters.append(f"afade=t=out:st={max(0.0, self.seconds - self.fade_out):.6f}:d={self.fade_out:.6f}")
        if self.padded_to:
            filters.append(f"apad=whole_dur={self.padded_to:.6f}")
        return ["-af", ",".join(filters)]


def extract_sound(sound: Sound, path: Path) -> Path:
    """Writes it as a WAV file."""
    with replacing(path) as partial:
        output = ("-map", "0:a:0", *sound.as_filter(), "-f", "wav", f"file:{partial}")
        command = [ffmpeg_path(), "-nostdin", "-y", "-v", "error", *sound.as_input(), *output]
        done = subprocess.run(command, capture_output=True)
        check_written(path, done.returncode, done.stderr)
    return path


def playable_seconds(sound: Sound, field: str) -> float:
    """How much of the part there is. All of it is decoded, so that no job fails over it at the end."""
    if not sound.path.is_file():
        raise BadInput(f'{sound.path} is not a file. Correct the field "{field}".')
    return _playable_seconds(sound, field, fingerprint([sound.path]))


@lru_cache(maxsize=32)
def _playable_seconds(sound: Sound, field: str, _fingerprint: str) -> float:
    reading = [ffmpeg_path(), "-nostdin", "-nostats", "-v", "error", *sound.as_input(), "-map", "0:a:0"]
    decoded = subprocess.run([*reading, "-af", IN_STEP, "-progress", "-", "-f", "null", "-"], capture_output=True)
    lengths = re.findall(rb"^out_time_us=(\d+)", decoded.stdout, re.MULTILINE)
    seconds = int(lengths[-1]) / 1e6 if lengths else 0.0
    if not decoded.returncode and seconds:  # A moment of it is encoded as the result's will be.
        decoded = subprocess.run([*reading, "-t", "0.1", *AAC, "-f", "null", "-"], capture_output=True)
    if decoded.returncode:
        reason = "it has no sound track" if b"matches no streams" in decoded.stderr else "it is damaged, or not sound"
        raise BadInput(
            f'{sound.path} cannot be used as the field "{field}": {reason}. Give a WAV, FLAC, MP3, M4A or Ogg file.'
        )
    return seconds
