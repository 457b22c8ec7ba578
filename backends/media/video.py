"""Writes frames as they arrive: to ffmpeg through a pipe, or to a folder of PNGs."""

import itertools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from backends.files import flush_file, flush_folder, hidden_beside, make_folder, naming_full_disk, rename, replacing
from backends.media.ffmpeg import check_written
from backends.media.ffmpeg import ffmpeg_path as ffmpeg_path
from backends.media.images import is_whole_png, save_image, write_png, write_quick_png
from backends.media.sound import AAC
from backends.media.sound import Sound as Sound
from backends.media.sound import extract_sound as extract_sound
from backends.threads import THREADS, mapped

Frame = NDArray[np.uint8]
"""[height, width, 3] in RGB."""
Item = TypeVar("Item")
WAITING_FRAMES = 8
WAITING_LARGE_FRAMES = 4
FLUSHING_THREADS = 16
LARGE_FRAME_PIXELS = 1_000_000
"""From here on, compressing a frame well would take longer than finishing it."""
FRAMES_FOLDER = "frames"
FRAME_NAME = re.compile(r"\d{5}\.png")
CODECS = {
    "h264": ("-c:v", "libx264", "-crf", "16", "-preset", "medium"),
    "h265": ("-c:v", "libx265", "-crf", "18", "-tag:v", "hvc1", "-x265-params", "log-level=error"),
}
EVEN_SIDES = "pad=ceil(iw/2)*2:ceil(ih/2)*2,"
# Players guess the colour matrix from the picture's size unless it is stated.
COLOUR = (
    "-vf", EVEN_SIDES + "scale=out_color_matrix=bt709:out_range=tv:flags=accurate_rnd+full_chroma_int,format=yuv420p",
    "-colorspace", "bt709", "-color_primaries", "bt709", "-color_trc", "bt709", "-color_range", "tv",
)  # fmt: skip
LARGEST_RATE_DENOMINATOR = 1001
"""Broadcast rates, such as 29.97, are whole numbers over this."""


def check_format(video_format: str | None) -> None:
    """Refuses a format that needs ffmpeg if there is none."""
    if video_format in CODECS:
        ffmpeg_path()


def write_frames(
    frames: Iterable[Frame],
    folder: Path,
    video_format: str | None,
    fps: float,
    sound: Sound | None = None,
    name: str | None = None,
    comment: str = "",
) -> Path:
    """With no format, one frame becomes an image. The result appears under its name only when it is whole."""
    if video_format is None:
        [picture] = frames
        return save_image(picture, folder / "image.png", comment)
    if video_format == "png":
        target = folder / (name or FRAMES_FOLDER)
        return write_png_folder(frames, lambda frame, path: _write_frame(frame, path, comment), target)
    return _write_mp4(iter(frames), folder / f"{name or 'video'}.mp4", video_format, fps, sound, comment)


def _write_frame(frame: Frame, path: Path, comment: str) -> None:
    if frame.shape[0] * frame.shape[1] < LARGE_FRAME_PIXELS:
        write_png(frame, path, comment)
    else:
        write_quick_png(frame, path, comment)


def pump(items: Iterable[Item], write: Callable[[int, Item], object], threads: int) -> int:
    """Writes on other threads while the next items are made, with a bound on how many wait. Returns their number."""
    items = iter(items)
    first = list(itertools.islice(items, 1))
    is_large = any(isinstance(item, np.ndarray) and item.size >= 3 * LARGE_FRAME_PIXELS for item in first)
    waiting = WAITING_LARGE_FRAMES if is_large else WAITING_FRAMES
    numbered = enumerate(itertools.chain(first, items))
    return sum(1 for _ in mapped(lambda each: write(*each), numbered, min(threads, waiting), waiting))


