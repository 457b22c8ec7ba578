"""Reads frames from one end of a video, upright, in bounded memory."""

from collections import deque
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from PIL import Image

from backends.errors import BadInput
from backends.files import fingerprint
from backends.media.decoding import open_stream
from backends.media.footage import open_footage
from backends.media.images import is_picture


def end_frames(path: Path, count: int, end: str, field: str) -> list[Image.Image]:
    """The "first" or "last" `count` frames."""
    if not path.is_file():
        raise BadInput(f'{path} is not a file. Correct the field "{field}".')
    return _end_frames(path, fingerprint([path]), count, end)


@lru_cache(maxsize=2)
def _end_frames(path: Path, _fingerprint: str, count: int, end: str) -> list[Image.Image]:
    if is_picture(path):
        footage = open_footage(path, "video")
        numbers = range(len(footage))
        frames = list(footage.frames(numbers[:count] if end == "first" else numbers[-count:]))
    elif end == "first":
        frames = list(open_stream(path).frames(count=count))
    else:
        stream = open_stream(path)
        frames = []
        with suppress(BadInput):  # Seeking spares a long video's decoding, but not every container can.
            frames = list(deque(stream.frames(seek=["-sseof", "-3"]), count))
        if len(frames) < count:
            stream.check_length()
            frames = list(deque(stream.frames(), count))
    if len(frames) < count:
        raise BadInput(f"{path} has {len(frames)} frames, and {count} are needed. Use a longer video.")
    return [Image.fromarray(frame) for frame in frames]
