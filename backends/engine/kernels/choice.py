"""Picks the fused kernels where they run and agree with the plain ones."""

import importlib.util
import os

import torch

from backends.engine.devices.device import Device
from backends.engine.kernels.plain import Kernels


def choose_kernels(device: Device) -> tuple[Kernels, list[str]]:
    """The kernels for this device, and a notice if Triton is installed but of no use."""
    wanted = device.runs_triton and os.environ.get("SHOEHORN_KERNELS", "").lower() != "torch"
    if not wanted or importlib.util.find_spec("triton") is None:
        return Kernels(), []
    try:
        from backends.engine.kernels.fused import FusedKernels

        x = torch.linspace(-1, 3, 4 * 256, device=device.torch).view(4, 256)
        fused, plain = (kernels.norm_modulate(x, x[0], x[1], 1e-6) for kernels in (FusedKernels(), Kernels()))
        torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)
    except Exception as error:  # Triton fails in many ways: no C compiler, an old card, another torch's build.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        return Kernels(), [f"Triton does not work here ({reason}), so plain torch kernels are used."]
    return FusedKernels(), []
