"""How much of some files the system has in RAM, which decides how fast they load."""

import ctypes
import mmap
import sys
from collections.abc import Collection
from pathlib import Path

SAMPLES = 16


def cached_share(paths: Collection[Path]) -> float:
    """From a few pages of each, none of which is read. Only Linux will say."""
    if sys.platform != "linux":
        return 0.0
    try:
        sizes = {path: path.stat().st_size for path in paths}
        return sum(_share(path, size) * size for path, size in sizes.items()) / max(sum(sizes.values()), 1)
    except (OSError, ValueError):
        return 0.0


def _share(path: Path, size: int) -> float:
    mincore = ctypes.CDLL(None).mincore
    state = ctypes.c_ubyte()
    found = 0
    with path.open("rb") as file:
        for number in range(SAMPLES):
            offset = size * (2 * number + 1) // (2 * SAMPLES) // mmap.PAGESIZE * mmap.PAGESIZE
            with mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY, offset=offset) as page:
                address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
                found += mincore(address, ctypes.c_size_t(1), ctypes.byref(state)) == 0 and state.value & 1
    return found / SAMPLES
