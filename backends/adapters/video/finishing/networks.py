"""Runs RIFE and the upscalers on a stream of frames."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.components.component import Component
from backends.adapters.video.finishing.methods import network_dtype
from backends.adapters.video.finishing.rife import Rife
from backends.adapters.video.finishing.rife_config import RifeConfig
from backends.adapters.video.finishing.step import Turn
from backends.adapters.video.finishing.timeline import Span
from backends.adapters.video.finishing.upscaler import RrdbNet, build_upscaler
from backends.adapters.video.finishing.upscaler_config import UpscalerConfig
from backends.adapters.video.finishing.upscaler_kernel import choose_conv
from backends.engine.modules import Module, load_module, on_device
from backends.engine.runtime import Phase
from backends.errors import JobFailed
from backends.media.video import Frame


def interpolated(phase: Phase, network: Component[RifeConfig], spans: Iterable[Span]) -> Iterator[Frame]:
    """Every frame that is due in each span. A source frame is encoded once, though two spans have it."""
    with _loaded(phase, network, Rife) as rife:
        encoded: dict[int, Tensor] = {}
        for span in spans:
            encoded = {index: encoded[index] for index in encoded if index == span.index}
            if span.second is not None:
                for index, frame in enumerate((span.first, span.second), span.index):
                    if index not in encoded:
                        encoded[index] = rife.encode(_as_picture(frame, phase, torch.float32))
            size = span.first.shape[1], span.first.shape[0]
            for moment in span.moments:
                if moment:
                    yield _as_frame(rife(encoded[span.index], encoded[span.index + 1], moment, size), size, "RIFE")
                else:
                    yield span.first


def upscaled(
    turn: Turn, network: Component[UpscalerConfig], frames: Iterable[Frame], size: tuple[int, int]
) -> Iterator[Frame]:
    """Each frame through the network, in the plan's tiles, and then scaled to `size`."""
    phase = turn.phase
    tile_rows = phase.settings["tile_rows"]
    with _loaded(phase, network, build_upscaler) as upscaler:
        if isinstance(upscaler, RrdbNet):
            columns, rows = (side // upscaler.config.unshuffle for side in turn.given.source.media.size)
            upscaler.fused = choose_conv(upscaler.body[0], min(rows, tile_rows), columns, turn.given.run.engine)
            turn.facts["upscaler_kernels"] = "triton" if upscaler.fused else "torch"
        for frame in frames:
            picture = _as_picture(frame, phase, _dtype(phase))
            yield _as_frame(upscaler(picture, tile_rows), size, "The upscaler")


def _dtype(phase: Phase) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, network_dtype(str(phase.dtype).removeprefix("torch.")))
    return dtype


@contextmanager
def _loaded(phase: Phase, network: Component[Any], build: Callable[[Any], Module]) -> Iterator[Module]:
    def load() -> Module:
        return load_module(phase, lambda: build(network.config), network.weights, _dtype(phase), channels_last=True)

    with ExitStack() as stack:
        if _dtype(phase) == torch.float32:
            stack.enter_context(phase.device.full_precision())
        yield stack.enter_context(on_device(phase, load))


def _as_picture(frame: Frame, phase: Phase, dtype: torch.dtype) -> Tensor:
    """[1, 3, height, width] in 0..1, with its channels last."""
    return torch.tensor(frame).to(phase.device.torch)[None].permute(0, 3, 1, 2).to(dtype).div_(255)


def _as_frame(picture: Tensor, size: tuple[int, int], maker: str) -> Frame:
    frame, is_finite = in_8_bits(picture, size)
    if not is_finite:
        raise JobFailed(f"{maker} overflowed. Set the number format (--dtype) to float32, or use another file.")
    return frame.cpu().numpy()


def in_8_bits(picture: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """[height, width, 3] of `size`, and whether the picture was finite.

    A channel at a time, since a network's result in float32 can be the largest tensor of all.
    """
    frame = torch.empty(size[1], size[0], 3, dtype=torch.uint8, device=picture.device)
    total = torch.zeros((), device=picture.device)
    for channel in range(3):
        levels = picture[:, channel, None].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        total += levels.sum()
        levels.clamp_(0, 1)
        if levels.shape[2:] != frame.shape[:2]:
            levels = F.interpolate(levels, frame.shape[:2], mode="bicubic", antialias=True).clamp_(0, 1)
        frame[:, :, channel] = levels[0, 0].mul_(255).round_()
        del levels
    return frame, total.isfinite()
