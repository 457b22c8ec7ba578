"""The kernels of one decoding step in plain torch: the definition of each, and the path without Triton.

Activations are [branches, channels], so the branches share each read of a weight. Nothing here waits for the device.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.decoding.cache import Cursor, LayerCache
from backends.engine.kernels.dequant.packed import Packed
from backends.engine.kernels.headroom import to_stream_
from backends.engine.kernels.limits import SLICE_VALUES
from backends.engine.kernels.plain import Kernels

Norm = tuple[Tensor, float]
"""The weight and epsilon of an RMS norm that comes before a matmul."""


class TokenKernels:
    """A transformer layer's operations for one new token in each branch."""

    needs_spans = True

    def __init__(self, kernels: Kernels, has_wide_matmul: bool) -> None:
        self._kernels = kernels
        self._has_wide_matmul = has_wide_matmul

    def project(self, x: Tensor, norm: Norm, matrices: Sequence[Packed], dtype: torch.dtype) -> Tensor:
        """The normed input times each matrix, side by side."""
        normed = F.rms_norm(x, x.shape[1:], *norm)
        results = [self._matmul(normed, matrix) for matrix in matrices]
        return (torch.cat(results, dim=1) if len(results) > 1 else results[0]).to(dtype)

    def gated(self, x: Tensor, norm: Norm, gate: Packed, up: Packed) -> Tensor:
        """On the residual stream's scale, as the product of two large values would overflow float16."""
        normed = F.rms_norm(x, x.shape[1:], *norm)
        return self._kernels.silu_gate_(self._matmul(normed, gate), to_stream_(self._matmul(normed, up)))

    def add_matvec_(self, target: Tensor, x: Tensor, matrix: Packed) -> None:
        """`target += x @ matrix.T`."""
        target += self._matmul(x, matrix)

    def attend(self, qkv: Tensor, norm_q: Norm, norm_k: Norm, cache: LayerCache, cursor: Cursor) -> Tensor:
        """Norms and rotates the token's query and key, adds its key and value to the cache, and attends."""
        key_heads, head_dim = cache.data.shape[2:]
        q, k, v = qkv.split(
            [qkv.shape[1] - 2 * key_heads * head_dim, key_heads * head_dim, key_heads * head_dim], dim=1
        )
        rope = cursor.rotary.index_select(0, cursor.positions)
        q = self._kernels.head_rotate_(q.contiguous(), *norm_q, rope).mul_(head_dim**-0.5)
        k = self._kernels.head_rotate_(k.contiguous(), *norm_k, rope)
        cache.write(cursor.starts + cursor.positions, torch.stack([k, v]))
        branches = zip(q, cursor.positions, cursor.spans, strict=True)
        return torch.stack([self._attend(query, cache, position, span) for query, position, span in branches])

    def _matmul(self, x: Tensor, matrix: Packed) -> Tensor:
        would_overflow = x.dtype == torch.float16 and not self._has_wide_matmul
        if matrix.scale is None or matrix.codebook is not None or would_overflow:
            return x @ matrix.expand(x.dtype).T
        # Scaling the few results moves a quarter of the bytes that scaling the weights would.
        slices = matrix.data.view(matrix.rows, -1).split(max(1, SLICE_VALUES // matrix.columns))
        return torch.cat([self._wide_matmul(x, rows) for rows in slices], dim=1).mul_(matrix.scale).to(x.dtype)

    def _wide_matmul(self, x: Tensor, rows: Tensor) -> Tensor:
        wide: Any = {"out_dtype": torch.float32} if self._has_wide_matmul and x.element_size() < 4 else {}
        return torch.mm(x, rows.to(x.dtype).T, **wide).float()

    def _attend(self, query: Tensor, cache: LayerCache, position: Tensor, span: slice) -> Tensor:
        """All heads as two ordinary matmuls, with zeros between the heads.

        A matrix unit pads so few rows anyway, and it reads the cache with all its cores, as no batched call would.
        """
        key_heads, head_dim = cache.data.shape[2:]
        keys, values = cache.data[:, span].flatten(2).unbind()
        queries = torch.diag_embed(query.view(key_heads, -1, head_dim).permute(1, 2, 0), dim1=0, dim2=2)
        scores = self._wide_matmul(queries.reshape(-1, keys.shape[1]), keys).view(key_heads, -1, len(keys))
        if cache.scales is not None:
            scores *= cache.scales[0, span].T[:, None]
        weights = scores.masked_fill_(torch.arange(len(keys), device=keys.device) > position, -math.inf).softmax(2)
        if cache.scales is not None:
            weights *= cache.scales[1, span].T[:, None]
        mixed = weights.to(query.dtype).flatten(0, 1) @ values.to(query.dtype)
        return mixed.view(key_heads, -1, key_heads, head_dim).diagonal(dim1=0, dim2=2).permute(2, 0, 1).flatten()
