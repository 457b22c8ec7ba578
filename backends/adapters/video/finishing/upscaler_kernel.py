"""Tries the fused convolution on one of an upscaler's own blocks."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from backends.engine.calibration import seconds_each
from backends.engine.devices.shortage import short_of
from backends.engine.kernels.choice import first_line
from backends.engine.kernels.crashes import CrashLog
from backends.engine.runtime import Engine

if TYPE_CHECKING:
    from backends.engine.kernels.conv.fused import FusedConv

LARGEST_ERROR = 0.01
TIMING_SECONDS = 0.05
TRIED_ROWS = 256


def choose_conv(block: nn.Module, rows: int, columns: int, engine: Engine) -> "FusedConv | None":
    """The kernel, if it agrees with cuDNN on a tile of this size and is quicker. A failure becomes a notice."""
    convs = [each for each in block.modules() if isinstance(each, nn.Conv2d)]
    if engine.kernels.name != "triton" or convs[0].weight.dtype == torch.float32:
        return None
    if not engine.device.card().has_bfloat16:  # On cards before Ampere, Triton does not use the tensor cores.
        return None
    from backends.engine.kernels.conv.fused import FusedConv  # Imports Triton.

    if not all(map(FusedConv.supports, convs)):
        return None
    fused = FusedConv()
    device = engine.device
    x = convs[0].weight.new_empty(1, min(rows, TRIED_ROWS), columns, convs[0].in_channels).permute(0, 3, 1, 2)
    x.normal_(generator=torch.Generator(device.torch).manual_seed(0))
    try:
        with CrashLog(engine.cache, device) as crashes, crashes.watching("fused convolution"):
            expected = block(x)
            error = float(block(x, fused).sub_(expected).abs_().max() / expected.abs().max())
            del expected
    except Exception as failure:
        if short_of(failure):
            raise
        _left_out(first_line(failure), engine)
        return None
    if not error <= LARGEST_ERROR:
        _left_out(f"it is off by {error:.0%}", engine)
        return None
    ours = seconds_each(device, lambda: block(x, fused), TIMING_SECONDS)
    return fused if ours < seconds_each(device, lambda: block(x), TIMING_SECONDS) else None


def _left_out(why: str, engine: Engine) -> None:
    notice = f"Our convolution kernel does not work here ({why}), so the upscaler runs on plain torch."
    if notice not in engine.notices:
        engine.notices.append(notice)
