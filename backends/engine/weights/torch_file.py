"""What `torch.save` writes: raw storages, and a pickle that says which tensor lies where.

Since torch 1.6 they are in a zip. Before, five pickles were followed by the storages.

The pickle is never unpickled. Its instructions are read as data, so nothing that it names is imported or called.
"""

import io
import itertools
import math
import pickletools
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from backends.engine.weights.safetensors_file import MAX_DIMENSIONS, over_limit
from backends.engine.weights.stored import Shape, StoredTensor, bytes_of
from backends.errors import BadInput
from backends.units import MIB

MAX_HEADER_BYTES = 2 * MIB
"""For the zip's directory and for the pickle."""
MAX_INSTRUCTIONS = 200_000
"""A tensor takes about 30."""
FLOAT_STORAGES = {"torch BFloat16Storage": "BF16", "torch HalfStorage": "F16", "torch FloatStorage": "F32"}
STORAGE_ITEM_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
"""The other kinds take a byte."""
LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
MAX_NESTING = 3
LOCAL_HEADER = struct.Struct("<4s22xHH")
_DAMAGE = (
    zipfile.BadZipFile,
    struct.error,
    NotImplementedError,
    OSError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
)

Locate = Callable[[str], tuple[int, int]]
"""From a storage's key to its offset and size in the file."""


class _View(NamedTuple):
    storage: Any
    start: int
    shape: Shape
    strides: Shape


class _HeaderReader(io.FileIO):
    """`zipfile` reads as large a directory as the file claims to have."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > MAX_HEADER_BYTES:
            raise over_limit(Path(str(self.name)), f"{MAX_HEADER_BYTES // MIB} MiB")
        return super().read(size)


def is_torch_file(start: bytes) -> bool:
    """Whether a file's first 24 bytes are those of either form."""
    return start.startswith(b"PK\3\4") or (start.startswith(b"\x80") and LEGACY_MAGIC in start)


def read_torch_file(path: Path) -> dict[str, StoredTensor]:
    """The float tensors of a state dict, with nested dicts' keys joined by dots. Other objects are left out."""
    with _HeaderReader(path) as file:
        try:
            is_legacy = LEGACY_MAGIC in file.read(24)
            views, locate = _read_legacy(path, file) if is_legacy else _read_zip(path, file)
            return {name: _tensor(path, locate, name, view) for name, view in views.items() if _holds_floats(view)}
        except _DAMAGE as error:
            raise BadInput(
                f"{path} is not a PyTorch weight file, or is cut off or damaged. Download it again."
            ) from error


def _read_zip(path: Path, file: _HeaderReader) -> tuple[dict[str, _View], Locate]:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def content(name: str) -> bytes:
        file.seek(_start_of(file, entries[name]))
        return file.read(entries[name].file_size)

    def locate(key: str) -> tuple[int, int]:
        entry = entries["data/" + key]
        return _start_of(file, entry), entry.file_size

    if "byteorder" in entries and content("byteorder") != b"little":
        raise ValueError("byteorder")
    return _views_in(_outline(path, io.BytesIO(content("data.pkl")))), locate


def _read_legacy(path: Path, file: _HeaderReader) -> tuple[dict[str, _View], Locate]:
    file.seek(0)
    pickles = io.BytesIO(file.read(MAX_HEADER_BYTES))
    _, _, _, state, keys = (_outline(path, pickles) for _ in range(5))  # After the magic, version and system.
    views = _views_in(state)
    # A storage is ("storage", kind, key, device, count, view of another), and lies after its count.
    storages = {view.storage[2]: view.storage for view in views.values() if type(view.storage[2]) is str}
    places = {}
    end = pickles.tell()
    for key in keys:
        _, kind, _, _, count, parent = storages[key]
        if parent is not None or type(count) is not int or count < 0:
            raise ValueError(key)
        nbytes = count * STORAGE_ITEM_BYTES.get(kind.rpartition(" ")[2].removesuffix("Storage"), 1)
        places[key] = (end + 8, nbytes)
        end += 8 + nbytes
    if end != file.seek(0, io.SEEK_END):
        raise ValueError("size")
    return views, places.__getitem__


