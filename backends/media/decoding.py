"""Asks ffmpeg about a video, and for its frames: upright, in square pixels and in standard range. It has no ffprobe."""

import itertools
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from backends.errors import BadInput
from backends.media.ffmpeg import VIDEO_CONTAINERS, ffmpeg_path, only_files
from backends.media.images import on_backdrop
from backends.media.sound import AAC, IN_STEP
from backends.media.video import Frame
from backends.units import MIB

MAX_PIXELS = 40_000_000
MAX_FRAMES = 500_000
MAX_LOG_BYTES = MIB
REASONS = {"matches no streams": "it has no picture", "not on whitelist": "it is sound, a playlist or another format"}
"""For what ffmpeg says of a file that it will not read."""
COUNTED_TOGETHER = 1000
HDR_TRANSFERS = ("arib-std-b67", "smpte2084")
# HDR's reference white is 203 nits, and its usual peak 1,000. Only the highlights are compressed.
TONE_MAPPING = (
    "format=gbrp16le,zscale=tin={}:pin=bt2020:rin=full:t=linear:p=bt709:npl=203,format=gbrpf32le,"
    "tonemap=mobius:param=0.7:peak=4.93:desat=0,zscale=tin=linear:t=bt709,format=gbrp"
)
ALPHA_FORMATS = re.compile(r"yuva|[rb]g[br]a|a[rb]g[br]|gbrap|ya\d|pal8")
# What a clip that was cut without re-encoding, or has untidy timestamps, makes ffmpeg say. Its frames are whole.
HARMLESS = re.compile(
    r"mmco: unref short failure|number of reference frames .* exceeds max|co located POCs unavailable"
    r"|non-existing PPS|decode_slice_header error|no frame!|Invalid frame dimensions 0x0|PPS id out of range"
    r"|non monotonically increasing dts|Last message repeated"
)


@dataclass(frozen=True)
class Stream:
    """A file's first video stream, other than cover art."""

    path: Path
    size: tuple[int, int]
    has_alpha: bool
    transfer: str
    lists_sound: bool
    claimed_seconds: float
    claimed_rate: float
    """Both by its header, or 0."""

    def lengths(self) -> Generator[tuple[float, float], None, None]:
        """Seconds and frames that it has at least: its header's, or else a growing count of packets, none decoded."""
        if self.claimed_seconds and self.claimed_rate:
            yield self.claimed_seconds, self.claimed_seconds * self.claimed_rate
            return
        with _running(self.path, ["-c", "copy", "-flush_packets", "0", "-f", "framecrc"]) as (pipe, _):
            unit = 0.0
            first = None
            count = 0
            for line in pipe:
                if stated := re.match(rb"#tb 0: (\d+)/([1-9]\d*)", line):
                    unit = int(stated[1]) / int(stated[2])
                elif line.startswith(b"0,"):
                    if not count % COUNTED_TOGETHER and (tick := re.match(rb"0, *(-?\d{1,15}),", line)):
                        first = int(tick[1]) if first is None else first
                        yield (int(tick[1]) - first) * unit, count
                    count += 1

    def check_length(self) -> None:
        """Refuses a video of too many frames, without decoding it."""
        with closing(self.lengths()) as lengths:
            for _, frames in lengths:
                check_frames(self.path, frames)

    def frames(self, backdrop: str = "white", seek: Sequence[str] = (), count: int | None = None) -> Iterator[Frame]:
        """Decodes them in order. `seek` is ffmpeg's arguments for where to start."""
        width, height = self.size
        filters = [f"scale={width}:{height}"]
        if self.transfer in HDR_TRANSFERS:
            filters.append(TONE_MAPPING.format(self.transfer))
        output = ["-vf", ",".join(filters), "-pix_fmt", "rgba" if self.has_alpha else "rgb24"]
        output += ["-frames:v", str(count)] if count else []
        with _running(self.path, [*output, "-f", "rawvideo"], seek) as (pipe, complaint):
            frame_bytes = height * width * (4 if self.has_alpha else 3)
            while len(raw := pipe.read(frame_bytes)) == frame_bytes:
                frame = np.frombuffer(raw, np.uint8).reshape(height, width, -1)
                yield np.array(on_backdrop(Image.fromarray(frame), backdrop) if self.has_alpha else frame)
            if said := complaint():
                raise _damaged(self.path, "", said)

    def times(self) -> tuple[float, ...]:
        """When each frame starts, and when the last one ends. Every frame is decoded."""
        self.check_length()
        listing = ["-noautoscale", "-enc_time_base", "demux", "-frames:v", str(MAX_FRAMES + 1), "-f", "framecrc"]
        with _running(self.path, listing) as (pipe, complaint):
            text = pipe.read().decode("latin-1")
            rows = re.findall(r"^0, *-?\d+, *(-?\d+), *(-?\d+), *(\d+),", text, re.MULTILINE)
            unit = re.search(r"^#tb 0: ([1-9]\d*/[1-9]\d*)", text, re.MULTILINE)
            if (said := complaint()) or not (rows and unit):
                raise _damaged(self.path, f" at or before frame {len(rows) + 1}", said or "it has no frames")
        check_frames(self.path, len(rows))
        if changed := next((number for number, row in enumerate(rows, 1) if row[2] != rows[0][2]), None):
            raise BadInput(f"{self.path} changes its size at frame {changed}. Re-encode it at one size.")
        starts = sorted(int(row[0]) for row in rows)
        seconds = Fraction(unit[1])
        gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
        last = max(1, statistics.median(gaps[-9:] or [int(rows[0][1])]))
        return tuple(float(tick * seconds) for tick in (*starts, starts[-1] + last))

    def has_usable_sound(self) -> bool:
        """A moment of it is encoded as the result's will be, so that no job fails over it at the end."""
        trial = [*_reading(self.path, "error"), "-map", "0:a:0", "-t", "0.1", "-af", IN_STEP, *AAC, "-f", "null", "-"]
        return self.lists_sound and subprocess.run(trial, capture_output=True).returncode == 0


