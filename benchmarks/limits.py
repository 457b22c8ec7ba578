"""How soon, and in how much memory, input past each limit is refused: `python -m benchmarks.limits`. Linux only."""

import json
import multiprocessing
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from PIL import Image

from backends.adapters.video.request import MAX_FRAMES, MAX_PROMPT_CHARACTERS
from backends.engine.planning.options import MemoryOptions
from backends.engine.weights import gguf_file, safetensors_file
from backends.errors import BadInput
from backends.files import MAX_JSON_DEPTH
from backends.jobs.batch import items
from backends.jobs.planning import prepare, read_request
from backends.jobs.queue.database import MAX_WAITING, Queue
from backends.media import decoding
from backends.media.video import ffmpeg_path
from backends.store.home import Home
from backends.units import GIB, MIB

WAN = {"model": "wan22-ti2v-5b", "prompt": "a fox"}
TRANSFER = {"model": "cosmos-transfer25", "prompt": "rain"}


def _sparse(path: Path, start: bytes, size: int = 8 * GIB) -> str:
    path.write_bytes(start)
    os.truncate(path, size)
    return path.name


def _video(path: Path, size: str, frames: int, copies: int = 1) -> str:
    ffmpeg = [ffmpeg_path(), "-v", "error", "-y"]
    part = path.with_stem("part")
    source = ["-f", "lavfi", "-i", f"color=s={size}:r=30", "-frames:v", str(frames), "-preset", "ultrafast"]
    subprocess.run([*ffmpeg, *source, part], check=True)
    subprocess.run([*ffmpeg, "-stream_loop", str(copies - 1), "-i", part, "-c", "copy", path], check=True)
    return path.name


def _gguf(tensors: int, *values: bytes) -> bytes:
    entries = (struct.pack("<QB", 1, 97 + number) + value for number, value in enumerate(values))
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, len(values)) + b"".join(entries)


def _requests(folder: Path) -> Iterator[tuple[str, dict[str, object] | str]]:
    yield "JSON nesting", json.dumps(WAN)[:-1] + ', "seed": ' + "[" * MAX_JSON_DEPTH + "]" * MAX_JSON_DEPTH + "}"
    yield "JSON nesting, a million", "[" * 10**6
    yield "Prompt", WAN | {"prompt": "a" * (MAX_PROMPT_CHARACTERS + 1)}
    yield "Frames asked for", WAN | {"frames": MAX_FRAMES + 1}
    yield "Lyrics", {"style": "", "lyrics": "a" * 200_001}
    yield "Score file", {"style": "", "lyrics": "", "abc_path": _sparse(folder / "score.abc", b"X:1")}
    for name, size in (("Picture", (11_000, 11_000)), ("Picture, 900 MP", (30_000, 30_000)), ("Sliver", (9000, 2))):
        Image.new("1", size).save(folder / f"{name}.png")
        yield name, WAN | {"image": f"{name}.png"}
    yield "Video's pixels", TRANSFER | {"video": _video(folder / "large.mp4", "8192x4896", 1)}
    yield "Video's pixels, 256 MP", TRANSFER | {"video": _video(folder / "huge.mp4", "16000x16000", 1)}
    yield "Video's frames", TRANSFER | {"video": _video(folder / "long.mp4", "64x64", 1000, 501)}
    yield "Source's frames", TRANSFER | {"video": _video(folder / "longer.mp4", "64x64", 1000, 101)}
    (folder / "frames").mkdir()
    for number in range(decoding.MAX_FRAMES + 1):
        (folder / f"frames/{number}.png").touch()
    yield "Folder's frames", TRANSFER | {"video": "frames"}
    strings = struct.pack("<IIQ", 9, 8, gguf_file.MAX_ARRAY_ITEMS) + b"\2\0\0\0\0\0\0\0ab" * gguf_file.MAX_ARRAY_ITEMS
    for name, start in {
        "safetensors header": struct.pack("<Q", safetensors_file.MAX_HEADER_BYTES + 1) + b"{",
        "GGUF header": _gguf(0, struct.pack("<IQ", 8, gguf_file.MAX_HEADER_BYTES)),
        "GGUF tensors": _gguf(gguf_file.MAX_ENTRIES + 1),
        "GGUF arrays, by the last item": _gguf(0, strings, struct.pack("<IIQ", 9, 8, 1)),
    }.items():
        yield name, WAN | {"files": {"transformer": _sparse(folder / name, start)}}


def cases(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each limit's name and a file past it, which the next may write over."""
    yield "Request file", folder / _sparse(folder / "large.json", b"{")
    for name, request in _requests(folder):
        (folder / "request.json").write_text(request if isinstance(request, str) else json.dumps(request))
        yield name, folder / "request.json"
    yield "Batch file", folder / _sparse(folder / "large.jsonl", b"{")
    line = json.dumps(WAN | {"prompt": "a" * (items.MAX_FILE_BYTES // items.MAX_ITEMS - 100)}) + "\n"
    (folder / "many.jsonl").write_text(line * (items.MAX_ITEMS + 1))
    yield "Batch's requests, in a full file", folder / "many.jsonl"
    queue = Queue(folder / "queue.sqlite")
    for _ in range(MAX_WAITING):
        queue.add(WAN, {})
    yield "Queue", folder / "queue.sqlite"


def refuse(path: Path) -> tuple[float, float, float, str]:
    """Seconds, CPU seconds with ffmpeg's, the growth of the process's peak in MiB, and the message."""
    before = _peak_bytes(os.getpid())
    start = time.perf_counter()
    message = ""
    busy = sum(os.times()[:4])
    try:
        if path.suffix == ".sqlite":
            Queue(path).add(WAN, {})
        elif path.suffix == ".jsonl":
            items.read_items(path, None)
        else:
            prepare(read_request(path), MemoryOptions(), Home(path.parent / "home"))
    except BadInput as refusal:
        message = str(refusal).replace(f"{path.parent}/", "")
    return time.perf_counter() - start, sum(os.times()[:4]) - busy, (_peak_bytes(os.getpid()) - before) / MIB, message


def _peak_bytes(pid: int) -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _ffmpeg_peak_bytes() -> int:
    try:
        return sum(_peak_bytes(each.pid) for each in psutil.Process().children(True) if "ffmpeg" in each.name())
    except (psutil.Error, OSError):
        return 0


def measure(name: str, path: Path) -> None:
    """Prints the table's row for one input, which a fresh process must refuse."""
    ffmpeg_bytes = 0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(_peak_bytes, os.getpid()).result()  # Its imports are not counted.
        refusing = fresh.submit(refuse, path)
        while not refusing.done():
            ffmpeg_bytes = max(ffmpeg_bytes, _ffmpeg_peak_bytes())
            time.sleep(0.02)
        seconds, busy, mib, message = refusing.result()
    if not message:
        sys.exit(f"{name} was not refused.")
    figures = f"{seconds:.2f} | {busy:.2f} | {mib:.0f} | {ffmpeg_bytes / MIB:.0f}"
    print(f"| {name} | {figures} | {message[:90]} |", flush=True)


def main() -> None:
    print("| Past the limit of | Seconds | CPU seconds | MiB | ffmpeg's MiB | Message |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, path in cases(Path(folder)):
            measure(name, path)


if __name__ == "__main__":
    main()
