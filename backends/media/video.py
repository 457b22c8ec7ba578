"""Writes frames as they arrive: to ffmpeg through a pipe, or to a folder of PNGs."""

import errno
import itertools
import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from backends.errors import BadInput, JobFailed
from backends.files import (
    DiskFull,
    flush_file,
    flush_folder,
    hidden_beside,
    make_folder,
    naming_full_disk,
    rename,
    replacing,
)
from backends.media.images import is_whole_png, save_image, write_png
from backends.threads import THREADS, mapped

Frame = NDArray[np.uint8]
WAITING_FRAMES = 8
FLUSHING_THREADS = 16
FRAMES_FOLDER = "frames"
FRAME_NAME = re.compile(r"\d{5}\.png")
CODECS = {
    "h264": ("-c:v", "libx264", "-crf", "16", "-preset", "medium"),
    "h265": ("-c:v", "libx265", "-crf", "18", "-tag:v", "hvc1", "-x265-params", "log-level=error"),
}
# Playlists and the like would make ffmpeg open other files or the network.
ONLY_MEDIA_FILES = (
    "-protocol_whitelist",
    "file",
    "-format_whitelist",
    "mov,matroska,avi,gif,mpegts,mpeg,asf,flv,ogg,wav,mxf,yuv4mpegpipe,h264,hevc",
)
# Silence fills in before a track that starts late, and in its gaps.
IN_STEP = ("-af", "aresample=async=1:first_pts=0")
AAC = (*IN_STEP, "-c:a", "aac", "-b:a", "192k")
EVEN_SIDES = "pad=ceil(iw/2)*2:ceil(ih/2)*2,"
# Players guess the colour matrix from the picture's size unless it is stated.
COLOUR = (
    "-vf", EVEN_SIDES + "scale=out_color_matrix=bt709:out_range=tv:flags=accurate_rnd+full_chroma_int,format=yuv420p",
    "-colorspace", "bt709", "-color_primaries", "bt709", "-color_trc", "bt709", "-color_range", "tv",
)  # fmt: skip


def ffmpeg_path() -> str:
    """Called by path: on PATH without ffprobe, it would break Gradio's video player."""
    try:
        import imageio_ffmpeg

        return str(imageio_ffmpeg.get_ffmpeg_exe())
    except (ImportError, RuntimeError) as error:
        raise BadInput('ffmpeg is missing. Run `pip install imageio-ffmpeg`, or set "format" to "png".') from error


def check_format(video_format: str | None) -> None:
    if video_format in CODECS:
        ffmpeg_path()


@dataclass(frozen=True)
class Sound:
    """Part of a sound or video file's first sound track."""

    path: Path
    start: float = 0.0
    seconds: float | None = None

    def as_input(self) -> list[str]:
        length = ["-t", f"{self.seconds:.6f}"] if self.seconds else []
        return [*ONLY_MEDIA_FILES, "-ss", f"{self.start:.6f}", *length, "-i", f"file:{self.path}"]


def write_frames(
    frames: Iterable[Frame], folder: Path, video_format: str | None, fps: float, sound: Sound | None = None,
    name: str | None = None, comment: str = "",
) -> Path:  # fmt: skip
    """With no format, one frame becomes an image. The result appears under its name only when it is whole."""
    if video_format is None:
        [picture] = frames
        return save_image(picture, folder / "image.png", comment)
    if video_format == "png":
        return _write_pngs(frames, folder / (name or FRAMES_FOLDER), comment)
    return _write_mp4(iter(frames), folder / f"{name or 'video'}.mp4", video_format, fps, sound, comment)


def extract_sound(sound: Sound, path: Path) -> Path:
    with replacing(path) as partial:
        output = ("-map", "0:a:0", *IN_STEP, "-f", "wav", f"file:{partial}")
        command = [ffmpeg_path(), "-nostdin", "-y", "-v", "error", *sound.as_input(), *output]
        done = subprocess.run(command, capture_output=True)
        _check_written(path, done.returncode, done.stderr)
    return path


