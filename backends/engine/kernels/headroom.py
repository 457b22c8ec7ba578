"""Room for a transformer's residual stream in float16, which ends at 65,504.

A few channels of a trained model's stream go beyond that. Only norms read the stream, and they ignore its scale, so
in float16 it is held scaled down by a power of two. That costs no memory, and no precision above 0.004.
"""

import torch
from torch import Tensor

FLOAT16_SCALE = 1 / 64


def stream_scale(dtype: torch.dtype) -> float:
    """The factor at which the residual stream is held in this type."""
    return FLOAT16_SCALE if dtype == torch.float16 else 1.0


def stream_eps(eps: float, dtype: torch.dtype) -> float:
    """For a norm that reads the stream."""
    return eps * stream_scale(dtype) ** 2


def to_stream_(x: Tensor) -> Tensor:
    """Brings `x` to the residual stream's scale, in place."""
    scale = stream_scale(x.dtype)
    return x if scale == 1 else x.mul_(scale)
