"""What SheetSage2's encoder and decoder both do with a block's weights. Activations are [tokens, channels]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.yue2.sheetsage.config import HEAD_DIM
from backends.engine.kernels.attention.sdpa import attend
from backends.engine.runtime import Phase
from backends.engine.streaming.block import Block


def linear(block: Block, name: str, x: Tensor) -> Tensor:
    """With its bias, if it has one."""
    return block.linear(name, x.dtype)(x)


def layer_norm(block: Block, name: str, x: Tensor, eps: float = 1e-5) -> Tensor:
    """With its weight and bias."""
    weight, bias = (block.tensor(f"{name}.{part}", x.dtype) for part in ("weight", "bias"))
    return F.layer_norm(x, x.shape[1:], weight, bias, eps)


def attend_unmasked(phase: Phase, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """In the job's number format, for which the backend was chosen."""
    q, k, v = (each.to(phase.dtype) for each in (query, key, value))
    return attend(phase.attention_backend(HEAD_DIM), q, k, v, query.shape[1] // HEAD_DIM).to(query.dtype)


def gelu_(x: Tensor) -> Tensor:
    """The exact one, in place."""
    result: Tensor = torch.ops.aten.gelu_(x)
    return result