def _write_mp4(
    frames: Iterator[Frame], path: Path, video_format: str, fps: float, sound: Sound | None, comment: str
) -> Path:
    first = next(frames)
    height, width, _ = first.shape
    rate = Fraction(fps).limit_denominator(LARGEST_RATE_DENOMINATOR)
    with replacing(path) as partial, tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as scratch:
        # In a file, because a long request would not fit on Windows' command line.
        tags = Path(scratch, "tags")
        tags.write_text(";FFMETADATA1\ncomment=" + re.sub(r"([=;#\\])", r"\\\1", comment) + "\n", newline="\n")
        command = [ffmpeg_path(), "-v", "error", "-y"]
        command += ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(rate), "-i", "pipe:0"]
        command += ["-f", "ffmetadata", "-i", f"file:{tags}"]
        if sound:
            command += [*sound.as_input(), "-map", "0:v", "-map", "2:a:0", *sound.as_filter(), *AAC]
        command += ["-map_metadata", "1", "-map_chapters", "-1", *COLOUR, *CODECS[video_format]]
        command += ["-movflags", "+faststart", "-f", "mp4", f"file:{partial}"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log)
        pipe = process.stdin
        assert pipe is not None

        def send(_: int, frame: Frame) -> None:
            try:
                pipe.write(frame.tobytes())
            except OSError:
                raise _EncoderGone from None

        try:
            with suppress(_EncoderGone):
                pump(itertools.chain([first], frames), send, threads=1)
        except BaseException:
            process.kill()
            raise
        finally:
            with suppress(OSError):
                pipe.close()
            process.wait()
        log.seek(0)
        check_written(path, process.returncode, log.read())
    return path


class _EncoderGone(Exception):
    """ffmpeg closed its input. Its log says why."""


def frame_path(folder: Path, index: int) -> Path:
    """Where a folder of frames has this one."""
    return folder / f"{index:05d}.png"


def flush_frames(folder: Path) -> None:
    """Brings all of a folder's files to the disk together: one by one, each would wait for it."""
    with ThreadPoolExecutor(FLUSHING_THREADS) as pool:
        list(pool.map(flush_file, folder.iterdir()))
    flush_folder(folder)


def write_png_folder(items: Iterable[Item], write: Callable[[Item, Path], None], folder: Path) -> Path:
    """A numbered file for each item, written on several threads. Returns the name that the folder got."""
    partial = folder.with_name(f".{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        return _finish_pngs(items, write, 0, partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def continue_pngs(frames_from: Callable[[int], Iterable[Frame]], folder: Path, flushes_each: bool = False) -> None:
    """For a folder whose name says what is in it. An interrupted call's whole frames are not asked for again."""

    def write(frame: Frame, path: Path) -> None:
        write_png(frame, path, "")
        if flushes_each:
            flush_file(path)

    partial = folder.with_name(f".{folder.name}")
    done = next(index for index in itertools.count() if not is_whole_png(frame_path(partial, index)))
    _finish_pngs(frames_from(done), write, done, partial, folder)


def _finish_pngs(
    items: Iterable[Item], write: Callable[[Item, Path], None], first: int, partial: Path, folder: Path
) -> Path:
    with naming_full_disk(folder):
        make_folder(partial)
        pump(items, lambda index, item: write(item, frame_path(partial, first + index)), THREADS)
        flush_frames(partial)
        target = _name_for(folder)
        _swap_in(partial, target)
    return target


def _name_for(folder: Path) -> Path:
    """An earlier run's frames make way. If the name holds anything else, the next free name is used."""
    names = itertools.chain([folder], (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2)))
    return next(
        path
        for path in names
        if not path.exists() or (path.is_dir() and all(FRAME_NAME.fullmatch(entry.name) for entry in path.iterdir()))
    )


def _swap_in(partial: Path, target: Path) -> None:
    earlier = hidden_beside(target)
    if target.exists():
        rename(target, earlier)
    try:
        rename(partial, target)
    except OSError:
        if earlier.exists():
            rename(earlier, target)
        raise
    flush_folder(target.parent)
    shutil.rmtree(earlier, ignore_errors=True)
