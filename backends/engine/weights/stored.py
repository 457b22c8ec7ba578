"""Where a weight's bytes lie and how they are encoded."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from backends.errors import JobFailed

# Type name -> (values per block, bytes per block).
PLAIN_TYPES = {
    "F64": (1, 8), "F32": (1, 4), "F16": (1, 2), "BF16": (1, 2), "F8_E4M3": (1, 1), "F8_E5M2": (1, 1),
    "I64": (1, 8), "I32": (1, 4), "I16": (1, 2), "I8": (1, 1), "U8": (1, 1), "BOOL": (1, 1),
}  # fmt: skip
GGML_TYPES = {
    "Q4_0": (32, 18), "Q4_1": (32, 20), "Q5_0": (32, 22), "Q5_1": (32, 24), "Q8_0": (32, 34),
    "Q2_K": (256, 84), "Q3_K": (256, 110), "Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210),
    "IQ4_NL": (32, 18), "IQ4_XS": (256, 136),
}  # fmt: skip
TYPES = PLAIN_TYPES | GGML_TYPES
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
FP8_TYPES = ("F8_E4M3", "F8_E5M2")
TYPE_OF_DTYPE = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}

Shape = tuple[int, ...]
Stamp = tuple[int, int]
"""A file's size and modification time."""


def bytes_of(type_name: str, count: int) -> int:
    """The size of so many values of a type."""
    values, nbytes = TYPES[type_name]
    return count // values * nbytes


def stamp_of(status: os.stat_result) -> Stamp:
    """What changes when a file is replaced or written to."""
    return status.st_size, status.st_mtime_ns


def changed_file(path: Path) -> JobFailed:
    """The error for a file whose header no longer says where its tensors lie."""
    return JobFailed(f"{path} changed or was removed while the job was using it. Run the job again.")


@dataclass(frozen=True)
class StoredTensor:
    """A run of bytes in a file, with its type and shape."""

    path: Path
    offset: int
    type: str
    shape: Shape
    cast: str | None = None
    """A float type to convert to on the way from the file, so that fp32 files cost no more to stream."""
    stamp: Stamp | None = None
    """Its file's, when the header was read. None for our own caches, which are named after their content."""

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def file_bytes(self) -> int:
        return bytes_of(self.type, self.count)

    @property
    def held_type(self) -> str:
        """Its type in memory, after any cast."""
        return self.cast or self.type

    @cached_property
    def held_bytes(self) -> int:
        return bytes_of(self.held_type, self.count)

    @property
    def is_cast_on_host(self) -> bool:
        """A cast between the two 16-bit types is left to the device, which does it in place and far faster."""
        return self.held_bytes != self.file_bytes

    def read_bytes(self) -> bytes:
        """The tensor as its file holds it."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            raw = file.read(self.file_bytes)
            self.require_unchanged(os.fstat(file.fileno()))
        return raw

    def require_unchanged(self, status: os.stat_result) -> None:
        """Stops the job unless `status` is that of the file whose header described this tensor."""
        if self.stamp is not None and self.stamp != stamp_of(status):
            raise changed_file(self.path)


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
class ScaleBlocks:
    """The part of a matrix that each of its [row blocks, column blocks] scales covers."""

    rows: int
    columns: int
    first_row: int = 0
    """Where the weight starts in the matrix that the scales were made for."""


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * up @ down` to a weight. A layer computes it beside its own matmul."""

    down: "Weight"
    up: "Weight"
    scale: float


@dataclass(frozen=True)
class Delta:
    """An update that is merged into a weight each time the weight is dequantized.

    It is `strength * scale` times one factor (a difference or a LoRA), or times the product of two: element by
    element (LoHa) or Kronecker's (LoKr).
    """

    factors: tuple[tuple["Weight", ...], ...]
    """Each is a matrix, or two whose matrix product it is."""
    strength: float
    scale: float = 1.0
    is_kronecker: bool = False
    magnitude: "Weight | None" = None
    """DoRA's: the norm that each row has after the update, or each column if its shape is [1, columns]."""
    first_row: int = 0
    """Where the weight starts in the layer that the update was made for, which may stack several."""

    @property
    def has_column_magnitudes(self) -> bool:
        """Whether it is a DoRA with one magnitude for each input."""
        return self.magnitude is not None and self.magnitude.shape[:1] == (1,) and self.magnitude.count > 1

    def weights(self) -> Iterator["Weight"]:
        """Everything that the update is computed from."""
        for factor in self.factors:
            yield from factor
        if self.magnitude:
            yield self.magnitude


