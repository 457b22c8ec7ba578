"""The GGUF container's header.

`gguf.GGUFReader` makes an array for every token of an embedded vocabulary and keeps the file mapped.
A request is checked before each job, so the header is read here, quickly and with limits.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGMLQuantizationType, GGUFValueType

from backends.engine.weights.safetensors_file import MAX_DIMENSIONS, check_places, cut_off, over_limit, unreadable
from backends.engine.weights.stored import TYPES, StoredTensor
from backends.errors import BadInput
from backends.units import MIB

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 * MIB
MAX_ENTRIES = 50_000
"""Of tensors, and of metadata keys."""
MAX_ARRAY_ITEMS = 1_500_000
"""In all arrays together. UMT5's vocabulary takes a million."""
MAX_NESTING = 8
SHAPE_OVERRIDE = "comfy.gguf.orig_shape."

_SCALARS: dict[int, str] = {
    GGUFValueType.UINT8: "B", GGUFValueType.INT8: "b", GGUFValueType.UINT16: "H", GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I", GGUFValueType.INT32: "i", GGUFValueType.UINT64: "Q", GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f", GGUFValueType.FLOAT64: "d", GGUFValueType.BOOL: "?",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


class _Cursor:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.file = file
        self.position = 0
        self._items = 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > MAX_HEADER_BYTES:
            raise over_limit(self.path, f"{MAX_HEADER_BYTES // MIB} MiB")
        raw = self.file.read(count)
        if len(raw) < count:
            raise cut_off(self.path, self.position)
        return raw

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        raw = self.take(struct.calcsize(code) * count)
        return struct.unpack(f"<{count}{code}", raw)

    def whole(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def count(self, width: int, limit: int, what: str) -> int:
        number = self.whole(width)
        if number > limit:
            raise over_limit(self.path, f"{limit:,} {what}")
        return number

    def text(self) -> str:
        return self.take(self.whole(8)).decode(errors="replace")

    def texts(self, count: int) -> list[str]:
        """From large reads, since a vocabulary has hundreds of thousands."""
        found: list[str] = []
        while len(found) < count:
            found.append(self.text())  # The one that the last read cut, of whatever length.
            raw = self.file.read(min(MIB, 16 * (count - len(found))))
            at = 0
            unpack = _LENGTH.unpack_from
            size = len(raw)
            for _ in range(count - len(found)):
                if at + 8 > size or (end := at + 8 + unpack(raw, at)[0]) > size:
                    break
                found.append(raw[at + 8 : end].decode("utf-8", "replace"))
                at = end
            self.file.seek(self.position)
            self.take(at)
        return found

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.numbers(_SCALARS[kind], 1)[0]
        kind = self.whole(4)
        length = self.whole(8)
        self._items += length
        if self._items > MAX_ARRAY_ITEMS or depth == MAX_NESTING:
            raise over_limit(self.path, f"{MAX_ARRAY_ITEMS:,} array items, nested {MAX_NESTING} deep")
        if kind == GGUFValueType.STRING:
            return self.texts(length)
        if kind == GGUFValueType.ARRAY:
            return [self.value(kind, depth + 1) for _ in range(length)]
        return self.numbers(_SCALARS[kind], length)


def read_gguf(path: Path) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The file's tensors, with shapes in torch's order, and its metadata."""
    try:
        with path.open("rb") as file:
            tensors, metadata = _read_header(_Cursor(path, file))
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path} has a damaged GGUF header ({error}). Download it again.") from error
    check_places(path, tensors)
    return tensors, metadata


def _tensor_entry(cursor: _Cursor) -> tuple[str, tuple[int, ...], int, int]:
    """A tensor's name, dimensions, type and offset."""
    name = cursor.text()
    dimensions = cursor.numbers("Q", cursor.count(4, MAX_DIMENSIONS, "dimensions"))
    return name, dimensions, cursor.whole(4), cursor.whole(8)


def _read_header(cursor: _Cursor) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    path = cursor.path
    magic = cursor.take(4)
    version = cursor.whole(4)
    if magic != MAGIC:
        raise ValueError("it does not start with GGUF")
    if version not in (2, 3):
        kind = "big-endian GGUF" if version and not version & 0xFFFF else f"GGUF version {version}"
        raise BadInput(f"{path} is {kind}, and Shoehorn reads little-endian versions 2 and 3. Use another edition.")
    tensor_count = cursor.count(8, MAX_ENTRIES, "tensors")
    value_count = cursor.count(8, MAX_ENTRIES, "keys")
    metadata = {cursor.text(): cursor.value(cursor.whole(4)) for _ in range(value_count)}
    if metadata.get("split.count", 0) > 1:
        raise BadInput(f"{path} is one part of a split GGUF. Join the parts with `llama-gguf-split --merge`.")
    entries = [_tensor_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError("its alignment is not a power of two")
    data_start = cursor.position + -cursor.position % alignment
    tensors = {}
    for name, dimensions, type_id, offset in entries:
        type_name = _TYPE_NAMES.get(type_id, f"type {type_id}")  # Forks of llama.cpp add their own.
        if type_name not in TYPES:
            raise unreadable(path, name, type_name, "Q2_K to Q8_0, or IQ4")
        shape = tuple(metadata.get(SHAPE_OVERRIDE + name, dimensions[::-1]))
        if len(shape) > MAX_DIMENSIONS or not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError(f"the shape of {name[:200]}")
        if math.prod(shape) != math.prod(dimensions) or math.prod(dimensions[:1]) % TYPES[type_name][0]:
            raise ValueError(f"the shape of {name[:200]}")
        if name in tensors or offset % alignment:
            raise ValueError(f"the place of {name[:200]}")
        tensors[name] = StoredTensor(path, data_start + offset, type_name, shape)
    return tensors, metadata
