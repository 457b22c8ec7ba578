"""The safetensors container: a length, a JSON header, then the tensors' bytes."""

import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backends.engine.weights.stored import PLAIN_TYPES, Shape, StoredTensor, bytes_of
from backends.errors import BadInput
from backends.units import MIB

MAX_HEADER_BYTES = 32 * MIB


def cut_off(path: Path, needed_bytes: int) -> BadInput:
    return BadInput(
        f"{path} is cut off: it has {path.stat().st_size:,} bytes and needs {needed_bytes:,}. Download it again."
    )


def read_safetensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The file's tensors and its metadata."""
    size = path.stat().st_size
    damaged = f"{path} is not a safetensors or GGUF file, or its header is damaged. Download it again."
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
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
    end = max((tensor.offset + tensor.file_bytes for tensor in tensors.values()), default=0)
    if end > size:
        raise cut_off(path, end)
    return tensors, metadata


def _tensor(path: Path, name: str, entry: dict[str, Any], data_start: int) -> StoredTensor:
    if entry["dtype"] not in PLAIN_TYPES:
        raise BadInput(
            f"{path} stores {name} as {entry['dtype']}, which Shoehorn cannot read. "
            "Use a 16-bit, FP8, NF4 or GGUF edition of the model."
        )
    start, stop = entry["data_offsets"]
    shape = tuple(entry["shape"])
    if not all(type(number) is int and number >= 0 for number in (start, stop, *shape)):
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