@dataclass(frozen=True)
class Weight:
    """One parameter of a model: its values, what decodes them, and the LoRA updates that apply to it."""

    shape: Shape
    data: StoredTensor
    scale: StoredTensor | None = None
    """For 8-bit data: one factor, one per row, or one for each of `scale_blocks`."""
    nf4: NF4 | None = None
    low_ranks: tuple[LowRank, ...] = ()
    deltas: tuple[Delta, ...] = ()
    scale_blocks: ScaleBlocks | None = None
    rotation: int = 0
    """ConvRot's group size: the scaled data is the weight with each run of so many columns rotated."""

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
        """Everything that has to be on the device to use it."""
        yield self.data
        if self.scale:
            yield self.scale
        if nf4 := self.nf4:
            yield from filter(None, (nf4.codebook, nf4.absmax, nf4.nested_codebook, nf4.nested_absmax))
        for low_rank in self.low_ranks:
            yield from low_rank.down.tensors()
            yield from low_rank.up.tensors()
        for delta in self.deltas:
            for part in delta.weights():
                yield from part.tensors()

    def is_ready_as(self, type_name: str) -> bool:
        """Whether the held bytes can be used as they are."""
        return self.data.held_type == type_name and not (self.scale or self.nf4 or self.deltas)

    def rows(self, start: int, count: int) -> "Weight":
        """Some rows of a matrix with their updates, to be read without the rest.

        Not for NF4, whose scales span rows, nor with a DoRA that normalises columns.
        """
        shape = (count, *self.shape[1:])
        skipped = bytes_of(self.data.type, start * math.prod(self.shape[1:]))
        scale = self.scale
        blocks = self.scale_blocks
        if blocks:
            blocks = replace(blocks, first_row=blocks.first_row + start)
        elif scale and scale.count > 1:
            scale = replace(scale, offset=scale.offset + bytes_of(scale.type, start), shape=(count,))
        return replace(
            self,
            shape=shape,
            data=replace(self.data, offset=self.data.offset + skipped, shape=shape),
            scale=scale,
            scale_blocks=blocks,
            low_ranks=tuple(replace(update, up=update.up.rows(start, count)) for update in self.low_ranks),
            deltas=tuple(replace(delta, first_row=delta.first_row + start) for delta in self.deltas),
        )

    def bare(self) -> "Weight":
        """The weight without its updates."""
        return replace(self, low_ranks=(), deltas=())

    def merged(self) -> "Weight":
        """The weight with its LoRAs as deltas, for a use that has no side matmul."""
        if not self.low_ranks:
            return self
        pairs = tuple(Delta(((update.up, update.down),), update.scale) for update in self.low_ranks)
        return replace(self, low_ranks=(), deltas=self.deltas + pairs)

    def held_as(self, type_name: str) -> "Weight":
        """The weight converted to another float type as it is loaded, where that loses nothing that matters."""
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
    """The files that the weights lie in. A placeholder has none."""
    # Comparing paths is slow, and thousands of tensors share a few.
    paths = {str(tensor.path): tensor.path for weight in weights.values() for tensor in weight.tensors()}
    return set(paths.values()) - {Path()}


@cache
def placeholder(shape: Shape, type_name: str) -> Weight:
    """Stands for a weight that is not on disk yet, so that a plan can count its bytes."""
    return Weight(shape, StoredTensor(Path(), 0, type_name, shape))


def placeholders(shapes: Mapping[str, Shape], type_name: str = "BF16") -> dict[str, Weight]:
    """A `placeholder` for each weight of a network."""
    return {name: placeholder(shape, type_name) for name, shape in shapes.items()}
