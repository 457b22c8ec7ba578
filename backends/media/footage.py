"""Footage: a video file, a folder of frames or one still. It is checked whole, and read in bounded memory."""

import bisect
import itertools
import re
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

import numpy as np

from backends.errors import BadInput, JobFailed
from backends.files import fingerprint
from backends.media.images import open_image
from backends.media.video import ONLY_MEDIA_FILES, Frame, ffmpeg_path

STILL_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif")
VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".gif",
    ".ts",
    ".mts",
    ".mpg",
    ".mpeg",
    ".wmv",
    ".flv",
)
MAX_PIXELS = 40_000_000
MAX_FRAMES = 500_000


@dataclass(frozen=True)
class Footage:
    path: Path
    size: tuple[int, int]
    """Upright, in square pixels."""
    pictures: tuple[Path, ...] = ()
    times: tuple[float, ...] = ()
    """A video's: when each frame starts, and when the last one ends."""
    has_sound: bool = False

    def __len__(self) -> int:
        return len(self.pictures) or len(self.times) - 1

    @property
    def is_still(self) -> bool:
        return self.pictures == (self.path,)

    @property
    def rate(self) -> float | None:
        return len(self) / (self.times[-1] - self.times[0]) if self.times else None

    def resampled(self, fps: int, start: float, end: float | None) -> list[int]:
        """The frame to show at each tick. Pictures have no times, so they are taken to be at `fps` already."""
        times = [time - self.times[0] for time in self.times] or [index / fps for index in range(len(self) + 1)]
        count = round((min(times[-1], end or times[-1]) - start) * fps)
        slack = min(1 / fps, times[-1] / len(self)) / 2  # The nearest frame, so that rounded times change nothing.
        ticks = (start + tick / fps + slack - 1e-6 for tick in range(min(max(count, start < times[-1]), MAX_FRAMES)))
        return [min(bisect.bisect_right(times, tick), len(self)) - 1 for tick in ticks]

    def frames(self, indices: Sequence[int]) -> Iterator[Frame]:
        """`indices` never go down."""
        if self.pictures:
            yield from (np.array(open_image(self.pictures[index])) for index in indices)
            return
        width, height = self.size
        output = ("-vf", f"scale={width}:{height}", "-pix_fmt", "rgb24", "-f", "rawvideo", "pipe:1")
        with subprocess.Popen(
            [*_decoding(self.path), *output], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as ffmpeg:
            assert ffmpeg.stdout is not None
            raw, position = b"", -1
            try:
                for index in indices:
                    for _ in range(index - position):
                        raw = ffmpeg.stdout.read(3 * width * height)
                    if len(raw) < 3 * width * height:
                        raise JobFailed(f"{self.path} changed while it was being read. Run the job again.")
                    position = index
                    yield np.frombuffer(raw, np.uint8).reshape(height, width, 3).copy()
            finally:
                ffmpeg.kill()


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """frame2 before frame10, in any letter case."""
    parts = re.split(r"([0-9]+)", path.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Without the hidden files that other programs leave."""
    found = (path for path in folder.iterdir() if path.suffix.lower() in suffixes and not path.name.startswith("."))
    return sorted(found, key=natural_order)


def open_footage(path: Path, field: str) -> Footage:
    """Decodes every frame, once for each version of the file."""
    if not path.exists():
        raise BadInput(f'{path} does not exist. Correct the field "{field}".')
    try:
        return _checked(path, fingerprint([path]))
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from error


@lru_cache(maxsize=32)
def _checked(path: Path, _fingerprint: str) -> Footage:
    if not path.is_dir() and path.suffix.lower() not in STILL_SUFFIXES:
        return _checked_video(path)
    pictures = files_in(path, STILL_SUFFIXES) if path.is_dir() else [path]
    if not 0 < len(pictures) <= MAX_FRAMES:
        raise BadInput(
            f"{path} holds {len(pictures)} pictures. Give a folder of 1 to {MAX_FRAMES:,} PNG or JPEG frames."
        )
    first = open_image(pictures[0]).size
    _check_size(path, first)
    with ThreadPoolExecutor(4) as pool:
        for picture, size in zip(pictures, pool.map(lambda each: open_image(each).size, pictures), strict=True):
            if size != first:
                pool.shutdown(cancel_futures=True)
                raise BadInput(
                    f"{picture} is {size[0]}x{size[1]}, but {pictures[0].name} is {first[0]}x{first[1]}. "
                    "Give frames of one size."
                )
    return Footage(path, first, tuple(pictures))


def _check_size(path: Path, size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise BadInput(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels a frame. Scale it down.")


def _decoding(path: Path, stream: str = "V") -> list[str]:
    source = (*ONLY_MEDIA_FILES, "-max_pixels", str(2 * MAX_PIXELS), "-err_detect", "explode", "-i", f"file:{path}")
    return [
        ffmpeg_path(),
        "-nostdin",
        "-v",
        "error",
        "-xerror",
        *source,
        "-map",
        f"0:{stream}:0",
        "-fps_mode",
        "passthrough",
    ]


def _checked_video(path: Path) -> Footage:
    """ffmpeg's checksum listing gives each decoded frame's time and length, after any rotation tag."""
    listing = ("-noautoscale", "-enc_time_base", "demux", "-frames:v", str(MAX_FRAMES + 1), "-f", "framecrc", "pipe:1")
    with tempfile.TemporaryFile() as log:
        done = subprocess.run([*_decoding(path), *listing], stdout=subprocess.PIPE, stderr=log, encoding="latin-1")
        log.seek(0)
        complaint = re.sub(r"\[[^]]*@[^]]*\] ", "", log.readline(300).decode(errors="replace").strip())
    facts = dict(re.findall(r"^#(\w+) 0: (.*)$", done.stdout, re.MULTILINE))
    rows = [[int(cell) for cell in line.split(",")[2:5]] for line in done.stdout.splitlines() if line[:1] == "0"]
    if not rows:
        raise BadInput(f"{path} cannot be read as a video ({complaint or 'it has no frames'}). Save it again as MP4.")
    if done.returncode or complaint:
        where = f" near frame {len(rows) + 1}" if done.returncode else ""
        raise BadInput(f"{path} is damaged{where} ({complaint}). Copy it again, or re-encode it.")
    if len(rows) > MAX_FRAMES:
        raise BadInput(f"{path} is over the limit of {MAX_FRAMES:,} frames. Cut it into parts.")
    if changed := next((number for number, row in enumerate(rows, 1) if row[2] != rows[0][2]), None):
        raise BadInput(f"{path} changes its size at frame {changed}. Re-encode it at one size.")
    width, height = map(int, facts["dimensions"].split("x"))
    size = round(width * (Fraction(facts["sar"]) or 1)), height
    _check_size(path, size)
    starts = sorted(row[0] for row in rows)
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    last = statistics.median(gaps[-9:] or [rows[0][1]]) or 1
    times = tuple(float(tick * Fraction(facts["tb"])) for tick in (*starts, starts[-1] + last))
    probe = subprocess.run([*_decoding(path, "a"), "-t", "0.1", "-f", "null", "-"], capture_output=True)
    return Footage(path, size, times=times, has_sound=probe.returncode == 0)