def _views_in(state: Any) -> dict[str, _View]:
    def entries(values: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            yield prefix + name, value
            if isinstance(value, dict) and depth < MAX_NESTING:
                yield from entries(value, f"{prefix}{name}.", depth + 1)

    # One dict may be named many times over, so the walk is bounded too.
    bounded = itertools.islice(entries(state, "", 1), MAX_INSTRUCTIONS)
    return {name: value for name, value in bounded if isinstance(value, _View)}


def _start_of(file: _HeaderReader, entry: zipfile.ZipInfo) -> int:
    file.seek(entry.header_offset)
    mark, *lengths = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
    start: int = file.tell() + sum(lengths)
    is_inside = start + entry.file_size <= file.seek(0, io.SEEK_END)
    if mark != b"PK\3\4" or entry.compress_type != zipfile.ZIP_STORED or not is_inside:
        raise ValueError(entry.filename)
    return start


def _holds_floats(view: _View) -> bool:
    return type(view.storage[1]) is str and view.storage[1] in FLOAT_STORAGES


def _tensor(path: Path, locate: Locate, name: str, view: _View) -> StoredTensor:
    (_, kind, key, *_), start, shape, strides = view
    if len(shape) > MAX_DIMENSIONS or not all(type(each) is int and 0 <= each < 1 << 63 for each in (start, *shape)):
        raise ValueError(name)
    offset, nbytes = locate(key if type(key) is str else "")
    type_name = FLOAT_STORAGES[kind]
    if any(
        side > 1 and stride != math.prod(shape[axis + 1 :])
        for axis, (side, stride) in enumerate(zip(shape, strides, strict=True))
    ):
        raise BadInput(f"{path} does not store {name[:200]} row by row. Save it again with contiguous tensors.")
    if bytes_of(type_name, start + math.prod(shape)) > nbytes:
        raise ValueError(name)
    return StoredTensor(path, offset + bytes_of(type_name, start), type_name, tuple(shape))


def _outline(path: Path, pickled: BinaryIO) -> Any:
    """The next pickle's dicts, lists, tuples, constants and tensors, with None for any other object."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    for opcode, argument, _ in itertools.islice(pickletools.genops(pickled), MAX_INSTRUCTIONS):
        if opcode.name == "MARK":
            outer.append(stack)
            stack = []
        elif opcode.name.endswith(("PUT", "MEMOIZE")):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument or 0])
        elif opcode.name == "STOP":
            return stack.pop()
        else:
            taken = opcode.stack_before
            marked = []
            if pickletools.markobject in taken:
                taken = taken[: taken.index(pickletools.markobject)]
                marked = stack
                stack = outer.pop()
            operands = [stack.pop() for _ in taken][::-1] + marked
            stack += [_result(opcode.name, argument, operands)] * len(opcode.stack_after)
    raise over_limit(path, f"{MAX_INSTRUCTIONS:,} instructions")


def _result(instruction: str, argument: object, operands: list[Any]) -> object:
    match instruction, operands:
        case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
            return tuple(operands)
        case ("EMPTY_DICT", _) | ("REDUCE", ["collections OrderedDict", _]):
            return {}
        case "SETITEM" | "SETITEMS", [dict(target), *items]:
            target.update(pair for pair in zip(items[::2], items[1::2], strict=True) if type(pair[0]) is str)
            return target
        case "EMPTY_LIST", _:
            return []
        case "APPEND" | "APPENDS", [list(items), *added]:
            items.extend(added)
            return items
        case "STACK_GLOBAL", _:
            return " ".join(operands)
        case "REDUCE", ["torch._utils _rebuild_tensor_v2", [storage, start, shape, strides, *_]]:
            return _View(storage, start, shape, strides)
        case ("REDUCE", ["torch._utils _rebuild_parameter", [same, *_]]) | ("BINPERSID" | "BUILD", [same, *_]):
            return same
    return argument  # A constant, or the name of a class or function.
