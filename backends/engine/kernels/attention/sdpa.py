"""Attention through the fastest backend that works, found by trying each."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backends.engine.devices.device import Device
from backends.engine.devices.shortage import short_of
from backends.engine.kernels.limits import CAUSAL_QUERIES, SCORE_BYTES
from backends.errors import BadInput
from backends.files import digest, read_json_object, write_json

FORMAT_VERSION = 1
SLICED = "sliced"
# torch's "math" backend is left out: it builds the whole score matrix.
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "vendor": SDPBackend.OVERRIDEABLE,
}
TAKE_GROUPS = ("cudnn", "flash")
TAKE_MASKS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


def attend(backend: str, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Takes and returns [tokens, heads * head_dim]."""
    q, k, v = (tensor.view(1, len(tensor), heads, -1).transpose(1, 2) for tensor in (query, key, value))
    if backend == SLICED or len(key) == 1:  # Some fused kernels refuse a single key.
        return _sliced(q[0], k[0], v[0]).view_as(query)
    return _sdpa([BACKENDS[backend]], q, k, v).transpose(1, 2).reshape(query.shape)


def attend_grouped(backend: str, query: Tensor, key: Tensor, value: Tensor, key_heads: int) -> Tensor:
    """For several query heads to each key head. Where a backend has no such mode, they go in as extra rows."""
    if backend in TAKE_GROUPS and len(key) > 1:
        head_dim = key.shape[1] // key_heads
        q, k, v = (tensor.view(1, len(tensor), -1, head_dim).transpose(1, 2) for tensor in (query, key, value))
        with _if_supported():  # Not every build of them has it.
            return _sdpa([BACKENDS[backend]], q, k, v, enable_gqa=True).transpose(1, 2).reshape(query.shape)
    shape = (len(query), key_heads, query.shape[1] // key.shape[1], -1)
    attended = attend(backend, query.view(shape).transpose(1, 2).reshape(-1, key.shape[1]), key, value, key_heads)
    return attended.view(shape[0], shape[2], key_heads, -1).transpose(1, 2).reshape(query.shape)


def attend_biased(backend: str, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """For [batch, tokens, head_dim], with `bias` [batch, some keys] added to every query's scores of the last keys."""
    q, k, v = (tensor[:, None] for tensor in (query, key, value))
    if backend == "cudnn" and bias.shape[1] < key.shape[1]:
        with _if_supported():
            return _cudnn_in_two_parts(q, k, v, bias[:, None, None])[:, 0]
    bias = F.pad(bias, (key.shape[1] - bias.shape[1], 0))
    if backend != SLICED:
        allowed = [BACKENDS[backend], SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE]
        with _if_supported():
            return _sdpa(allowed, q, k, v, bias[:, None, None])[:, 0]
    return _sliced(query, key, value, bias).transpose(0, 1)


def _cudnn_in_two_parts(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """A bias slows cuDNN by half, so only its keys get one. The parts are weighted by their softmax denominators."""
    attention = torch.ops.aten._scaled_dot_product_cudnn_attention
    cut = k.shape[2] - bias.shape[3]
    first, first_log_sum = attention(q, k[:, :, :cut], v[:, :, :cut], None, True)[:2]
    second, second_log_sum = attention(q, k[:, :, cut:], v[:, :, cut:], bias.expand(*q.shape[:3], -1), True)[:2]
    share = (second_log_sum - first_log_sum).sigmoid_().view(*q.shape[:3], 1)
    out: Tensor = first.lerp_(second, share.to(q.dtype))
    return out


def attend_causally(query: Tensor, key: Tensor, value: Tensor, key_heads: int) -> Tensor:
    """For queries that are the last of the keys' tokens. The result takes their place.

    cuDNN is left out: it builds a plan for each new length, and its sums do not repeat.
    """
    head_dim = key.shape[1] // key_heads
    before = len(key) - len(query)
    q = query.view(len(query), key_heads, -1, head_dim).permute(1, 2, 0, 3)
    k, v = (tensor.view(len(key), key_heads, 1, head_dim).permute(1, 2, 0, 3) for tensor in (key, value))
    for start in range(0, len(query), CAUSAL_QUERIES):
        part = q[:, :, start : start + CAUSAL_QUERIES]
        seen = before + start + part.shape[2]
        mask = query.new_full((part.shape[2], seen + -seen % 16), -math.inf).triu_(before + start + 1)[:, :seen]
        keys, values = (tensor[:, :, :seen].expand(-1, q.shape[1], -1, -1) for tensor in (k, v))
        part.copy_(_sdpa(TAKE_MASKS, part, keys, values, mask))
    return query


def _sdpa(
    allowed: list[SDPBackend], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, enable_gqa: bool = False
) -> Tensor:
    if q.is_meta:  # A rehearsal runs beside a job, and torch's choice of backend is the whole process's.
        return torch.empty_like(q)
    with sdpa_kernel(allowed):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=enable_gqa)


@contextmanager
def _if_supported() -> Iterator[None]:
    """A backend that only lacked memory must not be taken for one that declines."""
    try:
        yield
    except RuntimeError as error:
        if short_of(error):
            raise


def _sliced(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """One head and a bounded number of queries at a time."""
    heads, queries, head_dim = q.shape
    out = q.new_empty(queries, heads, head_dim)
    step = max(1, SCORE_BYTES // (8 * k.shape[1]))
    for head in range(heads):
        keys = k[head].float().T  # 16-bit scores would be coarser than the fused kernels' and can overflow.
        for start in range(0, queries, step):
            scaled = q[head, start : start + step].float() * head_dim**-0.5
            scores = scaled @ keys if bias is None else torch.addmm(bias[head].float(), scaled, keys)
            scores = scores.softmax(dim=-1)
            out[start : start + step, head] = scores.to(v.dtype) @ v[head]
            del scores
    return out


def fastest_backend(device: Device, dtype: torch.dtype, head_dim: int, cache: Path) -> str:
    """The choice is kept on disk: a close race must not change a seed's result from one day to the next."""
    key = digest(FORMAT_VERSION, device.name, torch.__version__, str(dtype), head_dim)
    path = cache / "attention" / f"{key}.json"
    generator = torch.Generator().manual_seed(0)
    heads, tokens = (max(1, 1024 // head_dim), 4096) if device.is_gpu else (1, 128)
    q, k, v = torch.randn(3, tokens, heads * head_dim, generator=generator).to(dtype).to(device.torch)
    expected = attend(SLICED, q[:64], k, v, heads).float()

    def seconds(backend: str) -> float | None:
        found = None
        with _if_supported(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch explains at length why a backend declines.
            found = attend(backend, q, k, v, heads)[:64].float()
        if found is None or not (found - expected).norm() <= 0.02 * expected.norm():
            return None
        device.synchronize()
        start = time.perf_counter()
        for _ in range(8):
            attend(backend, q, k, v, heads)
        device.synchronize()
        return time.perf_counter() - start

    candidates = [backend for backend in BACKENDS if backend != "efficient" or device.has_efficient_attention]
    try:
        kept = read_json_object(path).get("backend")
    except BadInput:
        kept = None
    if isinstance(kept, str) and kept in candidates and seconds(kept) is not None:
        return kept
    times = {backend: taken for backend in candidates if (taken := seconds(backend)) is not None}
    best = min(times, key=times.__getitem__, default=SLICED)
    write_json(path, {"version": FORMAT_VERSION, "backend": best, "seconds": times})
    return best
