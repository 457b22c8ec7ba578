"""Picks the fused kernels where they run and agree with the plain ones."""

import torch

from backends.engine.devices.device import Device
from backends.engine.kernels.decode_step.plain import TokenKernels
from backends.engine.kernels.plain import Kernels
from backends.engine.kernels.wanted import wants_triton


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


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
