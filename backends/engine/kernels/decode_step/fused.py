"""The kernels of `plain` in Triton. Launch shapes are fixed, so each sum is always taken in the same order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from backends.engine.decoding.cache import Cursor, LayerCache
from backends.engine.kernels.decode_step import triton_attention, triton_matvec
from backends.engine.kernels.decode_step.plain import Norm, TokenKernels
from backends.engine.kernels.dequant.packed import Packed
from backends.engine.kernels.headroom import stream_scale
from backends.engine.kernels.launch import launch

ROWS = 4
"""Of a matrix, for each program."""
RUNS = 128
"""Of eight columns, at a time."""
NF4_RUNS = 256
"""NF4's table lookup makes the threads wait for each other, so it loads more."""
SPLITS = 32
"""Programs that share one head's keys."""


def _operand(matrix: Packed) -> tuple[Tensor, Tensor, Tensor]:
    """The kernels take three pointers, and read only those that the type has."""
    data = matrix.data.view({"NF4": torch.int32, "F8_E4M3": torch.int8}.get(matrix.type, matrix.data.dtype))
    return data, data if matrix.scale is None else matrix.scale, data if matrix.codebook is None else matrix.codebook


def _options(x: Tensor, matrices: Sequence[Packed]) -> dict[str, Any] | None:
    """None for matrices that the kernels do not take."""
    kinds = {matrix.type for matrix in matrices}
    if len(kinds) > 1 or x.shape[1] % 64 or any(matrix.rows % ROWS for matrix in matrices[:-1]):
        return None
    runs = math.gcd(x.shape[1] // 8, NF4_RUNS if "NF4" in kinds else RUNS)
    return {"TYPE": kinds.pop(), "COLUMNS": x.shape[1], "BRANCHES": len(x), "ROWS": ROWS, "RUNS": runs, "num_warps": 4}


class FusedTokenKernels(TokenKernels):
    needs_spans = False

    def project(self, x: Tensor, norm: Norm, matrices: Sequence[Packed], dtype: torch.dtype) -> Tensor:
        options = _options(x, matrices)
        if options is None or len(matrices) > 3:
            return super().project(x, norm, matrices, dtype)
        out = x.new_empty(len(x), sum(matrix.rows for matrix in matrices), dtype=dtype)
        operands = [*map(_operand, matrices), *[_operand(matrices[0])] * (3 - len(matrices))]
        first, second, third = (*(matrix.rows for matrix in matrices), 0, 0)[:3]
        grid = (cdiv(out.shape[1], ROWS),)
        launch(
            triton_matvec.project, grid, x, *norm, *operands, out, FIRST=first, SECOND=second, THIRD=third, **options
        )
        return out

    def gated(self, x: Tensor, norm: Norm, gate: Packed, up: Packed) -> Tensor:
        options = _options(x, (gate, up))
        if options is None:
            return super().gated(x, norm, gate, up)
        out = x.new_empty(len(x), up.rows)
        grid = (cdiv(up.rows, ROWS),)
        launch(
            triton_matvec.gated,
            grid,
            x,
            *norm,
            _operand(gate),
            _operand(up),
            out,
            COUNT=up.rows,
            SCALE=stream_scale(x.dtype),
            **options,
        )
        return out

    def add_matvec_(self, target: Tensor, x: Tensor, matrix: Packed) -> None:
        options = _options(x, (matrix,))
        if options is None:
            super().add_matvec_(target, x, matrix)
            return
        grid = (cdiv(matrix.rows, ROWS),)
        launch(triton_matvec.add_matvec, grid, x, _operand(matrix), target, COUNT=matrix.rows, **options)

    def attend(self, qkv: Tensor, norm_q: Norm, norm_k: Norm, cache: LayerCache, cursor: Cursor) -> Tensor:
        branches = len(qkv)
        key_heads, head_dim = cache.data.shape[2:]
        heads = qkv.shape[1] // head_dim - 2 * key_heads
        scales = cache.data if cache.scales is None else cache.scales
        stored = (*cache.data.unbind(), *scales.unbind()), cursor.starts, cursor.positions
        sizes = {"HEADS": heads, "KEY_HEADS": key_heads, "HEAD_DIM": head_dim, "IS_8_BIT": cache.scales is not None}
        launch(
            triton_attention.append,
            (branches, heads + 2 * key_heads),
            qkv,
            norm_q[0],
            *norm_k,
            cursor.rotary,
            *stored,
            HALF=next_power_of_2(head_dim // 2),
            **sizes,
            num_warps=1,
        )
        parts = qkv.new_empty(branches, heads, SPLITS, head_dim, dtype=torch.float32)
        weights = parts.new_empty(branches, heads, SPLITS)
        tile = {"SPLITS": SPLITS, "COLUMNS": max(16, next_power_of_2(head_dim))}
        launch(
            triton_attention.attend_part,
            (key_heads, SPLITS, branches),
            qkv,
            *stored,
            parts,
            weights,
            head_dim**-0.5,
            QUERIES=max(16, next_power_of_2(heads // key_heads)),
            KEYS=128 // qkv.element_size(),
            **sizes,
            **tile,
            num_stages=2,
        )
        out = qkv.new_empty(branches, heads * head_dim)
        launch(triton_attention.join_parts, (branches * heads,), parts, weights, out, HEAD_DIM=head_dim, **tile)
        return out
