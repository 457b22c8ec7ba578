"""Reads frames from one end of a video, upright, in bounded memory."""

import itertools
from collections import deque
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from PIL import Image

from backends.errors import BadInput
from backends.files import fingerprint
from backends.media.footage import MAX_PIXELS
from backends.media.video import ONLY_MEDIA_FILES


def end_frames(path: Path, count: int, end: str, field: str) -> list[Image.Image]:
    """The "first" or "last" `count` frames."""
    if not path.is_file():
        raise BadInput(f'{path} is not a file. Correct the field "{field}".')
    return _end_frames(path, fingerprint([path]), count, end)


@lru_cache(maxsize=2)
def _end_frames(path: Path, _fingerprint: str, count: int, end: str) -> list[Image.Image]:
    if end == "first":
        frames = _read(path, count, count, [])
    else:  # Seeking spares a long video's decoding, but not every container can.
        frames = _read(path, count, None, ["-sseof", "-3"])
        frames = frames if len(frames) == count else _read(path, count, None, [])
    if not frames:
        raise BadInput(f"{path} cannot be read as a video. Save it again as MP4.")
    if len(frames) < count:
        raise BadInput(f"{path} has {len(frames)} frames, and {count} are needed. Use a longer video.")
    return frames


def _read(path: Path, keep: int, stop_after: int | None, seek: list[str]) -> list[Image.Image]:
    import imageio_ffmpeg

    options = {"input_params": [*ONLY_MEDIA_FILES, *seek], "output_params": ["-fps_mode", "passthrough"]}
    try:
        with closing(imageio_ffmpeg.read_frames(str(path), **options)) as reader:
            size = next(reader)["size"]
            if size[0] * size[1] > MAX_PIXELS:
                raise BadInput(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels a frame. Scale it down.")
            kept = deque(itertools.islice(reader, stop_after), maxlen=keep)
    except (OSError, RuntimeError):
        return []
    return [Image.frombytes("RGB", size, frame) for frame in kept]
