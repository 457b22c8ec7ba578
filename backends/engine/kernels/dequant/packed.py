"""A matrix on the device in the form it is held in, for kernels that decode it as they multiply."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Packed:
    """Its codes, with the scales and codebook that its type needs."""

    rows: int
    columns: int
    type: str
    """"NF4" in blocks of 64, an 8-bit type with a scale for each row, or a float type."""
    data: Tensor
    scale: Tensor | None
    codebook: Tensor | None
    expand: Callable[[torch.dtype], Tensor]
