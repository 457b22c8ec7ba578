"""SageAttention, which the user may have installed."""

from collections.abc import Callable

import torch
from torch import Tensor

from backends.engine.planning.attention import SAGE_HEADS


def attention_over(key: Tensor, value: Tensor, key_heads: int) -> Callable[[Tensor], Tensor]:
    """Version 1 takes each channel's mean out of `key` in place, which softmax ignores."""
    from sageattention import sageattn

    def attend(query: Tensor) -> Tensor:
        out = torch.empty_like(query)
        groups = query.shape[1] // key.shape[1]
        q, k, v, o = (each.view(1, len(each), -1, key.shape[1] // key_heads) for each in (query, key, value, out))
        for first in range(0, key_heads, SAGE_HEADS):
            shared = slice(first, first + SAGE_HEADS)
            own = slice(groups * first, groups * (first + SAGE_HEADS))
            o[:, :, own] = sageattn(q[:, :, own], k[:, :, shared], v[:, :, shared], tensor_layout="NHD")
        return out

    return attend
