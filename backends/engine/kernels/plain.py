"""The kernels in plain torch: the definition of each, and the path for machines without Triton.

Activations are contiguous [tokens, width]. A trailing underscore means in place.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.kernels.dequant.ggml import expand_blocks
from backends.engine.kernels.limits import SLICE_VALUES
from backends.engine.weights.stored import GGML_TYPES


def rotate_halves(heads: Tensor, rotary: Tensor, out: Tensor) -> None:
    """Each head's two halves turned against each other by [tokens, pairs, (cos, sin)]."""
    (first, second), (low, high), (cos, sin) = heads.chunk(2, dim=2), out.chunk(2, dim=2), rotary[:, None].unbind(3)
    torch.addcmul(first * cos, second, sin, value=-1, out=low)
    torch.addcmul(first * sin, second, cos, out=high)


class Kernels:
    name = "torch"

    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
        """Layer norm, times `scale`, plus `shift`."""
        return F.layer_norm(x, x.shape[-1:], scale.to(x.dtype), shift.to(x.dtype), eps)

    def rms_rotate_(self, x: Tensor, weight: Tensor, eps: float, rotary: Tensor | None = None) -> Tensor:
        """RMS norm across all heads, then each head's adjacent pairs turned by [tokens, pairs, (cos, sin)]."""
        normed = F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)
        if rotary is None:
            return x.copy_(normed)
        normed = normed.float()
        pairs = torch.view_as_complex(normed.view(len(x), -1, rotary.shape[1], 2))
        pairs.mul_(torch.view_as_complex(rotary)[:, None])
        return x.copy_(normed)

    def head_rotate_(self, x: Tensor, weight: Tensor, eps: float, rotary: Tensor | None = None) -> Tensor:
        """RMS norm within each head, then `turn_halves`."""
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
        return F.silu(gate, inplace=True).mul_(x)

    def add_gated_(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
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

    def expand_ggml(self, packed: Tensor, type_name: str, out: Tensor) -> None:
        values, nbytes = GGML_TYPES[type_name]
        # A GPU converts the codes as it multiplies, so the same scratch holds four times as many.
        step = SLICE_VALUES // values * (1 if out.is_cpu else 4)
        slices = zip(packed.view(-1, nbytes).split(step), out.view(-1, values).split(step), strict=True)
        for blocks, target in slices:
            expand_blocks(blocks, type_name, target)

    def expand_scaled(self, data: Tensor, scale: Tensor, out: Tensor) -> None:
        """`data` is [rows, columns], and `scale` float32 [rows]."""
        step = max(1, SLICE_VALUES // data.shape[1])
        for rows, factor, target in zip(data.split(step), scale.split(step), out.split(step), strict=True):
            target.copy_(rows.to(torch.float32, copy=True).mul_(factor[:, None]))

    def nested_scales(self, codes: Tensor, codebook: Tensor, groups: Tensor, group_size: int, offset: float) -> Tensor:
        """NF4 scales that are themselves coded: a byte each, times one factor a group, plus an offset."""
        factors = groups[:, None].expand(-1, group_size).reshape(-1)[: len(codes)]
        return codebook.index_select(0, codes.int()).mul_(factors).add_(offset)

    def expand_nf4(self, packed: Tensor, codebook: Tensor, absmax: Tensor, block_size: int, out: Tensor) -> None:
        """Two codes a byte, the high half first, times one float32 scale a block."""
        pairs = torch.cartesian_prod(codebook, codebook)
        step = max(1, SLICE_VALUES // block_size)
        slices = (packed.split(step * block_size // 2), absmax.split(step), out.view(-1).split(step * block_size))
        for codes, scale, target in zip(*slices, strict=True):
            if short := len(scale) * block_size // 2 - len(codes):
                codes = F.pad(codes, (0, short))
            values = F.embedding(codes.int(), pairs).view(len(scale), block_size).mul_(scale[:, None])
            target.copy_(values.view(-1)[: len(target)])
