"""What every call of ffmpeg shares: where it is, what it may open, and whether it wrote its file."""

import errno
import re
from pathlib import Path

from backends.errors import BadInput, JobFailed
from backends.files import DiskFull

VIDEO_CONTAINERS = (
    "mov", "matroska", "avi", "gif", "mpegts", "mpeg", "asf", "flv", "ogg", "wav", "mxf",
    "yuv4mpegpipe", "h264", "hevc",
)  # fmt: skip


def ffmpeg_path() -> str:
    """imageio-ffmpeg's, unless IMAGEIO_FFMPEG_EXE names another."""
    try:
        import imageio_ffmpeg

        return str(imageio_ffmpeg.get_ffmpeg_exe())
    except (ImportError, RuntimeError) as error:
        raise BadInput('ffmpeg is missing. Run `pip install imageio-ffmpeg`, or set "format" to "png".') from error


def only_files(*containers: str) -> tuple[str, ...]:
    """Input arguments that admit only these. Playlists and the like would open other files or the network."""
    return "-protocol_whitelist", "file", "-format_whitelist", ",".join(containers)


def check_written(path: Path, status: int, log: bytes) -> None:
    """Raises if it failed. It can end with status 0 after it has failed to write a file's last bytes."""
    if re.search(rb"No space left on device|quota exceeded", log) or status == 256 - errno.ENOSPC:
        raise DiskFull(path)
    if status:
        raise JobFailed(f"ffmpeg could not write {path}: {log.decode(errors='replace').strip()[-500:] or status}")
