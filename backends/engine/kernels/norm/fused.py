"""The kernels of `plain`, each as one Triton launch."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from backends.engine.kernels.launch import launch
from backends.engine.kernels.norm import triton_norm
from backends.engine.kernels.norm.plain import Norms


def _row_options(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 1024, 1), 8)}


class FusedNorms(Norms):
    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        launch(triton_norm.norm_modulate, (len(x),), x, scale, shift, out, eps, **_row_options(x.shape[1]))
        return out

    def rms_rotate_(self, x: Tensor, weight: Tensor, eps: float, rotary: Tensor | None = None) -> Tensor:
        head = 0 if rotary is None else 2 * rotary.shape[1]
        launch(triton_norm.rms_rotate, (len(x),), x, weight, rotary, eps, HEAD=head, **_row_options(x.shape[1]))
        return x

    def head_rotate_(self, x: Tensor, weight: Tensor, eps: float, rotary: Tensor | None = None) -> Tensor:
        heads = x.shape[1] // len(weight)
        half = len(weight) // 2
        tile = {"ROWS": next_power_of_2(heads), "BLOCK": next_power_of_2(half)}
        launch(triton_norm.head_rotate, (len(x),), x, weight, rotary, eps, HEADS=heads, HALF=half, **tile)
        return x

    def silu_gate_(self, gate: Tensor, x: Tensor) -> Tensor:
        launch(triton_norm.silu_gate, (cdiv(x.numel(), 2048),), gate, x, x.numel(), BLOCK=2048)
        return gate

    def add_gated_(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        launch(triton_norm.add_gated, (len(x), cdiv(x.shape[1], 1024)), x, update, gate, WIDTH=x.shape[1], BLOCK=1024)
        return x

    def gelu_(self, x: Tensor) -> Tensor:
        launch(triton_norm.gelu, (cdiv(x.numel(), 2048),), x, x.numel(), BLOCK=2048)
        return x

    def rms_silu(self, x: Tensor, weight: Tensor) -> Tensor:
        out = torch.empty_like(x)
        block = next_power_of_2(x.shape[1])
        rows = max(1, 2048 // block)
        launch(
            triton_norm.rms_silu,
            (cdiv(len(x), rows),),
            x,
            weight,
            out,
            len(x),
            WIDTH=x.shape[1],
            ROWS=rows,
            BLOCK=block,
        )
        return out

    def add_bias(self, x: Tensor, bias: Tensor, residual: Tensor | None, out: Tensor) -> Tensor:
        residual = None if residual is None else residual.contiguous()
        rows = x.numel() // len(bias)
        launch(
            triton_norm.add_bias,
            (cdiv(rows, 32) * cdiv(len(bias), 128),),
            x,
            bias,
            residual,
            out,
            rows,
            len(bias),
            ROWS=32,
            COLUMNS=128,
        )
        return out