def open_stream(path: Path) -> Stream:
    """Decodes the first frame only."""
    first_frame = ["-map", "0:V:0", "-frames:v", "1", "-vf", "showinfo=checksum=0", "-f", "null", "-"]
    with tempfile.TemporaryFile() as log:
        done = subprocess.run([*_reading(path, "level+info"), *first_frame], stdout=subprocess.DEVNULL, stderr=log)
        if done.returncode < 0:  # imageio-ffmpeg 0.6's does so on MPEG-TS, on some Linux systems.
            raise BadInput(f"ffmpeg crashed on {path}. Save it again as MP4, or update imageio-ffmpeg.")
        return stream_from(path, _text_of(log))


def stream_from(path: Path, log: str) -> Stream:
    """What ffmpeg's log of the first frame says."""

    def found(pattern: str) -> tuple[str, ...]:
        match = re.search(pattern, log, re.MULTILINE)
        return match.groups() if match else ()

    if "exceeds specified max pixel count" in log:
        raise too_large(path)
    shown = r"^\[Parsed_showinfo_0 @ \w+\] \[info\] "
    frame = found(shown + r"n: *0 .* fmt:(\w+) .*sar:(\d{1,10})/(\d{1,10}) s:([1-9]\d{0,5})x([1-9]\d{0,5}) ")
    if not frame:
        [reason] = found(r"\[(?:error|fatal)\] (.{1,200})") or ["it has no frames"]
        reason = next((words for mark, words in REASONS.items() if mark in reason), reason.strip())
        raise BadInput(f"{path} cannot be read as a video ({reason}). Save it again as MP4.")
    across, down, width, height = map(int, frame[1:])
    size = max(1, round(width * across / down)) if across and down else width, height
    check_size(path, size)
    [transfer] = found(shown + r".*color_trc:([\w-]+)") or [""]
    length = found(r"^\[info\]   Duration: (\d{1,9}):(\d\d):(\d\d)")
    [rate] = found(r"^\[info\]   Stream #0:.*: Video: .*, (\d{1,4}(?:\.\d+)?) fps") or ["0"]
    seconds = sum(int(part) * unit for part, unit in zip(length, (3600, 60, 1), strict=False))
    lists_sound = bool(found(r"^\[info\]   Stream #0:.*?: (Audio): "))
    return Stream(path, size, bool(ALPHA_FORMATS.match(frame[0])), transfer, lists_sound, seconds, float(rate))


def too_large(path: Path) -> BadInput:
    """The refusal of frames over `MAX_PIXELS`."""
    return BadInput(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels a frame. Scale it down.")


def check_size(path: Path, size: tuple[int, int]) -> None:
    """Refuses frames over `MAX_PIXELS`."""
    if size[0] * size[1] > MAX_PIXELS:
        raise too_large(path)


def check_frames(path: Path, count: float) -> None:
    """Refuses more than `MAX_FRAMES`."""
    if count > MAX_FRAMES:
        raise BadInput(f"{path} is over the limit of {MAX_FRAMES:,} frames. Cut it into parts.")


def _damaged(path: Path, where: str, complaint: str) -> BadInput:
    return BadInput(f"{path} is damaged{where} ({complaint}). Copy it again, or re-encode it.")


def _reading(path: Path, level: str, seek: Sequence[str] = ()) -> list[str]:
    # Decoders count their padding as pixels.
    source = (*only_files(*VIDEO_CONTAINERS), "-max_pixels", str(MAX_PIXELS * 11 // 10), *seek, "-i", f"file:{path}")
    return [ffmpeg_path(), "-nostdin", "-hide_banner", "-nostats", "-v", level, *source]


def _text_of(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read(MAX_LOG_BYTES).decode(errors="replace")


@contextmanager
def _running(
    path: Path, output: Sequence[str], seek: Sequence[str] = ()
) -> Iterator[tuple[IO[bytes], Callable[[], str]]]:
    """Yields ffmpeg's output, and a function that waits for its end and returns what it found wrong."""
    command = [*_reading(path, "error", seek), "-xerror", "-map", "0:V:0", "-fps_mode", "passthrough", *output, "-"]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as ffmpeg:

        def complaint() -> str:
            status = ffmpeg.wait()
            lines = (re.sub(r"\[[^]]*@[^]]*\] ", "", line[:300]).strip() for line in _text_of(log).splitlines())
            unexplained = f"ffmpeg ended with status {status}" if status else ""
            return next((line for line in lines if line and not HARMLESS.search(line)), unexplained)

        assert ffmpeg.stdout is not None
        try:
            yield ffmpeg.stdout, complaint
        finally:
            ffmpeg.kill()
