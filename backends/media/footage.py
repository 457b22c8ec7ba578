"""Footage: a video file, a folder of frames or one still. It is checked whole, and read in bounded memory."""

import bisect
import itertools
import json
import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from backends.errors import BadInput, JobFailed
from backends.files import fingerprint
from backends.media.decoding import MAX_FRAMES, Stream, check_frames, check_size, open_stream
from backends.media.images import (
    READING_THREADS,
    animation_frames,
    check_proportions,
    is_picture,
    open_image,
    picture_facts,
)
from backends.media.tags import read_comment, result_fps
from backends.media.video import Frame
from backends.threads import mapped

STILL_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic")
VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".gif", ".apng", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg",
    ".wmv", ".flv", ".ogv", ".mxf", ".y4m", ".h264", ".h265", ".hevc",
)  # fmt: skip
MAX_FPS = 240
FOLDER_FPS = 16


@dataclass(frozen=True)
class Footage:
    """A source's frames, before any is decoded."""

    path: Path
    size: tuple[int, int]
    """Upright, in square pixels."""
    pictures: tuple[Path, ...] = ()
    times: tuple[float, ...] = ()
    """A video's: when each frame starts, and when the last one ends."""
    stream: Stream | None = None
    """None for pictures, and for an animated one."""
    has_sound: bool = False
    backdrop: str = "white"
    """What shows through where it is transparent."""

    def __len__(self) -> int:
        return len(self.pictures) or len(self.times) - 1

    @property
    def is_still(self) -> bool:
        return self.pictures == (self.path,)

    @property
    def rate(self) -> float | None:
        """The mean number of frames a second. Pictures have none."""
        return len(self) / (self.times[-1] - self.times[0]) if self.times else None

    def tagged_rate(self) -> float | None:
        """That of Shoehorn's own frames, which carry their request."""
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            if self.pictures and self.pictures[0].suffix.lower() == ".png":
                request = json.loads(read_comment(self.pictures[0]) or "")["request"]
                rate = float(result_fps(request) or 0)
                return rate if 1 <= rate <= MAX_FPS else None
        return None

    def timed_by_its_tag(self) -> "Footage":
        """A folder of Shoehorn's own frames as the video that they are. Any other footage as it is."""
        if self.is_still or not (rate := self.tagged_rate()):
            return self
        return replace(self, times=tuple(index / rate for index in range(len(self) + 1)))

    def resampled(self, fps: float, start: float, end: float | None) -> list[int]:
        """The frame to show at each tick. Pictures have no times, so they are taken to be at `fps` already."""
        times = [time - self.times[0] for time in self.times] or [index / fps for index in range(len(self) + 1)]
        count = round((min(times[-1], end or times[-1]) - start) * fps)
        slack = min(1 / fps, times[-1] / len(self)) / 2  # The nearest frame, so that rounded times change nothing.
        ticks = (start + tick / fps + slack - 1e-6 for tick in range(min(max(count, start < times[-1]), MAX_FRAMES)))
        return [min(bisect.bisect_right(times, tick), len(self)) - 1 for tick in ticks]

    def frames(self, indices: Sequence[int]) -> Iterator[Frame]:
        """`indices` never go down."""
        if self.pictures:
            yield from mapped(
                lambda index: np.array(open_image(self.pictures[index], self.backdrop)), indices, READING_THREADS
            )
            return
        with closing(self._all_frames()) as decoded:
            frame = None
            position = -1
            for index in indices:
                if index > position:
                    frame = next(itertools.islice(decoded, index - position - 1, None), None)
                    position = index
                if frame is None:
                    raise JobFailed(f"{self.path} changed while it was being read. Run the job again.")
                yield frame.copy()

    def _all_frames(self) -> Generator[Frame, None, None]:
        if self.stream:
            yield from self.stream.frames(self.backdrop)
        else:
            yield from (np.asarray(picture) for picture, _ in animation_frames(self.path, self.backdrop))


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """frame2 before frame10, in any letter case."""
    parts = re.split(r"([0-9]+)", path.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Without the hidden files that other programs leave."""
    found = (path for path in folder.iterdir() if path.suffix.lower() in suffixes and not path.name.startswith("."))
    return sorted(found, key=natural_order)


def frames_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """As `files_in`, but refuses a frame that is there twice, as beside its preview or its mask."""
    files = files_in(folder, suffixes)
    for one, other in itertools.pairwise(files):
        if one.stem == other.stem:
            raise BadInput(f"{folder} holds both {one.name} and {other.name}. Keep each kind in a folder of its own.")
    return files


@dataclass(frozen=True)
class Excerpt:
    """What a job takes of some footage, and the most frames that this may come to."""

    start: float
    end: float | None
    fps: float | None
    """None for a video's own rate, or `FOLDER_FPS`."""
    limit: int

    def check_length(self, path: Path, seconds: float, rate: float) -> None:
        """Refuses footage of this length and rate if the excerpt comes to too many frames."""
        if round((min(seconds, self.end or seconds) - self.start) * (self.fps or round(rate))) > self.limit:
            raise too_long(path, self.limit)


def too_long(path: Path, limit: int) -> BadInput:
    """The refusal of an excerpt of over `limit` frames."""
    return BadInput(f'{path} gives over {limit:,} frames. Use "start" and "end" to take a part.')


def open_footage(path: Path, field: str, excerpt: Excerpt | None = None) -> Footage:
    """Decodes every frame, once for each version of the file. An excerpt that is plainly too long is refused first."""
    if not os.path.exists(path):
        raise BadInput(f'{path} does not exist. Correct the field "{field}".')
    try:
        if path.is_dir():
            with os.scandir(path) as entries:  # Before anything is asked of each file.
                names = [entry.name for entry in itertools.islice(entries, MAX_FRAMES + 1)]
            check_frames(path, len(names))
            if excerpt:
                count = sum(name.lower().endswith(STILL_SUFFIXES) and not name.startswith(".") for name in names)
                excerpt.check_length(path, count / (excerpt.fps or FOLDER_FPS), FOLDER_FPS)
        elif not path.is_file():
            raise BadInput(f'{path} is neither a file nor a folder. Correct the field "{field}".')
        elif excerpt and not is_picture(path):
            _check_excerpt(path, fingerprint([path]), excerpt)
        footage = _checked(path, fingerprint([path]))
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from error
    check_proportions(path, footage.size)
    return footage


@lru_cache(maxsize=32)
def _stream(path: Path, _fingerprint: str) -> Stream:
    return open_stream(path)


@lru_cache(maxsize=32)
def _check_excerpt(path: Path, version: str, excerpt: Excerpt) -> None:
    with closing(_stream(path, version).lengths()) as lengths:
        for seconds, frames in lengths:
            check_frames(path, frames)
            if seconds > 0:
                excerpt.check_length(path, seconds, min(frames / seconds, MAX_FPS))


@lru_cache(maxsize=32)
def _checked(path: Path, version: str) -> Footage:
    if path.is_dir():
        return _checked_pictures(path, frames_in(path, STILL_SUFFIXES))
    if not is_picture(path):
        stream = _stream(path, version)
        return Footage(path, stream.size, times=stream.times(), stream=stream, has_sound=stream.has_usable_sound())
    size, count = picture_facts(path)
    if count == 1:
        return _checked_pictures(path, [path])
    check_size(path, size)
    check_frames(path, count)
    sizes, delays = zip(*((picture.size, delay) for picture, delay in animation_frames(path)), strict=True)
    if len(set(sizes)) > 1:
        raise BadInput(f"{path} changes its size. Save it again as MP4.")
    return Footage(path, sizes[0], times=(0.0, *itertools.accumulate(delays)))


def _checked_pictures(path: Path, pictures: Sequence[Path]) -> Footage:
    if not pictures:
        videos = files_in(path, VIDEO_SUFFIXES)
        instead = f", or a video in it, such as {videos[-1].name}" if videos else ""
        raise BadInput(f"{path} holds no pictures. Give a folder of PNG or JPEG frames{instead}.")
    check_size(path, picture_facts(pictures[0])[0])
    first = open_image(pictures[0]).size
    sizes = mapped(lambda each: open_image(each).size, pictures[1:], READING_THREADS)
    for picture, size in zip(pictures[1:], sizes, strict=True):
        if size != first:
            raise BadInput(
                f"{picture} is {size[0]}x{size[1]}, but {pictures[0].name} is {first[0]}x{first[1]}. "
                "Give frames of one size."
            )
    return Footage(path, first, tuple(pictures))
