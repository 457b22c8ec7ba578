"""Reads the comment that every result carries, and the rate of the request in it."""

import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from backends.media.ffmpeg import ffmpeg_path, only_files
from backends.media.images import COMMENT_KEY

TAGGED_FILES = only_files("mov", "flac", "mp3", "wav")
MAX_SECONDS = 30


def read_comment(path: Path) -> str | None:
    """Of a PNG, an MP4 or a sound file. None if it has none, or is of another kind."""
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info.get(COMMENT_KEY)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        command = [ffmpeg_path(), "-nostdin", "-v", "error", *TAGGED_FILES, "-i", f"file:{path}"]
        command += ["-f", "ffmetadata", "-"]
    try:
        listing = subprocess.run(command, capture_output=True, timeout=MAX_SECONDS).stdout.decode(errors="replace")
    except subprocess.TimeoutExpired:
        return None
    found = re.search(r"^comment=(.*)$", listing, re.MULTILINE | re.IGNORECASE)
    return found and re.sub(r"\\(.)", r"\1", found[1])


def result_fps(request: Mapping[str, Any]) -> float | None:
    """The rate of a filled-in request's frames, once they are finished."""
    fps: float | None = (request.get("finish") or {}).get("fps") or request.get("fps")
    return fps
