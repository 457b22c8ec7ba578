"""The safetensors container: a length, a JSON header, then the tensors' bytes."""

import itertools
import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backends.engine.weights.stored import PLAIN_TYPES, Shape, StoredTensor, bytes_of
from backends.errors import BadInput
from backends.units import MIB

MAX_HEADER_BYTES = 16 * MIB
MAX_DIMENSIONS = 8


def cut_off(path: Path, needed_bytes: int) -> BadInput:
    """The error for a file that is shorter than its header says."""
    return BadInput(
        f"{path} is cut off: it has {path.stat().st_size:,} bytes and needs {needed_bytes:,}. Download it again."
    )


def over_limit(path: Path, limit: str) -> BadInput:
    """The error for a header beyond any real model's."""
    return BadInput(f"{path} has a header that is damaged, or over the limit of {limit}. Download it again.")


def unreadable(path: Path, name: str, type_name: object, editions: str) -> BadInput:
    """The error for a tensor of a type that we cannot dequantize."""
    return BadInput(
        f"{path} stores {name[:200]} as {str(type_name)[:40]}, which Shoehorn cannot read. "
        f"Use a {editions} edition of the model."
    )


def check_places(path: Path, tensors: Mapping[str, StoredTensor]) -> None:
    """Each tensor lies inside the file, and none on another."""
    spans = sorted((each.offset, each.offset + each.file_bytes) for each in tensors.values())
    if (end := max((stop for _, stop in spans), default=0)) > path.stat().st_size:
        raise cut_off(path, end)
    if any(start < earlier[1] and start < stop for earlier, (start, stop) in itertools.pairwise(spans)):
        raise BadInput(f"{path} has a damaged header: its tensors overlap. Download it again.")


def read_safetensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The file's tensors and its metadata."""
    size = path.stat().st_size
    damaged = f"{path} is not a safetensors or GGUF file, or its header is damaged. Download it again."
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES and file.read(1) == b"{":
            raise over_limit(path, f"{MAX_HEADER_BYTES // MIB} MiB")
        if size < 8 or length > MAX_HEADER_BYTES:
            raise BadInput(damaged)
        if 8 + length > size:
            raise cut_off(path, 8 + length)
        raw = file.read(length)
    try:
        header = json.loads(raw)
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors = {name: _tensor(path, name, entry, 8 + length) for name, entry in header.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise BadInput(damaged) from error
    check_places(path, tensors)
    return tensors, metadata


def _tensor(path: Path, name: str, entry: dict[str, Any], data_start: int) -> StoredTensor:
    if entry["dtype"] not in PLAIN_TYPES:
        raise unreadable(path, name, entry["dtype"], "16-bit, FP8, NF4 or GGUF")
    start, stop = entry["data_offsets"]
    shape = tuple(entry["shape"])
    if len(shape) > MAX_DIMENSIONS or not all(
        type(number) is int and 0 <= number < 1 << 63 for number in (start, stop, *shape)
    ):
        raise ValueError(name)
    tensor = StoredTensor(path, data_start + start, entry["dtype"], shape)
    if tensor.file_bytes != stop - start:
        raise ValueError(name)
    return tensor


def safetensors_header(tensors: Mapping[str, tuple[str, Shape]], metadata: Mapping[str, str]) -> bytes:
    """The start of a file whose tensors follow in this order, so that they can be written one by one."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, (type_name, shape) in tensors.items():
        end = offset + bytes_of(type_name, math.prod(shape))
        header[name] = {"dtype": type_name, "shape": shape, "data_offsets": (offset, end)}
        offset = end
    raw = json.dumps(header).encode()
    raw += b" " * (-len(raw) % 8)
    return struct.pack("<Q", len(raw)) + raw
