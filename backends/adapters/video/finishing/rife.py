"""RIFE's network. From coarse to fine, each block corrects two flows that lead from the new frame to its neighbours.

Its convolutions run in the weights' number format. Frames and flows stay in float32: 16 bits cannot tell a
sixteenth of a pixel across a 1080p frame.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backends.adapters.video.finishing.rife_config import RESIDUAL_LAYERS, RifeConfig

SLOPE = 0.2


class ResidualLayer(nn.Module):
    """A convolution added to its input, with a learned scale for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.beta = nn.Parameter(torch.ones(1, channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu_(torch.addcmul(x, self.conv(x), self.beta), SLOPE)


class FlowBlock(nn.Module):
    """Works at a quarter of its input's size, and returns to it."""

    def __init__(self, inputs: int, channels: int, outputs: int) -> None:
        super().__init__()
        sizes = (inputs, channels // 2), (channels // 2, channels)
        self.down = nn.ModuleList(nn.Conv2d(*size, 3, stride=2, padding=1) for size in sizes)
        self.layers = nn.Sequential(*(ResidualLayer(channels) for _ in range(RESIDUAL_LAYERS)))
        self.up = nn.ConvTranspose2d(channels, 4 * outputs, 4, stride=2, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        """On [batch, channels, rows, columns]."""
        for conv in self.down:
            x = F.leaky_relu_(conv(x), SLOPE)
        return F.pixel_shuffle(self.up(self.layers(x)), 2)


class Rife(nn.Module):
    """Makes a frame between two others."""

    def __init__(self, config: RifeConfig) -> None:
        super().__init__()
        self.config = config
        hidden = config.encoder_channels
        self.encoder = nn.ModuleList([nn.Conv2d(3, hidden, 3, stride=2, padding=1)])
        self.encoder.extend(nn.Conv2d(hidden, hidden, 3, padding=1) for _ in range(config.encoder_layers - 2))
        self.encoder.append(nn.ConvTranspose2d(hidden, config.features, 4, stride=2, padding=1))
        self.blocks = nn.ModuleList(
            FlowBlock(config.inputs(block), channels, config.outputs)
            for block, channels in enumerate(config.block_channels)
        )

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def encode(self, picture: Tensor) -> Tensor:
        """From [1, 3, rows, columns] in 0..1 to the same, padded with black, with its features as further channels."""
        rows, columns = picture.shape[2:]
        width, height = self.config.padded((columns, rows))
        picture = F.pad(picture, (0, width - columns, 0, height - rows))
        x = picture.to(self.dtype, memory_format=torch.channels_last)
        for layer in self.encoder[:-1]:
            x = layer(x)
            if len(self.encoder) > 2:  # The two layers of 4.7 to 4.9 have nothing between them.
                F.leaky_relu_(x, SLOPE)
        return torch.cat([picture.contiguous(), self.encoder[-1](x).float().contiguous()], dim=1)

    def forward(self, first: Tensor, second: Tensor, moment: float, size: tuple[int, int]) -> Tensor:
        """[1, 3, height, width] of `size`, at a moment from 0 to 1 between two encoded frames."""
        flow = None  # [1, 4, rows, columns]: across and down to the first frame, and then to the second.
        state = None  # [1, 1 + carried, rows, columns]: the mask's logit, and what the last block hands on.
        for block, stride in zip(self.blocks, self.config.strides(size), strict=True):
            found = _resized(block(self._block_input(first, second, moment, flow, state, stride)), stride)
            correction = found[:, :4].to(torch.float32, memory_format=torch.contiguous_format)
            flow = correction * stride if flow is None else flow.add_(correction, alpha=stride)
            state = found[:, 4 : 5 + self.config.carried]
            del correction
        assert flow is not None
        assert state is not None
        mask = state[:, :1].float().sigmoid()
        blended = torch.lerp(_warp(second[:, :3], flow[:, 2:]), _warp(first[:, :3], flow[:, :2]), mask)
        return blended[:, :, : size[1], : size[0]]

    def _block_input(
        self, first: Tensor, second: Tensor, moment: float, flow: Tensor | None, state: Tensor | None, stride: int
    ) -> Tensor:
        """The channels are both pictures, both sets of features, the moment, the state and the flow."""
        features = self.config.features
        after_frames = 6 + 2 * features
        shape = 1, self.config.inputs(flow is not None), first.shape[2] // stride, first.shape[3] // stride
        x = torch.empty(shape, dtype=self.dtype, device=first.device, memory_format=torch.channels_last)
        for side, frame in enumerate((first, second)):
            if flow is not None:
                frame = _warp(frame, flow[:, 2 * side : 2 * side + 2])
            frame = _resized(frame, 1 / stride)
            x[:, 3 * side : 3 * side + 3] = frame[:, :3]
            x[:, 6 + features * side : 6 + features * (side + 1)] = frame[:, 3:]
        del frame
        x[:, after_frames] = moment
        if flow is not None and state is not None:
            x[:, after_frames + 1 : -4] = _resized(state, 1 / stride)
            x[:, -4:] = _resized(flow, 1 / stride) / stride
        return x


def _resized(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else F.interpolate(x, scale_factor=factor, mode="bilinear")


def _warp(frame: Tensor, flow: Tensor) -> Tensor:
    """Each pixel takes the value that its flow points at, or the nearest edge's."""
    rows, columns = frame.shape[2:]
    across = torch.linspace(-1, 1, columns, device=frame.device).add(flow[:, 0], alpha=2 / (columns - 1))
    down = torch.linspace(-1, 1, rows, device=frame.device)[:, None].add(flow[:, 1], alpha=2 / (rows - 1))
    grid = torch.stack([across, down], dim=-1)
    del across, down
    return F.grid_sample(frame, grid, padding_mode="border", align_corners=True)
