"""Reads weights' bytes into ordinary memory.

Files are read, never mapped: Intel's driver crashes on a copy from a read-only mapping, and on Windows
a mapping counts against the page file and locks the file.
"""

import io
import os
from contextlib import ExitStack
from pathlib import Path

import torch

from backends.engine.weights.layout import Layout
from backends.engine.weights.stored import StoredTensor, bytes_of, changed_file

TORCH_TYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I64": torch.int64, "I32": torch.int32,
    "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
TYPE_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}
CAST_VALUES = 1 << 19  # Small enough to stay in the processor's cache between the read and the cast.


def fill(target: torch.Tensor, layout: Layout, start: int) -> None:
    """Fills a byte tensor with the layout's bytes from `start`, which must be aligned. Its `casts` are not done."""
    stop = start + len(target)
    with ExitStack() as stack:
        files: dict[Path, io.FileIO] = {}
        read: dict[tuple[Path, object], StoredTensor] = {}
        for tensor, offset in layout.offsets.items():
            first = max(start, offset)
            last = min(stop, offset + tensor.held_bytes)
            if first >= last:
                continue
            if tensor.path not in files:
                files[tensor.path] = stack.enter_context(_open(tensor.path))
            _read_part(files[tensor.path], tensor, first - offset, target[first - start : last - start])
            read[tensor.path, tensor.stamp] = tensor
        for tensor in read.values():  # Afterwards, so that a write during the reading shows too.
            tensor.require_unchanged(os.fstat(files[tensor.path].fileno()))


def _open(path: Path) -> io.FileIO:
    try:
        return io.FileIO(path)
    except FileNotFoundError as error:
        raise changed_file(path) from error


def _read_part(file: io.FileIO, tensor: StoredTensor, skip_bytes: int, target: torch.Tensor) -> None:
    if not tensor.is_cast_on_host:
        file.seek(tensor.offset + skip_bytes)
        _read_exactly(file, target)
        return
    values = target.view(TORCH_TYPES[tensor.held_type])
    file.seek(tensor.offset + bytes_of(tensor.type, skip_bytes // values.element_size()))
    scratch = torch.empty(min(len(values), CAST_VALUES), dtype=TORCH_TYPES[tensor.type])
    for part in values.split(CAST_VALUES):
        _read_exactly(file, scratch[: len(part)].view(torch.uint8))
        part.copy_(scratch[: len(part)])


def _read_exactly(file: io.FileIO, target: torch.Tensor) -> None:
    view = target.numpy().data
    while len(view):
        count = file.readinto(view)
        if not count:
            raise changed_file(Path(str(file.name)))
        view = view[count:]
