"""Picks the fused kernels where they run and agree with the plain ones."""

import torch

from backends.engine.devices.device import Device
from backends.engine.devices.shortage import short_of
from backends.engine.kernels.attention.sparse import PlainSparse, SparseBackend, disagreement
from backends.engine.kernels.attention.tiles import tile_of
from backends.engine.kernels.crashes import CrashLog
from backends.engine.kernels.decode_step.plain import TokenKernels
from backends.engine.kernels.plain import Kernels
from backends.engine.kernels.wanted import wants_triton
from backends.engine.planning.low_precision import KernelConfig

LARGEST_ERROR = 0.06
"""Between a low-precision kernel and its reference. FP8 is off by up to 0.04 when it works."""


def choose_kernels(device: Device) -> tuple[Kernels, list[str]]:
    """The kernels for this device, and a notice if Triton is installed but of no use."""
    if not (device.runs_triton and wants_triton()):
        return Kernels(), []
    try:
        from backends.engine.kernels.fused import FusedKernels

        x = torch.linspace(-1, 3, 4 * 256, device=device.torch).view(4, 256)
        fused, plain = (kernels.norm_modulate(x, x[0], x[1], 1e-6) for kernels in (FusedKernels(), Kernels()))
        torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)
    except Exception as error:  # Triton fails in many ways: no C compiler, an old card, another torch's build.
        return Kernels(), [f"Triton does not work here ({first_line(error)}), so plain torch kernels are used."]
    return FusedKernels(), []


def token_kernels(kernels: Kernels, device: Device) -> TokenKernels:
    """The decoding kernels of the same kind."""
    if type(kernels) is Kernels:
        return TokenKernels(kernels, device.has_wide_matmul)
    from backends.engine.kernels.decode_step.fused import FusedTokenKernels

    return FusedTokenKernels(kernels, device.has_wide_matmul)


def fused_sparse(dense: KernelConfig) -> SparseBackend:
    """Our sparse kernel, in the dense one's tile."""
    from backends.engine.kernels.attention.sparse_int8 import FusedSparse

    return FusedSparse(tile_of(dense.tile))


def choose_sparse(
    dense: KernelConfig, dtype: torch.dtype, head_dim: int, plain: PlainSparse, device: Device, crashes: CrashLog
) -> tuple[SparseBackend | None, list[str]]:
    """Our sparse kernel, or a notice of why the plain path serves instead."""
    try:
        with crashes.watching("block-sparse attention"):
            fused = fused_sparse(dense)
            error = disagreement(fused, plain.attention_backend, dtype, head_dim, device.torch)
        why = "" if error <= LARGEST_ERROR else f"it is off by {error:.0%}"
    except Exception as failure:
        if short_of(failure):
            raise
        why = first_line(failure)
    if why:
        return None, [f"Our sparse attention kernel does not work here ({why}), so plain torch does its work."]
    return fused, []


def first_line(error: Exception) -> str:
    """Enough of an error for a notice."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
