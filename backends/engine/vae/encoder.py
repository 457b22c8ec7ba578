"""Frames to latents, one frame at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from backends.engine.vae.config import Stage, VaeConfig
from backends.engine.vae.layers import Layers


class _Steady:
    """Skips causal layers once the same frame has filled all that they remember.

    An image is encoded at the head of a clip of blank frames, which makes this most of the work.
    """

    def __init__(self, remembered_frames: int) -> None:
        self._remembered_frames = remembered_frames
        self._last: tuple[Tensor, Tensor] | None = None
        self._repeats = 0

    def __call__(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`forward` is not kept: it refers to its owner, and the cycle would hold every layer's history on the card."""
        self._repeats = self._repeats + 1 if self._last and self._last[0] is x else 0
        if self._last is None or self._repeats <= self._remembered_frames:
            self._last = None
            self._last = x, forward(x)
        return self._last[1]


class _Descent:
    """One stage. Where it halves time, it gives a frame for the first and then for every second."""

    def __init__(self, stage: Stage, layers: Layers, has_shortcut: bool) -> None:
        self._stage = stage
        self._layers = layers
        self._has_shortcut = has_shortcut
        self._resnets = [layers.resnet(name) for name in stage.resnets]
        self._in_space = _Steady(remembered_frames=4 * len(stage.resnets))
        self._window: list[Tensor] = []
        self._skipped: Tensor | None = None

    def __call__(self, entered: Tensor) -> Tensor | None:
        x = self._in_space(self._shrink, entered)
        if not self._stage.resamples_time:
            return x + self._average([entered]) if self._has_shortcut else x
        self._window.append(x)
        if len(self._window) == 2:
            self._skipped = entered if self._has_shortcut else None
            return None
        if len(self._window) == 3:
            x = self._layers.convolve(f"{self._stage.resampler}.time_conv", self._window)
            self._window = self._window[-1:]
        if not self._has_shortcut:
            return x
        earlier = self._skipped
        self._skipped = None
        return x + self._average([torch.zeros_like(entered) if earlier is None else earlier, entered])

    def _shrink(self, x: Tensor) -> Tensor:
        for resnet in self._resnets:
            x = resnet(x)
        resampler = self._stage.resampler
        return self._layers.convolve(f"{resampler}.resample.1", [x], stride=2) if resampler else x

    def _average(self, frames: list[Tensor]) -> Tensor:
        """Time, rows and columns folded into channels, then averaged in groups."""
        height, width, channels = frames[0].shape
        cell = 2 if self._stage.resampler else 1
        cells = [frame.view(height // cell, cell, width // cell, cell, channels) for frame in frames]
        folded = torch.stack([frame.permute(0, 2, 4, 1, 3) for frame in cells], dim=3)
        return folded.reshape(height // cell, width // cell, self._stage.channels, -1).mean(dim=3)


class Encoder:
    """Remembers earlier frames, so each clip needs a new one."""

    def __init__(self, config: VaeConfig, layers: Layers) -> None:
        self._config = config
        self._layers = layers
        self._first = layers.causal("encoder.conv_in")
        self._leave = layers.causal("encoder.conv_out")
        self._enter = _Steady(remembered_frames=2)
        self._descents = [_Descent(stage, layers, config.has_shortcuts) for stage in config.encoder_stages()]
        self._middle = layers.middle("encoder.mid_block")

    def moments(self, frame: Tensor) -> Tensor | None:
        """The posterior's mean and log variance, when this [height, width, 3] frame completes a latent frame."""
        x = self._enter(lambda frame: self._first(self._patch(frame)), frame)
        for descent in self._descents:
            lower = descent(x)
            if lower is None:
                return None
            x = lower
        moments = self._leave(self._layers.activate("encoder.norm_out", self._middle(x)))
        return self._layers.convolve("quant_conv", [moments])

    def _patch(self, frame: Tensor) -> Tensor:
        height, width, _ = frame.shape
        patch = self._config.patch
        cells = frame.view(height // patch, patch, width // patch, patch, 3).permute(0, 2, 4, 3, 1)
        return cells.reshape(height // patch, width // patch, -1)
