"""The kernels of `plain`, each as one Triton launch."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from backends.engine.kernels.dequant import triton_dequant
from backends.engine.kernels.norm import triton_norm
from backends.engine.kernels.plain import Kernels
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.stored import GGML_TYPES

RUNS = 128
"""Runs of 16 weights that one program expands."""


def _row_launch(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 1024, 1), 8)}


class FusedKernels(Kernels):
    name = "triton"

    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        triton_norm.norm_modulate[(len(x),)](x, scale, shift, out, eps, **_row_launch(x.shape[1]))
        return out

    def rms_rotate_(self, x: Tensor, weight: Tensor, eps: float, rotary: Tensor | None = None) -> Tensor:
        head = 0 if rotary is None else 2 * rotary.shape[1]
        triton_norm.rms_rotate[(len(x),)](x, weight, rotary, eps, HEAD=head, **_row_launch(x.shape[1]))
        return x

    def head_rotate_(self, x: Tensor, weight: Tensor, eps: float, rotary: Tensor | None = None) -> Tensor:
        heads, half = x.shape[1] // len(weight), len(weight) // 2
        tile = {"ROWS": next_power_of_2(heads), "BLOCK": next_power_of_2(half)}
        triton_norm.head_rotate[(len(x),)](x, weight, rotary, eps, HEADS=heads, HALF=half, **tile)
        return x

    def silu_gate_(self, gate: Tensor, x: Tensor) -> Tensor:
        triton_norm.silu_gate[(cdiv(x.numel(), 2048),)](gate, x, x.numel(), BLOCK=2048)
        return gate

    def add_gated_(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        triton_norm.add_gated[len(x), cdiv(x.shape[1], 1024)](x, update, gate, WIDTH=x.shape[1], BLOCK=1024)
        return x

    def gelu_(self, x: Tensor) -> Tensor:
        triton_norm.gelu[(cdiv(x.numel(), 2048),)](x, x.numel(), BLOCK=2048)
        return x

    def rms_silu(self, x: Tensor, weight: Tensor) -> Tensor:
        out = torch.empty_like(x)
        block = next_power_of_2(x.shape[1])
        rows = max(1, 2048 // block)
        triton_norm.rms_silu[(cdiv(len(x), rows),)](x, weight, out, len(x), WIDTH=x.shape[1], ROWS=rows, BLOCK=block)
        return out

    def add_bias(self, x: Tensor, bias: Tensor, residual: Tensor | None, out: Tensor) -> Tensor:
        residual = None if residual is None else residual.contiguous()
        rows = x.numel() // len(bias)
        launch = triton_norm.add_bias[(cdiv(rows, 32) * cdiv(len(bias), 128),)]
        launch(x, bias, residual, out, rows, len(bias), ROWS=32, COLUMNS=128)
        return out

    def expand_ggml(self, packed: Tensor, type_name: str, out: Tensor) -> None:
        values, nbytes = GGML_TYPES[type_name]
        runs = out.numel() // 16
        launch = triton_dequant.ggml[(cdiv(runs, RUNS),)]
        launch(packed, out, runs, TYPE=type_name, VALUES=values, BYTES=nbytes, RUNS=RUNS)

    def expand_scaled(self, data: Tensor, scale: Tensor, out: Tensor) -> None:
        if data.element_size() > 1:
            super().expand_scaled(data, scale, out)
            return
        rows, columns = data.shape
        launch = triton_dequant.scaled[rows, cdiv(columns, 1024)]
        launch(data.view(torch.uint8), scale.contiguous(), out, columns, TYPE=TYPE_NAMES[data.dtype], BLOCK=1024)

    def nested_scales(self, codes: Tensor, codebook: Tensor, groups: Tensor, group_size: int, offset: float) -> Tensor:
        out = codebook.new_empty(len(codes))
        launch = triton_dequant.nested_scales[(cdiv(len(codes), 1024),)]
        launch(codes, codebook, groups, out, len(codes), offset, GROUP=group_size, BLOCK=1024)
        return out

    def expand_nf4(self, packed: Tensor, codebook: Tensor, absmax: Tensor, block_size: int, out: Tensor) -> None:
        if out.numel() % 16:
            super().expand_nf4(packed, codebook, absmax, block_size, out)
            return
        runs = out.numel() // 16
        triton_dequant.nf4[(cdiv(runs, RUNS),)](packed, codebook, absmax, out, runs, BLOCK_SIZE=block_size, RUNS=RUNS)
