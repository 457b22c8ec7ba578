"""GGML's block formats in plain torch. Every one is `code * scale + bias`, with a scale and a bias for each group."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Unpacked = tuple[Tensor, Tensor, Tensor | None]
"""8-bit codes as [blocks, values], then float32 scales and biases as [blocks, groups]."""
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the 4-bit codes of the IQ4 types stand for."""


def expand_blocks(blocks: Tensor, type_name: str, out: Tensor) -> None:
    """[blocks, bytes] to [blocks, values]. One operation computes in float32 and rounds into `out`."""
    codes, scale, bias = _UNPACKERS[type_name](blocks)
    groups = (len(blocks), scale.shape[1], -1)
    if bias is None:
        torch.mul(codes.view(groups), scale[..., None], out=out.view(groups))
    else:
        torch.addcmul(bias[..., None], codes.view(groups), scale[..., None], out=out.view(groups))


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks runs of `run` bytes: first every byte's lowest `bits`, then its next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device).view(1, 1, -1, 1)
    fields: Tensor = packed.unflatten(1, (-1, 1, run)) >> shifts
    return fields.bitwise_and_((1 << bits) - 1).flatten(1)


def _centred(codes: Tensor, centre: int) -> Tensor:
    return codes.view(torch.int8).sub_(centre)


def _five_bits(blocks: Tensor, at: int) -> Tensor:
    return _fields(blocks[:, at + 4 :], 4, 16).add_(_fields(blocks[:, at : at + 4], 1, 1), alpha=16)


def _q4_k_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight 6-bit scales and eight 6-bit minimums share twelve bytes."""
    low = blocks[:, 4:12].unflatten(1, (2, 4))
    high = _fields(blocks[:, 12:16], 4, 4).view_as(low).add_(low >> 6, alpha=16)
    both = torch.cat([low & 63, high], dim=2) * blocks[:, :4].view(torch.float16).float()[..., None]
    return both[:, 0], -both[:, 1]


def _q2_k(blocks: Tensor) -> Unpacked:
    scale = (blocks[:, :16] & 15) * _half(blocks, 80)
    minimum = (blocks[:, :16] >> 4) * -_half(blocks, 82)
    return _fields(blocks[:, 16:80], 2, 32), scale, minimum


def _q3_k(blocks: Tensor) -> Unpacked:
    scale = _fields(blocks[:, 96:104], 4, 8).add_(_fields(blocks[:, 104:108], 2, 4), alpha=16)
    codes = _fields(blocks[:, 32:96], 2, 32).add_(_fields(blocks[:, :32], 1, 32), alpha=4)
    return _centred(codes, 4), _centred(scale, 32) * _half(blocks, 108), None


def _q5_k(blocks: Tensor) -> Unpacked:
    codes = _fields(blocks[:, 48:], 4, 32).add_(_fields(blocks[:, 16:48], 1, 32), alpha=16)
    return codes, *_q4_k_scales(blocks)


def _q6_k(blocks: Tensor) -> Unpacked:
    codes = _fields(blocks[:, :128], 4, 64).add_(_fields(blocks[:, 128:192], 2, 32), alpha=16)
    return _centred(codes, 32), blocks[:, 192:208].view(torch.int8) * _half(blocks, 208), None


@cache
def _iq4_levels(device: torch.device) -> Tensor:
    """Kept on the device, since a recorded graph cannot copy from the host."""
    return torch.tensor(IQ4_LEVELS, dtype=torch.int8, device=device)


def _iq4_codes(packed: Tensor) -> Tensor:
    """Looked up a quarter at a time, to keep the 32-bit indices within the kernels' scratch."""
    codes = _fields(packed, 4, 16).view(torch.int8)
    for part in codes.view(-1).chunk(4):
        torch.index_select(_iq4_levels(packed.device), 0, part.int(), out=part)
    return codes


def _iq4_xs(blocks: Tensor) -> Unpacked:
    scale = _fields(blocks[:, 4:8], 4, 1).add_(_fields(blocks[:, 2:4], 2, 1), alpha=16)
    return _iq4_codes(blocks[:, 8:]), _centred(scale, 32) * _half(blocks, 0), None


_UNPACKERS: dict[str, Callable[[Tensor], Unpacked]] = {
    "Q4_0": lambda blocks: (_centred(_fields(blocks[:, 2:], 4, 16), 8), _half(blocks, 0), None),
    "Q4_1": lambda blocks: (_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)),
    "Q5_0": lambda blocks: (_centred(_five_bits(blocks, 2), 16), _half(blocks, 0), None),
    "Q5_1": lambda blocks: (_five_bits(blocks, 4), _half(blocks, 0), _half(blocks, 2)),
    "Q8_0": lambda blocks: (blocks[:, 2:].view(torch.int8), _half(blocks, 0), None),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: (_fields(blocks[:, 16:], 4, 32), *_q4_k_scales(blocks)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda blocks: (_iq4_codes(blocks[:, 2:]), _half(blocks, 0), None),
    "IQ4_XS": _iq4_xs,
}
