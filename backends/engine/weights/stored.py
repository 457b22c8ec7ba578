"""Where a weight's bytes lie and how they are encoded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

# Type name -> (values per block, bytes per block).
PLAIN_TYPES = {
    "F64": (1, 8), "F32": (1, 4), "F16": (1, 2), "BF16": (1, 2), "F8_E4M3": (1, 1), "F8_E5M2": (1, 1),
    "I64": (1, 8), "I32": (1, 4), "I16": (1, 2), "I8": (1, 1), "U8": (1, 1), "BOOL": (1, 1),
}  # fmt: skip
GGML_TYPES = {
    "Q4_0": (32, 18), "Q4_1": (32, 20), "Q5_0": (32, 22), "Q5_1": (32, 24), "Q8_0": (32, 34),
    "Q2_K": (256, 84), "Q3_K": (256, 110), "Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210),
}  # fmt: skip
TYPES = PLAIN_TYPES | GGML_TYPES
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
FP8_TYPES = ("F8_E4M3", "F8_E5M2")
TYPE_OF_DTYPE = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}

Shape = tuple[int, ...]


def bytes_of(type_name: str, count: int) -> int:
    values, nbytes = TYPES[type_name]
    return count // values * nbytes


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    type: str
    shape: Shape
    cast: str | None = None
    """A float type to convert to on the way from the file, so that fp32 files cost no more to stream."""

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def file_bytes(self) -> int:
        return bytes_of(self.type, self.count)

    @property
    def held_type(self) -> str:
        return self.cast or self.type

    @cached_property
    def held_bytes(self) -> int:
        return bytes_of(self.held_type, self.count)

    @property
    def is_cast_on_host(self) -> bool:
        """A cast between the two 16-bit types is left to the device, which does it in place and far faster."""
        return self.held_bytes != self.file_bytes

    def read_bytes(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.file_bytes)


@dataclass(frozen=True)
class NF4:
    """bitsandbytes' 4-bit layout: a code per value, a scale per block, and scales that may be coded too."""

    codebook: StoredTensor
    absmax: StoredTensor
    block_size: int
    nested_codebook: StoredTensor | None = None
    nested_absmax: StoredTensor | None = None
    nested_block_size: int = 256
    nested_offset: float = 0.0


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * up @ down` to a weight."""

    down: "Weight"
    up: "Weight"
    scale: float


@dataclass(frozen=True)
class Delta:
    """Adds `scale * difference` to a weight."""

    difference: "Weight"
    scale: float


@dataclass(frozen=True)
class Weight:
    """One parameter of a model: its values, what decodes them, and the LoRA updates that apply to it."""

    shape: Shape
    data: StoredTensor
    scale: StoredTensor | None = None
    """For 8-bit data: one factor, or one per row."""
    nf4: NF4 | None = None
    low_ranks: tuple[LowRank, ...] = ()
    deltas: tuple[Delta, ...] = ()

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def packing(self) -> str | None:
        """The name of the lossy encoding, or None for plain floats."""
        if self.nf4:
            return "nf4"
        if self.data.type in FLOAT_TYPES:
            return None
        if self.data.type in FP8_TYPES:
            return "fp8"
        return "int8" if self.data.type == "I8" else self.data.type

    @property
    def is_readable(self) -> bool:
        """Whether the bytes decode to real numbers; bare integers do not."""
        return self.data.type in (*FLOAT_TYPES, *FP8_TYPES, *GGML_TYPES) or bool(self.scale or self.nf4)

    def tensors(self) -> Iterator[StoredTensor]:
        yield self.data
        if self.scale:
            yield self.scale
        if nf4 := self.nf4:
            yield from filter(None, (nf4.codebook, nf4.absmax, nf4.nested_codebook, nf4.nested_absmax))
        for low_rank in self.low_ranks:
            yield from low_rank.down.tensors()
            yield from low_rank.up.tensors()
        for delta in self.deltas:
            yield from delta.difference.tensors()

    def is_ready_as(self, type_name: str) -> bool:
        """Whether the held bytes can be used as they are."""
        return self.data.held_type == type_name and not (self.scale or self.nf4 or self.deltas)

    def rows(self, start: int, count: int) -> "Weight":
        """Some rows of a matrix, to be read without the rest. Not for NF4, whose scales span rows."""
        shape = (count, *self.shape[1:])
        skipped = bytes_of(self.data.type, start * math.prod(self.shape[1:]))
        data = replace(self.data, offset=self.data.offset + skipped, shape=shape)
        scale = self.scale
        if scale and scale.count > 1:
            scale = replace(scale, offset=scale.offset + bytes_of(scale.type, start), shape=(count,))
        return Weight(shape, data, scale)

    def held_as(self, type_name: str) -> "Weight":
        # Rounding before a delta is added would swallow the small ones.
        if self.packing or self.deltas or self.data.type == type_name:
            return self
        if type_name not in self._casts:
            self._casts[type_name] = replace(self, data=replace(self.data, cast=type_name))
        return self._casts[type_name]

    @cached_property
    def _casts(self) -> dict[str, "Weight"]:
        """The page plans again at every change of a form, over thousands of weights."""
        return {}

    def expanded_bytes(self, type_name: str) -> int:
        """The device memory that using this weight as `type_name` takes, beside what is held."""
        updates = sum(update.down.count + update.up.count for update in self.low_ranks)
        own = 0 if self.is_ready_as(type_name) else bytes_of(type_name, self.count)
        return own + 8 * updates


Weights = Mapping[str, Weight]


def under(weights: Weights, prefix: str) -> dict[str, Weight]:
    """The weights whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def paths_of(weights: Weights) -> set[Path]:
    """A placeholder has none."""
    return {tensor.path for weight in weights.values() for tensor in weight.tensors()} - {Path()}


@cache
def placeholder(shape: Shape, type_name: str) -> Weight:
    """Stands for a weight that is not on disk yet, so that a plan can count its bytes."""
    return Weight(shape, StoredTensor(Path(), 0, type_name, shape))
