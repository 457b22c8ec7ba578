"""Our own 8-bit attention, for cards with Triton."""

from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.engine.kernels.attention import triton_int8
from backends.engine.kernels.attention.tiles import Tile
from backends.engine.kernels.launch import launch

MEAN_ROWS = 512
"""Any constant may be taken from the keys, so a sample's mean will do."""


class QuantizedKeys:
    """Keys and values [tokens, key heads * head_dim], quantized once for any number of chunks of queries."""

    def __init__(
        self, tile: Tile, key: Tensor, value: Tensor, key_heads: int, like: "QuantizedKeys | None" = None
    ) -> None:
        """With `like`, they get its key offset and value scales, so that one softmax can take in both."""
        self.tile = tile
        self.count = len(key)
        self.key_heads = key_heads
        self.head_dim = key.shape[1] // key_heads
        self._mean: Tensor = like._mean if like else key[:: cdiv(len(key), MEAN_ROWS)].mean(0, dtype=torch.float32)
        self.value_scales: Tensor | None = None
        if like:
            self.value_scales = like.value_scales
        elif tile.has_fp8:
            self.value_scales = torch.linalg.vector_norm(value, torch.inf, dim=0).float().add_(1e-30).div_(448)

        blocks = cdiv(len(key), tile.keys)
        value_type = torch.float8_e4m3fn if tile.has_fp8 else value.dtype
        key_scales = self._mean.new_empty(key_heads * blocks)
        key_codes = key.new_empty(key_heads * blocks * tile.keys, self.head_dim, dtype=torch.int8)
        value_codes = key.new_empty(key_heads * blocks * self.head_dim, tile.keys, dtype=value_type)
        tensors = (key, value, self._mean, self.value_scales, key_codes, key_scales, value_codes)
        sizes = {"STRIDE": key.shape[1], "HEAD": self.head_dim, "KEYS": tile.keys}
        launch(triton_int8.quantize_block, (blocks, key_heads), *tensors, len(key), **sizes, num_warps=8)
        codes = [key_codes, value_codes]
        if tile.has_descriptors:
            shapes = [tile.keys, self.head_dim], [self.head_dim, tile.keys]
            codes = [*map(TensorDescriptor.from_tensor, codes, shapes)]
        self.operands = (*codes, key_scales)

    def attend(self, query: Tensor) -> Tensor:
        """Takes and returns [queries, heads * head_dim]."""
        out = torch.empty_like(query)
        tensors = (query, *self.operands, self.value_scales, out)
        launch(triton_int8.attend, self.programs(query), *tensors, len(query), self.count, **self.options(query))
        return out

    def programs(self, query: Tensor) -> tuple[int, int]:
        """One for each tile of queries in each head."""
        return cdiv(len(query), self.tile.queries), query.shape[1] // self.head_dim

    def options(self, query: Tensor) -> dict[str, int]:
        """The constants of either attention kernel."""
        return {
            "STRIDE": query.shape[1],
            "GROUPS": query.shape[1] // (self.key_heads * self.head_dim),
            "HEAD": self.head_dim,
            "QUERIES": self.tile.queries,
            "KEYS": self.tile.keys,
            "HAS_DESCRIPTORS": self.tile.has_descriptors,
            "num_warps": self.tile.warps,
            "num_stages": 3,
        }


def attention_over(tile: Tile, key: Tensor, value: Tensor, key_heads: int) -> Callable[[Tensor], Tensor]:
    """As `AttentionOver`."""
    return QuantizedKeys(tile, key, value, key_heads).attend
