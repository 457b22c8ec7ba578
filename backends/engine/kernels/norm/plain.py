"""Norms, RoPE and activations in plain torch: the definition of each, and the path for machines without Triton.

Activations are contiguous [tokens, hidden]. A trailing underscore means in place.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.kernels.limits import SLICE_VALUES


def rotate_halves(heads: Tensor, rotary: Tensor, out: Tensor) -> None:
    """Each head's two halves rotated against each other by [tokens, pairs, (cos, sin)]."""
    first, second = heads.chunk(2, dim=2)
    low, high = out.chunk(2, dim=2)
    cos, sin = rotary[:, None].unbind(3)
    torch.addcmul(first * cos, second, sin, value=-1, out=low)
    torch.addcmul(first * sin, second, cos, out=high)


class Norms:
    """The operations on each token between a block's matmuls."""

    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
        """Layer norm, times `scale`, plus `shift`."""
        return F.layer_norm(x, x.shape[-1:], scale.to(x.dtype), shift.to(x.dtype), eps)

    def rms_rotate_(self, x: Tensor, weight: Tensor, eps: float, rotary: Tensor | None = None) -> Tensor:
        """RMS norm across all heads, then each head's adjacent pairs rotated by [tokens, pairs, (cos, sin)]."""
        normed = F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)
        if rotary is None:
            return x.copy_(normed)
        normed = normed.float()
        pairs = torch.view_as_complex(normed.view(len(x), -1, rotary.shape[1], 2))
        pairs.mul_(torch.view_as_complex(rotary)[:, None])
        return x.copy_(normed)

    def head_rotate_(self, x: Tensor, weight: Tensor, eps: float, rotary: Tensor | None = None) -> Tensor:
        """RMS norm within each head, then `rotate_halves`."""
        step = max(1, SLICE_VALUES // x.shape[1])
        for start in range(0, len(x), step):
            heads = x[start : start + step].unflatten(1, (-1, len(weight)))
            normed = F.rms_norm(heads, weight.shape, weight.to(x.dtype), eps)
            if rotary is None:
                heads.copy_(normed)
            else:
                rotate_halves(normed, rotary[start : start + step], out=heads)
        return x

    def silu_gate_(self, gate: Tensor, x: Tensor) -> Tensor:
        """`silu(gate) * x`, written over `gate`."""
        return F.silu(gate, inplace=True).mul_(x)

    def add_gated_(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        """`x += update * gate`, with one gate for each channel."""
        return x.addcmul_(update, gate.to(x.dtype))

    def gelu_(self, x: Tensor) -> Tensor:
        """GELU with the tanh approximation."""
        torch.ops.aten.gelu_(x, approximate="tanh")
        return x

    def rms_silu(self, x: Tensor, weight: Tensor) -> Tensor:
        """RMS norm with no epsilon to speak of, then SiLU."""
        out = torch.empty_like(x)
        weight = weight.to(x.dtype)
        step = max(1, SLICE_VALUES // x.shape[1])
        for rows, target in zip(x.split(step), out.split(step), strict=True):
            torch.ops.aten.silu.out(F.rms_norm(rows, x.shape[1:], weight, 1e-24), out=target)
        return out

    def add_bias(self, x: Tensor, bias: Tensor, residual: Tensor | None, out: Tensor) -> Tensor:
        """For any number of leading dimensions. `out` may be `x`."""
        torch.add(x, bias, out=out)
        return out if residual is None else out.add_(residual)
