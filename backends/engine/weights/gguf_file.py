"""The GGUF container's header.

`gguf.GGUFReader` makes an array for every token of an embedded vocabulary and keeps the file mapped.
A request is checked before each job, so the header is read here, quickly and with limits.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGMLQuantizationType, GGUFValueType

from backends.engine.weights.safetensors_file import cut_off
from backends.engine.weights.stored import TYPES, StoredTensor
from backends.errors import BadInput
from backends.units import MIB

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 * MIB
MAX_ENTRIES = 2_000_000
MAX_DIMENSIONS = 8
SHAPE_OVERRIDE = "comfy.gguf.orig_shape."

_SCALARS: dict[int, str] = {
    GGUFValueType.UINT8: "B", GGUFValueType.INT8: "b", GGUFValueType.UINT16: "H", GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I", GGUFValueType.INT32: "i", GGUFValueType.UINT64: "Q", GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f", GGUFValueType.FLOAT64: "d", GGUFValueType.BOOL: "?",
}  # fmt: skip


class _Cursor:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file, self.position = path, file, 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > MAX_HEADER_BYTES:
            raise ValueError("the header is too long")
        raw = self.file.read(count)
        if len(raw) < count:
            raise cut_off(self.path, self.position)
        return raw

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        raw = self.take(struct.calcsize(code) * count)
        return struct.unpack(f"<{count}{code}", raw)

    def count(self, width: int, limit: int = MAX_ENTRIES) -> int:
        number = int.from_bytes(self.take(width), "little")
        if number > limit:
            raise ValueError("a count is out of range")
        return number

    def text(self) -> str:
        return self.take(self.count(8, MAX_HEADER_BYTES)).decode(errors="replace")

    def value(self) -> Any:
        kind = self.count(4)
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.numbers(_SCALARS[kind], 1)[0]
        kind, length = self.count(4), self.count(8)
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(length)]
        return self.numbers(_SCALARS[kind], length)


def read_gguf(path: Path) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The file's tensors, with shapes in torch's order, and its metadata."""
    try:
        with path.open("rb") as file:
            tensors, metadata = _read_header(_Cursor(path, file))
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise BadInput(f"{path} has a damaged GGUF header ({error}). Download it again.") from error
    end = max((tensor.offset + tensor.file_bytes for tensor in tensors.values()), default=0)
    if end > path.stat().st_size:
        raise cut_off(path, end)
    return tensors, metadata


def _read_header(cursor: _Cursor) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    if cursor.take(4) != MAGIC or cursor.count(4) not in (2, 3):
        raise ValueError("not GGUF version 2 or 3")
    tensor_count, value_count = cursor.count(8), cursor.count(8)
    metadata = {cursor.text(): cursor.value() for _ in range(value_count)}
    entries = [
        (cursor.text(), cursor.numbers("Q", cursor.count(4, MAX_DIMENSIONS)), cursor.count(4),
         cursor.numbers("Q", 1)[0])
        for _ in range(tensor_count)
    ]  # fmt: skip
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("a bad alignment")
    data_start = cursor.position + -cursor.position % alignment
    tensors = {}
    for name, dimensions, type_id, offset in entries:
        type_name = GGMLQuantizationType(type_id).name
        if type_name not in TYPES:
            raise BadInput(
                f"{cursor.path} stores {name} as {type_name}, which Shoehorn cannot read. "
                "Use a Q2_K to Q8_0 edition of the model."
            )
        shape = tuple(int(side) for side in metadata.get(SHAPE_OVERRIDE + name, dimensions[::-1]))
        if math.prod(shape) != math.prod(dimensions) or math.prod(shape) % TYPES[type_name][0]:
            raise ValueError(f"the shape of {name}")
        tensors[name] = StoredTensor(cursor.path, data_start + offset, type_name, shape)
    return tensors, metadata