def _check_written(path: Path, status: int, log: bytes) -> None:
    """ffmpeg can end with status 0 after it has failed to write a file's last bytes."""
    if re.search(rb"No space left on device|quota exceeded", log) or status == 256 - errno.ENOSPC:
        raise DiskFull(path)
    if status:
        raise JobFailed(f"ffmpeg could not write {path}: {log.decode(errors='replace').strip()[-500:] or status}")


def _pump(frames: Iterable[Frame], write: Callable[[int, Frame], object], threads: int) -> None:
    """Writes on other threads while the next frames are made, with a bound on how many wait."""
    deque(mapped(lambda numbered: write(*numbered), enumerate(frames), threads, WAITING_FRAMES), maxlen=0)


def _write_mp4(
    frames: Iterator[Frame], path: Path, video_format: str, fps: float, sound: Sound | None, comment: str
) -> Path:
    first = next(frames)
    height, width, _ = first.shape
    source = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", f"{fps:g}", "-i", "pipe:0")
    audio = (*sound.as_input(), "-map", "0:v", "-map", "2:a:0", *AAC) if sound else ()
    with replacing(path) as partial, tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as scratch:
        # In a file, because a long request would not fit on Windows' command line.
        tags = Path(scratch, "tags")
        tags.write_text(";FFMETADATA1\ncomment=" + re.sub(r"([=;#\\])", r"\\\1", comment) + "\n", newline="\n")
        target = (
            "-f",
            "ffmetadata",
            "-i",
            f"file:{tags}",
            *audio,
            "-map_metadata",
            "1",
            "-map_chapters",
            "-1",
            *COLOUR,
            *CODECS[video_format],
            "-movflags",
            "+faststart",
            "-f",
            "mp4",
            f"file:{partial}",
        )
        process = subprocess.Popen(
            [ffmpeg_path(), "-v", "error", "-y", *source, *target], stdin=subprocess.PIPE, stderr=log
        )
        pipe = process.stdin
        assert pipe is not None

        def send(_: int, frame: Frame) -> None:
            try:
                pipe.write(frame.tobytes())
            except OSError:
                raise _EncoderGone from None

        try:
            with suppress(_EncoderGone):
                _pump(itertools.chain([first], frames), send, threads=1)
        except BaseException:
            process.kill()
            raise
        finally:
            with suppress(OSError):
                pipe.close()
            process.wait()
        log.seek(0)
        _check_written(path, process.returncode, log.read())
    return path


class _EncoderGone(Exception):
    """ffmpeg closed its input. Its log says why."""


def _write_pngs(frames: Iterable[Frame], folder: Path, comment: str) -> Path:
    partial = folder.with_name(f".{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        return _finish_pngs(frames, 0, partial, folder, comment)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def continue_pngs(frames_from: Callable[[int], Iterable[Frame]], folder: Path, flushes_each: bool = False) -> None:
    """For a folder whose name says what is in it. An interrupted call's whole frames are not asked for again."""
    partial = folder.with_name(f".{folder.name}")
    done = next(index for index in itertools.count() if not is_whole_png(partial / f"{index:05d}.png"))
    _finish_pngs(frames_from(done), done, partial, folder, "", flushes_each)


def _finish_pngs(
    frames: Iterable[Frame], first: int, partial: Path, folder: Path, comment: str, flushes_each: bool = False
) -> Path:
    """As a rule the frames are flushed together at the end: one by one, each would wait for the disk."""

    def write(index: int, frame: Frame) -> None:
        write_png(frame, path := partial / f"{first + index:05d}.png", comment)
        if flushes_each:
            flush_file(path)

    with naming_full_disk(folder):
        make_folder(partial)
        _pump(frames, write, THREADS)
        with ThreadPoolExecutor(FLUSHING_THREADS) as pool:
            list(pool.map(flush_file, partial.iterdir()))
        flush_folder(partial)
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
