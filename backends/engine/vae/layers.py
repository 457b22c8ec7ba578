"""The autoencoder's layers, each taking one frame as [height, width, channels].

A causal 3D convolution is a 2D one over the last frames stacked as channels. Nothing is blended: a band
of rows reads its true neighbours, so the result does not depend on how the work is cut up.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.kernels.attention import attend
from backends.engine.kernels.plain import Kernels

Resample = Literal["up", "down"] | None


def arrange(name: str, values: Tensor) -> Tensor:
    """A stored weight as the layers use it. Convolutions become [out, rows, columns, frames, in]."""
    if not name.endswith(".weight"):
        return values.flatten().clone()
    with_time = values if values.ndim == 5 else values[:, :, None]
    return with_time.permute(0, 3, 4, 2, 1).clone(memory_format=torch.contiguous_format)


class Layers:
    """Builds the layers for one clip, and shares out the memory that the plan allows them."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        kernels: Kernels,
        attention: str,
        settings: Mapping[str, int],
        is_clip: bool,
    ) -> None:
        self._weights, self._kernels, self._attention, self._is_clip = weights, kernels, attention, is_clip
        self._band_bytes, self._spill_bytes = settings["band_bytes"], settings["spill_bytes"]

    def convolve(
        self, name: str, window: Sequence[Tensor], resample: Resample = None, residual: Tensor | None = None
    ) -> Tensor:
        """One output frame from `window`, oldest first. Frames before it count as zeros."""
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        kernel = weight[:, :, :, -len(window) :].flatten(3).contiguous().permute(0, 3, 1, 2)
        height, width, channels = window[-1].shape
        up, down = (2 if resample == "up" else 1), (2 if resample == "down" else 1)
        halo = weight.shape[1] // 2

        def band(start: int, stop: int) -> Tensor:
            first, last = start if down > 1 else max(start - halo, 0), min(stop + halo, height)
            rows = [frame[first:last].to(bias.device) for frame in window]
            x = (torch.cat(rows, dim=2) if len(rows) > 1 else rows[0])[None]
            del rows
            if up > 1:
                x = x[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).reshape(1, 2 * (last - first), 2 * width, -1)
            if down > 1:
                x = F.pad(x, (0, 0, 0, 1, 0, int(stop == height)))
            y = F.conv2d(x.permute(0, 3, 1, 2), kernel, bias, stride=down, padding=0 if down > 1 else halo)
            return y[0].permute(1, 2, 0)[(start - first) * up : (stop - first) * up // down]

        row_bytes = width * up * up * (len(window) * channels + len(bias) // down**2) * bias.element_size()
        bands = -(-height * row_bytes // self._band_bytes)
        if bands == 1:
            out = band(0, height).contiguous()
            return out if residual is None else out.add_(residual)
        step = 2 * -(-height // (2 * bands))  # Even, for the stride of two.
        out = bias.new_empty(height * up // down, width * up // down, len(bias))
        for start in range(0, height, step):
            rows = slice(start * up // down, (start + step) * up // down)
            if residual is None:
                out[rows] = band(start, min(start + step, height))
            else:
                torch.add(band(start, min(start + step, height)), residual[rows], out=out[rows])
        return out

    def causal(self, name: str) -> Callable[..., Tensor]:
        """A convolution that remembers the frames it was given, in system RAM if the plan spills them."""
        history: deque[Tensor] = deque(maxlen=self._weights[f"{name}.weight"].shape[3] - 1 if self._is_clip else 0)
        spills: bool | None = None

        def forward(x: Tensor, residual: Tensor | None = None) -> Tensor:
            nonlocal spills
            out = self.convolve(name, [*history, x], residual=residual)
            if history.maxlen:
                if spills is None:  # The earliest layers spill first.
                    spills = self._spill_bytes > 0
                    self._spill_bytes -= history.maxlen * x.nbytes
                if spills:  # Into the oldest frame's memory, as fresh pages cost more than the copy.
                    x = history.popleft().copy_(x) if len(history) == history.maxlen else x.to("cpu", copy=True)
                history.append(x)
            return out

        return forward

    def activate(self, norm: str, x: Tensor) -> Tensor:
        return self._kernels.rms_silu(x.reshape(-1, x.shape[2]), self._weights[f"{norm}.gamma"]).view(x.shape)

    def resnet(self, name: str) -> Callable[[Tensor], Tensor]:
        first, second = self.causal(f"{name}.conv1"), self.causal(f"{name}.conv2")
        widens = f"{name}.conv_shortcut.weight" in self._weights

        def forward(x: Tensor) -> Tensor:
            hidden = first(self.activate(f"{name}.norm1", x))
            hidden = self.activate(f"{name}.norm2", hidden)
            return second(hidden, self.convolve(f"{name}.conv_shortcut", [x]) if widens else x)

        return forward

    def middle(self, name: str) -> Callable[[Tensor], Tensor]:
        first, second = self.resnet(f"{name}.resnets.0"), self.resnet(f"{name}.resnets.1")
        return lambda x: second(self._attend(f"{name}.attentions.0", first(x)))

    def _attend(self, name: str, x: Tensor) -> Tensor:
        channels = x.shape[2]
        normed = F.rms_norm(x, (channels,), self._weights[f"{name}.norm.gamma"], 1e-24)
        q, k, v = self.convolve(f"{name}.to_qkv", [normed]).view(-1, 3, channels).transpose(0, 1).contiguous()
        return self.convolve(f"{name}.proj", [attend(self._attention, q, k, v, heads=1).view(x.shape)], residual=x)
