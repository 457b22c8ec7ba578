"""Our own 8-bit attention, for cards with Triton."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.engine.kernels.attention import triton_int8

MEAN_ROWS = 512
"""Any constant may be taken from the keys, so a sample's mean will do."""


@dataclass(frozen=True)
class Tile:
    has_fp8: bool
    queries: int
    keys: int
    warps: int
    has_descriptors: bool = False


TILES = (
    Tile(True, 64, 128, 4, has_descriptors=True),
    Tile(True, 128, 64, 8),
    Tile(False, 128, 64, 8),
    Tile(False, 64, 64, 4),
)
"""A card's trial picks one. RTX 30 has no FP8, and keeps its values in 16 bits."""


def attention_over(tile: Tile, key: Tensor, value: Tensor, key_heads: int) -> Callable[[Tensor], Tensor]:
    """Rounds the keys and values once, for any number of chunks of queries."""
    width, blocks = key.shape[1] // key_heads, cdiv(len(key), tile.keys)
    mean, value_scales, value_type = key[:: cdiv(len(key), MEAN_ROWS)].mean(0, dtype=torch.float32), None, value.dtype
    if tile.has_fp8:
        value_scales = torch.linalg.vector_norm(value, torch.inf, dim=0).float().add_(1e-30).div_(448)
        value_type = torch.float8_e4m3fn
    key_scales = mean.new_empty(key_heads * blocks)
    keys = key.new_empty(key_heads * blocks * tile.keys, width, dtype=torch.int8)
    values = key.new_empty(key_heads * blocks * width, tile.keys, dtype=value_type)
    triton_int8.quantize_block[blocks, key_heads](
        key, value, mean, value_scales, keys, key_scales, values, len(key),
        STRIDE=key.shape[1], HEAD=width, KEYS=tile.keys, num_warps=8,
    )  # fmt: skip
    codes = [keys, values]
    if tile.has_descriptors:
        codes = [*map(TensorDescriptor.from_tensor, codes, ([tile.keys, width], [width, tile.keys]))]

    def attend(query: Tensor) -> Tensor:
        out = torch.empty_like(query)
        triton_int8.attend[cdiv(len(query), tile.queries), query.shape[1] // width](
            query, *codes, key_scales, value_scales, out, len(query), len(key),
            STRIDE=query.shape[1], GROUPS=query.shape[1] // key.shape[1], HEAD=width, QUERIES=tile.queries,
            KEYS=tile.keys, HAS_DESCRIPTORS=tile.has_descriptors, num_warps=tile.warps, num_stages=3,
        )  # fmt: skip
        return out

    return attend
