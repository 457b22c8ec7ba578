"""The sinusoids that a model's time embedder reads."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def timestep_embedding(timesteps: Sequence[float] | Tensor, dim: int) -> Tensor:
    """[timesteps, dim]: the cosines, and then the sines."""
    half = dim // 2
    angles = torch.as_tensor(timesteps)[:, None] * torch.exp(-math.log(10000) * torch.arange(half) / half)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
