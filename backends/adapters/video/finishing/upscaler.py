"""Real-ESRGAN's networks, in tiles that change nothing but the memory that they take.

An output pixel of the large network depends on about 350 input pixels each way, so no overlap of whole-network tiles
could be exact. Instead each block runs over the whole frame, a band of rows at a time, before the next one starts.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backends.adapters.video.finishing.upscaler_config import (
    BLOCK_HALO,
    TAIL_HALO,
    CompactConfig,
    RrdbConfig,
    UpscalerConfig,
)

if TYPE_CHECKING:
    from backends.engine.kernels.conv.fused import FusedConv

SLOPE = 0.2
RESIDUAL_SCALE = 0.2


def in_tiles(layers: Callable[[Tensor], Tensor], x: Tensor, tile_rows: int, halo: int, scale: int = 1) -> Tensor:
    """`layers(x)` for [1, channels, rows, columns], where a result's row depends on `halo` rows above and below."""
    rows = x.shape[2]
    if tile_rows >= rows:
        return layers(x)
    out = None
    for start in range(0, rows, tile_rows):
        stop = min(start + tile_rows, rows)
        top = max(0, start - halo)
        tile = layers(x[:, :, top : stop + halo])
        if out is None:
            shape = 1, tile.shape[1], rows * scale, tile.shape[3]
            out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        out[:, :, start * scale : stop * scale] = tile[:, :, (start - top) * scale : (stop - top) * scale]
        del tile
    assert out is not None
    return out


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class DenseBlock(nn.Module):
    """Each convolution sees the input and all the earlier ones' results."""

    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.conv1 = _conv(channels, growth)
        self.conv2 = _conv(channels + growth, growth)
        self.conv3 = _conv(channels + 2 * growth, growth)
        self.conv4 = _conv(channels + 3 * growth, growth)
        self.conv5 = _conv(channels + 4 * growth, channels)

    def forward(self, x: Tensor) -> Tensor:
        seen = x
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            seen = torch.cat([seen, F.leaky_relu_(conv(seen), SLOPE)], dim=1)
        return torch.add(x, self.conv5(seen), alpha=RESIDUAL_SCALE)

    def write(self, fused: "FusedConv", seen: Tensor, out: Tensor, skip: Tensor | None = None) -> None:
        """The same with no copies: `seen` is [rows, columns, channels], and has room after the input's channels."""
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            fused(conv, seen, seen[:, :, conv.in_channels :], slope=SLOPE)
        fused(self.conv5, seen, out, scale=RESIDUAL_SCALE, skip=skip)


class ResidualInResidualBlock(nn.Module):
    """Three dense blocks, added to their input."""

    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.rdb1 = DenseBlock(channels, growth)
        self.rdb2 = DenseBlock(channels, growth)
        self.rdb3 = DenseBlock(channels, growth)

    def forward(self, x: Tensor, fused: "FusedConv | None" = None) -> Tensor:
        if fused is None:
            return torch.add(x, self.rdb3(self.rdb2(self.rdb1(x))), alpha=RESIDUAL_SCALE)
        pixels = x[0].permute(1, 2, 0).contiguous()
        rows, columns, channels = pixels.shape
        first, second = (x.new_empty(rows, columns, self.rdb1.conv5.in_channels) for _ in range(2))
        out = torch.empty_like(pixels)
        first[:, :, :channels] = pixels
        self.rdb1.write(fused, first, second)
        self.rdb2.write(fused, second, first)
        self.rdb3.write(fused, first, out, skip=pixels)
        return out[None].permute(0, 3, 1, 2)


class RrdbNet(nn.Module):
    """The large network, of residual-in-residual dense blocks."""

    fused: "FusedConv | None" = None
    """The kernel for its blocks, where that is quicker."""

    def __init__(self, config: RrdbConfig) -> None:
        super().__init__()
        self.config = config
        channels = config.channels
        self.conv_first = _conv(3 * config.unshuffle**2, channels)
        self.body = nn.ModuleList(ResidualInResidualBlock(channels, config.growth) for _ in range(config.blocks))
        self.conv_body = _conv(channels, channels)
        self.conv_up = nn.ModuleList(_conv(channels, channels) for _ in range(config.doublings))
        self.conv_hr = _conv(channels, channels)
        self.conv_last = _conv(channels, 3)

    def forward(self, picture: Tensor, tile_rows: int) -> Tensor:
        """From [1, 3, rows, columns] in 0..1 to the same, `config.scale` times as large."""
        config = self.config
        rows, columns = picture.shape[2:]
        if config.unshuffle > 1:
            padded = F.pad(picture, (0, -columns % config.unshuffle, 0, -rows % config.unshuffle), mode="reflect")
            picture = F.pixel_unshuffle(padded, config.unshuffle).contiguous(memory_format=torch.channels_last)
        features = self._features(picture, tile_rows)
        enlarged = in_tiles(self._tail, features, config.tail_rows(tile_rows), TAIL_HALO, 1 << config.doublings)
        return enlarged[:, :, : rows * config.scale, : columns * config.scale]

    def _features(self, picture: Tensor, tile_rows: int) -> Tensor:
        shallow = in_tiles(self.conv_first, picture, tile_rows, halo=1)
        deep = shallow
        for block in self.body:
            deep = in_tiles(partial(block, fused=self.fused), deep, tile_rows, BLOCK_HALO)
        return in_tiles(self.conv_body, deep, tile_rows, halo=1).add_(shallow)

    def _tail(self, x: Tensor) -> Tensor:
        for conv in self.conv_up:
            x = F.interpolate(x, scale_factor=2, mode="nearest")
            x = F.leaky_relu_(conv(x), SLOPE)
        x = F.leaky_relu_(self.conv_hr(x), SLOPE)
        picture: Tensor = self.conv_last(x)
        return picture


class CompactNet(nn.Module):
    """The small network, a plain stack of convolutions."""

    def __init__(self, config: CompactConfig) -> None:
        super().__init__()
        self.config = config
        self.body = nn.Sequential()
        for layer in range(config.layers - 1):
            self.body.append(_conv(config.channels if layer else 3, config.channels))
            self.body.append(nn.PReLU(config.channels))
        self.body.append(_conv(config.channels, 3 * config.scale**2))

    def forward(self, picture: Tensor, tile_rows: int) -> Tensor:
        """From [1, 3, rows, columns] in 0..1 to the same, `config.scale` times as large."""
        return in_tiles(self._enlarged, picture, tile_rows, self.config.layers, self.config.scale)

    def _enlarged(self, picture: Tensor) -> Tensor:
        """The network adds detail to the picture with its pixels repeated."""
        detail = F.pixel_shuffle(self.body(picture), self.config.scale)
        return detail.add_(F.interpolate(picture, scale_factor=self.config.scale, mode="nearest"))


def build_upscaler(config: UpscalerConfig) -> nn.Module:
    """The network of either kind."""
    return RrdbNet(config) if isinstance(config, RrdbConfig) else CompactNet(config)
