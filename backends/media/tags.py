"""Reads the comment that every result carries."""

import re
import subprocess
from pathlib import Path

from PIL import Image

from backends.media.images import COMMENT_KEY
from backends.media.video import ffmpeg_path

TAGGED_FILES = ("-protocol_whitelist", "file", "-format_whitelist", "mov,flac,mp3,wav")
MAX_SECONDS = 30


def read_comment(path: Path) -> str | None:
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
