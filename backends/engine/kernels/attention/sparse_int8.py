"""The block-sparse attention of `sparse`, on our 8-bit Triton kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backends.engine.kernels.attention import triton_int8
from backends.engine.kernels.attention.int8 import QuantizedKeys
from backends.engine.kernels.attention.sparse import Blocks, Centroids, SparseKeys
from backends.engine.kernels.attention.tiles import Tile
from backends.engine.kernels.launch import launch
from backends.engine.planning.attention import GROUP


class FusedSparse:
    """Reads the kept blocks where they lie."""

    name = "sparse"
    shares: tuple[float, ...] = (1 / 16, 1 / 8, 1 / 4, 1 / 2)

    def __init__(self, tile: Tile) -> None:
        self._tile = tile
        self.blocks = Blocks(tile.queries, tile.keys, GROUP)

    def over(self, key: Tensor, value: Tensor, centroids: Centroids) -> SparseKeys:
        return _SparseKeys(self._tile, key, value, centroids)


class _SparseKeys(QuantizedKeys):
    def __init__(self, tile: Tile, key: Tensor, value: Tensor, centroids: Centroids) -> None:
        super().__init__(tile, key, value, centroids.key_heads)
        self._centroids = QuantizedKeys(tile, centroids.key, centroids.value, centroids.key_heads, like=self)

    def attend_sparsely(self, query: Tensor, block: int, ranking: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        assert block == self.tile.queries
        choosable = ranking.shape[2]
        in_order = torch.arange(choosable, dtype=torch.int32, device=query.device).expand_as(ranking)
        places = torch.empty_like(ranking, dtype=torch.int32).scatter_(2, ranking, in_order)
        out = query.new_empty(len(counts), *query.shape)
        on_device = torch.tensor(counts, dtype=torch.int32).to(query.device, non_blocking=True)
        launch(
            triton_int8.attend_sparsely,
            (*self.programs(query), len(counts)),
            query,
            *self.operands,
            *self._centroids.operands,
            self.value_scales,
            ranking.int(),
            places,
            on_device,
            out,
            len(query),
            self.count,
            choosable,
            KEYS_PER_CENTROID=GROUP,
            **self.options(query),
        )
        return out
