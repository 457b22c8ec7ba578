"""The autoencoder's layers, each taking one frame as [height, width, channels].

A causal 3D convolution is a 2D one over the last frames stacked as channels. Nothing is blended: a band
of rows reads its true neighbours, so the result does not depend on how the work is cut up.
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.kernels.attention.sdpa import attend
from backends.engine.kernels.plain import Kernels
from backends.engine.vae.config import is_enlarging

MERGED_TAPS = ((slice(0, 1), slice(1, 3)), (slice(0, 2), slice(2, 3)))
"""For the first and second copy of a doubled pixel, the taps of three that fall on each of two source pixels."""


def arrange(name: str, values: Tensor) -> Tensor:
    """A stored weight as the layers use it. Convolutions become [out, rows, columns, frames, in].

    One that enlarges becomes [4 * out, 2, 2, in]: a kernel for each of a pixel's four copies.
    """
    if not name.endswith(".weight"):
        return values.flatten().clone()
    if is_enlarging(name):
        kernel = values.new_empty(2, 2, len(values), 2, 2, values.shape[1])
        for row, column, down, across in itertools.product(range(2), repeat=4):
            taps = values[:, :, MERGED_TAPS[row][down], MERGED_TAPS[column][across]]
            kernel[row, column, :, down, across] = taps.sum((2, 3))
        return kernel.flatten(0, 2)
    with_time = values if values.ndim == 5 else values[:, :, None]
    return with_time.permute(0, 3, 4, 2, 1).clone(memory_format=torch.contiguous_format)


def _convolve(x: Tensor, kernel: Tensor, stride: int, padding: int) -> Tensor:
    """With no bias, which torch would add in a slow pass of its own."""
    y = F.conv2d(x[None].permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), None, stride, padding)
    return y[0].permute(1, 2, 0).contiguous()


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
        self._weights = weights
        self._kernels = kernels
        self._attention = attention
        self._is_clip = is_clip
        self._band_bytes = settings["band_bytes"]
        self._spill_bytes = settings["spill_bytes"]

    def convolve(self, name: str, window: Sequence[Tensor], stride: int = 1, residual: Tensor | None = None) -> Tensor:
        """One output frame from `window`, oldest first. Frames before it count as zeros."""
        weight = self._weights[f"{name}.weight"]
        bias = self._weights[f"{name}.bias"]
        kernel = weight[:, :, :, -len(window) :].flatten(3).contiguous()
        height, width, channels = window[-1].shape
        halo = weight.shape[1] // 2

        def band(start: int, stop: int) -> Tensor:
            first = start if stride > 1 else max(start - halo, 0)
            last = min(stop + halo, height)
            rows = [frame[first:last].to(bias.device) for frame in window]
            x = torch.cat(rows, dim=2) if len(rows) > 1 else rows[0]
            del rows
            if stride > 1:
                x = F.pad(x, (0, 0, 0, 1, 0, int(stop == height)))
            y = _convolve(x, kernel, stride, padding=0 if stride > 1 else halo)
            return y[start - first : (stop - first) // stride]

        bands = self._bands(height, width * (len(window) * channels + len(bias) // stride**2) * bias.element_size())
        if len(bands) == 1:
            out = band(0, height)
            return self._kernels.add_bias(out, bias, residual, out)
        out = bias.new_empty(height // stride, width // stride, len(bias))
        for start, stop in bands:
            rows = slice(start // stride, stop // stride)
            self._kernels.add_bias(band(start, stop), bias, None if residual is None else residual[rows], out[rows])
        return out

    def enlarge(self, name: str, x: Tensor) -> Tensor:
        """Each pixel doubled and then a 3x3 convolution, done as four of 2x2 on the pixels as they are."""
        kernel = self._weights[f"{name}.weight"]
        bias = self._weights[f"{name}.bias"]
        height, width, channels = x.shape
        out = x.new_empty(height, 2, width, 2, len(bias))
        for start, stop in self._bands(height, 4 * width * (channels + len(bias)) * bias.element_size()):
            first = max(start - 1, 0)
            y = _convolve(x[first : stop + 1], kernel, 1, padding=1)[start - first :]
            # A pixel's second copy is found one place further on, in each direction.
            row, column, _ = y.stride()
            cells = y.as_strided(out[start:stop].shape, (row, row + 2 * len(bias), column, column + len(bias), 1))
            torch.add(cells, bias, out=out[start:stop])
            del y, cells
        return out.view(2 * height, 2 * width, -1)

    def _bands(self, height: int, row_bytes: int) -> list[tuple[int, int]]:
        count = -(-height * row_bytes // self._band_bytes)
        step = 2 * -(-height // (2 * count))  # Even, for the stride of two.
        return [(start, min(start + step, height)) for start in range(0, height, step)]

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
                # Into the oldest frame's memory. Frames that came and went would leave ever more holes on the card,
                # and in RAM fresh pages cost more than the copy.
                if len(history) == history.maxlen:
                    history.append(history.popleft().copy_(x))
                else:
                    history.append(x.to("cpu" if spills else x.device, copy=True))
            return out

        return forward

    def activate(self, norm: str, x: Tensor) -> Tensor:
        """The RMS norm of that name, and then SiLU."""
        return self._kernels.rms_silu(x.reshape(-1, x.shape[2]), self._weights[f"{norm}.gamma"]).view(x.shape)

    def resnet(self, name: str) -> Callable[[Tensor], Tensor]:
        """A residual block, which remembers the frames that it has seen."""
        first = self.causal(f"{name}.conv1")
        second = self.causal(f"{name}.conv2")
        widens = f"{name}.conv_shortcut.weight" in self._weights

        def forward(x: Tensor) -> Tensor:
            hidden = first(self.activate(f"{name}.norm1", x))
            hidden = self.activate(f"{name}.norm2", hidden)
            return second(hidden, self.convolve(f"{name}.conv_shortcut", [x]) if widens else x)

        return forward

    def middle(self, name: str) -> Callable[[Tensor], Tensor]:
        """Attention between two residual blocks."""
        first = self.resnet(f"{name}.resnets.0")
        second = self.resnet(f"{name}.resnets.1")
        return lambda x: second(self._attend(f"{name}.attentions.0", first(x)))

    def _attend(self, name: str, x: Tensor) -> Tensor:
        channels = x.shape[2]
        normed = F.rms_norm(x, (channels,), self._weights[f"{name}.norm.gamma"], 1e-24)
        q, k, v = self.convolve(f"{name}.to_qkv", [normed]).view(-1, 3, channels).transpose(0, 1).contiguous()
        return self.convolve(f"{name}.proj", [attend(self._attention, q, k, v, heads=1).view(x.shape)], residual=x)
