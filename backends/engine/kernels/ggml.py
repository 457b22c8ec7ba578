"""GGML's block formats in plain torch. Each function maps [blocks, bytes] to float32 values."""

from collections.abc import Callable

import torch
from torch import Tensor


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks runs of `run` bytes: first every byte's lowest `bits`, then its next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device).view(1, 1, -1, 1)
    fields: Tensor = packed.unflatten(1, (-1, 1, run)) >> shifts
    return fields.bitwise_and_((1 << bits) - 1).flatten(1)


def _affine(codes: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """`codes * scale + bias`, with one scale and bias for each equal group of a block."""
    groups = codes.view(len(codes), scale.shape[1], -1)
    return (groups * scale[..., None]).add_(bias[..., None])


def _centred(codes: Tensor, scale: Tensor, centre: int) -> Tensor:
    groups = codes.view(torch.int8).sub_(centre).view(len(codes), scale.shape[1], -1)
    return groups * scale[..., None]


def _five_bits(blocks: Tensor, at: int) -> Tensor:
    return _fields(blocks[:, at + 4 :], 4, 16) | _fields(blocks[:, at : at + 4], 1, 1) << 4


def _q4_k_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight 6-bit scales and eight 6-bit minimums share twelve bytes."""
    scales, minimums, extra = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scale = torch.cat([scales & 63, extra & 15 | scales >> 6 << 4], dim=1)
    minimum = torch.cat([minimums & 63, extra >> 4 | minimums >> 6 << 4], dim=1)
    return scale * _half(blocks, 0), minimum * -_half(blocks, 2)


def _q2_k(blocks: Tensor) -> Tensor:
    scale, minimum = (blocks[:, :16] & 15) * _half(blocks, 80), (blocks[:, :16] >> 4) * -_half(blocks, 82)
    return _affine(_fields(blocks[:, 16:80], 2, 32), scale, minimum)


def _q3_k(blocks: Tensor) -> Tensor:
    scale = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    return _centred(codes, (scale.float() - 32) * _half(blocks, 108), 4)


def _q5_k(blocks: Tensor) -> Tensor:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _affine(codes, *_q4_k_scales(blocks))


def _q6_k(blocks: Tensor) -> Tensor:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _centred(codes, blocks[:, 192:208].view(torch.int8) * _half(blocks, 208), 32)


DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q4_0": lambda blocks: _centred(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0), 8),
    "Q4_1": lambda blocks: _affine(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)),
    "Q5_0": lambda blocks: _centred(_five_bits(blocks, 2), _half(blocks, 0), 16),
    "Q5_1": lambda blocks: _affine(_five_bits(blocks, 4), _half(blocks, 0), _half(blocks, 2)),
    "Q8_0": lambda blocks: blocks[:, 2:].view(torch.int8) * _half(blocks, 0),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: _affine(_fields(blocks[:, 16:], 4, 32), *_q4_k_scales(blocks)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
