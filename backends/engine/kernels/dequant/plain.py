"""Dequantizing in plain torch: the definition of each encoding, and the path for machines without Triton."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.kernels.dequant.ggml import expand_blocks
from backends.engine.kernels.limits import SLICE_VALUES
from backends.engine.weights.stored import GGML_TYPES


class Dequant:
    """Expands packed weights into floats."""

    def expand_ggml(self, packed: Tensor, type_name: str, out: Tensor) -> None:
        """Fills `out` from GGML blocks of that type, a slice at a time."""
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
