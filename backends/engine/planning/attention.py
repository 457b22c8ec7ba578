"""The lossy attention backends, as the planner knows them: what each supports, needs and must agree with."""

import os
from collections.abc import Callable, Container
from dataclasses import dataclass

from backends.engine.kernels.attention.tiles import Tile
from backends.errors import BadInput
from backends.units import MIB

SAGE_HEADS = 8
"""SageAttention makes several copies of its operands, so it gets this many key heads at a time."""
GROUP = 32
"""Keys that one centroid stands for, where sparse attention skips their block."""
PLAIN_KEY_BLOCK = 64
GATHERED_BYTES = 224 * MIB
"""The most keys and values that it has copied at once."""
SAMPLE_BLOCKS = 6
"""Blocks of queries on which each layer checks sparse attention against dense."""
LEAST_SPARSE_TOKENS = 8192
"""With fewer, choosing and checking the blocks costs what skipping them saves."""
ERROR_BOUND = 0.05
"""For each head's sampled rows. SpargeAttn's tuning uses a bound of this size."""
HOPED_SHARE = 0.25
"""Of the blocks, at the fast end of a plan's range. Sparse VideoGen keeps as much of Wan's attention."""


@dataclass(frozen=True)
class Sizes:
    """Of one call."""

    head_dim: int
    key_heads: int
    keys: int
    queries: int
    """For each key head."""
    tile: Tile
    """Of our kernel, where that is used."""


@dataclass(frozen=True)
class Backend:
    """What one kind of attention declares about itself."""

    description: str
    head_dims: Container[int]
    workspace_bytes: Callable[[Sizes], int]
    reference: str | None
    """The backend that it must agree with before it is used. None is torch's own attention."""
    assumed_gain: float = 1.0
    """For a GeForce that has not been autotuned."""


def plain_query_block(tokens: int) -> int:
    """Plain torch copies a block's keys together, which only pays if many queries share them."""
    return 2048 if tokens >= 1 << 16 else 1024


def _int8_bytes(sizes: Sizes) -> int:
    return (2 if sizes.tile.has_fp8 else 3) * sizes.head_dim * sizes.key_heads * sizes.keys


def _sage_bytes(sizes: Sizes) -> int:
    return 8 * sizes.head_dim * min(sizes.key_heads, SAGE_HEADS) * (sizes.keys + sizes.queries)


def _selection_bytes(sizes: Sizes, query_block: int, key_block: int) -> int:
    """The centroids, and for each block of queries each block of keys' rank, in four forms."""
    query_blocks = max(-(-sizes.queries // query_block), SAMPLE_BLOCKS)
    return sizes.key_heads * (
        11 * sizes.head_dim * (sizes.keys // GROUP) + 16 * query_blocks * (sizes.keys // key_block)
    )


def _sparse_bytes(sizes: Sizes) -> int:
    return _int8_bytes(sizes) + _selection_bytes(sizes, sizes.tile.queries, sizes.tile.keys)


def _plain_sparse_bytes(sizes: Sizes) -> int:
    """A chunk is padded to whole blocks, and the centroids are held a second time, by head."""
    block = plain_query_block(sizes.keys)
    copied_rows = sizes.queries + 4 * block + 3 * sizes.keys // GROUP
    return (
        GATHERED_BYTES
        + 2 * sizes.head_dim * sizes.key_heads * copied_rows
        + _selection_bytes(sizes, block, PLAIN_KEY_BLOCK)
    )


BACKENDS = {
    "8-bit": Backend("attention in 8 bits", (32, 64, 128), _int8_bytes, None, 1.3),
    "sage": Backend("attention in 8 bits, by SageAttention", (128,), _sage_bytes, None, 1.7),
    "sparse": Backend("block-sparse attention", (32, 64, 128), _sparse_bytes, "plain sparse"),
    "plain sparse": Backend("block-sparse attention", range(1, 257), _plain_sparse_bytes, None),
}


@dataclass(frozen=True)
class SparseOverrides:
    """For benchmarks: random weights have no sparsity, and the starter has too few tokens for the usual blocks."""

    share: float | None = None
    """Of the blocks, kept whatever the check finds."""
    block: int | None = None
    """Tokens in a block, on the plain path."""

    @classmethod
    def from_environment(cls) -> "SparseOverrides":
        """Reads SHOEHORN_DRAFT_SHARE and SHOEHORN_DRAFT_BLOCK."""
        share = os.environ.get("SHOEHORN_DRAFT_SHARE", "").strip()
        block = os.environ.get("SHOEHORN_DRAFT_BLOCK", "").strip()
        if share not in ("", "0.125", "0.25", "0.5"):
            raise BadInput(f"SHOEHORN_DRAFT_SHARE is {share!r}. Use 0.125, 0.25 or 0.5, or leave it unset.")
        if block not in ("", "4", "8", "16", "32", "64"):
            raise BadInput(f"SHOEHORN_DRAFT_BLOCK is {block!r}. Use 4, 8, 16, 32 or 64, or leave it unset.")
        return cls(float(share) if share else None, int(block) if block else None)

    @property
    def least_tokens(self) -> int:
        """The shortest sequence on which attention is sparse."""
        return 8 * self.block if self.block else LEAST_SPARSE_TOKENS


def sparse_time_share(backend: str, kept_share: float) -> float:
    """Over dense attention's time. The centroids and the check come on top, and plain torch copies what it keeps."""
    if kept_share >= 1:
        return 1.05
    return 0.1 + kept_share * (1.1 if backend == "sparse" else 1.6)
