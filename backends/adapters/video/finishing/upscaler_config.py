"""Real-ESRGAN's two kinds of network: their sizes from a file's tensors, and what running one takes."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from backends.adapters.components.component import Component
from backends.adapters.contract import HubFile
from backends.adapters.video.finishing.weight_files import conv_shapes, open_network, shape_of
from backends.engine.planning.demand import Setup
from backends.engine.planning.work import Work
from backends.engine.weights.reader import take_weights
from backends.engine.weights.stored import Shape, Weight, Weights, bytes_of, placeholders
from backends.errors import BadInput

REALESRGAN = HubFile("Comfy-Org/Real-ESRGAN_repackaged", "RealESRGAN_x4plus.safetensors", 66_857_836)
BLOCK_HALO = 15
"""The rows that a residual-in-residual block looks up and down: one for each of its convolutions."""
TAIL_HALO = 2
SMALLEST_TILE_ROWS = 8
LARGEST_TILE_PIXELS = 1 << 21
"""Larger tiles are no faster, and their tensors would outgrow some kernels' 32-bit indices."""
RESERVED = 3.25
LEAN_RESERVED = 1.25
"""What the allocator holds for each byte in use, since a dense block's growing tensors never fit where the last were.

An H100 showed 2.9, and 1.1 with expandable segments.
"""
THIN_CONVOLUTIONS = 1.5
"""How much longer they take than the wide ones that a machine's speed is measured on."""


@dataclass(frozen=True)
class RrdbConfig:
    """ESRGAN's residual-in-residual dense blocks. The defaults are RealESRGAN_x4plus's."""

    channels: int = 64
    growth: int = 32
    blocks: int = 23
    doublings: int = 2
    unshuffle: int = 1
    """The x2 and x1 editions first fold squares of this many pixels a side into channels."""

    @property
    def scale(self) -> int:
        """How many times longer it makes each side."""
        return (1 << self.doublings) // self.unshuffle

    def shapes(self) -> dict[str, Shape]:
        """Of its state dict."""
        shapes = conv_shapes("conv_first", 3 * self.unshuffle**2, self.channels)
        for block in range(self.blocks):
            for dense in (1, 2, 3):
                for layer in range(5):
                    outputs = self.growth if layer < 4 else self.channels
                    name = f"body.{block}.rdb{dense}.conv{layer + 1}"
                    shapes |= conv_shapes(name, self.channels + layer * self.growth, outputs)
        for name in ("conv_body", *(f"conv_up.{number}" for number in range(self.doublings)), "conv_hr"):
            shapes |= conv_shapes(name, self.channels, self.channels)
        return shapes | conv_shapes("conv_last", self.channels, 3)

    def tail_rows(self, tile_rows: int) -> int:
        """The enlarged pixels of a tile take several times the blocks' memory, so their tiles are lower."""
        return max(1, tile_rows * 4 // max(4, 4**self.doublings))

    def working_values(self, rows: int, columns: int, tile_rows: int) -> int:
        """The most that a forward pass holds beside its input."""
        whole = self.channels * rows * columns
        dense = 4 * self.channels + 8 * self.growth
        if tile_rows >= rows:
            in_blocks = 2 * whole + (dense - self.channels) * rows * columns
        else:
            in_blocks = 3 * whole + dense * min(rows, tile_rows + 2 * BLOCK_HALO) * columns
        enlarged = 4**self.doublings * columns
        tile = min(rows, self.tail_rows(tile_rows) + 2 * TAIL_HALO)
        return max(in_blocks, whole + enlarged * (3 * rows + 2 * self.channels * tile))

    def work(self, rows: int, tile_rows: int, value_bytes: int) -> Work:
        """For one column of a frame."""
        tiles = math.ceil(rows / tile_rows)
        block_rows = 3 * self.blocks * (rows + 2 * BLOCK_HALO * (tiles - 1))
        dense = 4 * self.growth * (self.channels + 1.5 * self.growth) + self.channels * (
            self.channels + 4 * self.growth
        )
        enlarged_rows = rows * 4**self.doublings
        channel_pairs = block_rows * dense + enlarged_rows * 2.5 * self.channels**2
        tail = enlarged_rows * 18 * self.channels
        plain = value_bytes * (tail + block_rows * (19 * self.channels + 50 * self.growth))
        fused = value_bytes * (tail + block_rows * (6 * self.channels + 14 * self.growth))
        return Work(convolutions=18 * channel_pairs, traffic=fused if value_bytes == 2 else plain, plain_traffic=plain)

    @property
    def launches(self) -> int:
        return 60 * self.blocks


@dataclass(frozen=True)
class CompactConfig:
    """SRVGGNetCompact: a plain stack of convolutions, as in realesr-animevideov3 and realesr-general-x4v3."""

    channels: int
    layers: int
    """Its convolutions, the first and the last among them."""
    scale: int
    unshuffle: int = 1

    def shapes(self) -> dict[str, Shape]:
        """Of its state dict."""
        shapes: dict[str, Shape] = {}
        for layer in range(self.layers - 1):
            shapes |= conv_shapes(f"body.{2 * layer}", self.channels if layer else 3, self.channels)
            shapes[f"body.{2 * layer + 1}.weight"] = (self.channels,)
        return shapes | conv_shapes(f"body.{2 * self.layers - 2}", self.channels, 3 * self.scale**2)

    def working_values(self, rows: int, columns: int, tile_rows: int) -> int:
        """The most that a forward pass holds beside its input."""
        output = 3 * self.scale**2
        tile = 2 * max(self.channels, output) * min(rows, tile_rows + 2 * self.layers) * columns
        return tile + (output * rows * columns if tile_rows < rows else 0)

    def work(self, rows: int, tile_rows: int, value_bytes: int) -> Work:
        """For one column of a frame."""
        values = self.channels * self.layers * (rows + 2 * self.layers * (math.ceil(rows / tile_rows) - 1))
        traffic = 6 * values * value_bytes
        return Work(convolutions=18 * values * self.channels, traffic=traffic, plain_traffic=traffic)

    @property
    def launches(self) -> int:
        return 3 * self.layers


UpscalerConfig = RrdbConfig | CompactConfig


def default_stand_in() -> Component[UpscalerConfig]:
    """To plan with, before `REALESRGAN` is downloaded."""
    config = RrdbConfig()
    return Component(config, placeholders(config.shapes(), "F32"))


def read_upscaler(path: Path, field: str) -> Component[UpscalerConfig]:
    """Refuses a file that is of neither kind, or not for colour pictures."""
    weights = _in_our_names(open_network(path, field))
    config = _rrdb_config(weights) or _compact_config(weights)
    if config is None or set(weights) - set(config.shapes()):
        raise BadInput(
            f'{path} is not an upscaler that Shoehorn runs. Set "{field}" to an ESRGAN, Real-ESRGAN or Compact network '
            'for colour pictures, or to "realesrgan" or "lanczos".',
            field=field,
        )
    if config.scale < 2:
        raise BadInput(f'{path} keeps a picture\'s size. Set "{field}" to a network that enlarges it.', field=field)
    return Component(config, take_weights(path, weights, config.shapes()))


def _rrdb_config(weights: Weights) -> RrdbConfig | None:
    channels, inputs, *_ = shape_of(weights, "conv_first")
    growth = shape_of(weights, "body.0.rdb1.conv1")[0]
    if inputs not in (3, 12, 48) or not growth or shape_of(weights, "conv_last")[0] != 3:
        return None
    blocks = sum(name.endswith(".rdb1.conv1.weight") for name in weights)
    doublings = sum(bool(re.fullmatch(r"conv_up\.\d\.weight", name)) for name in weights)
    return RrdbConfig(channels, growth, blocks, doublings, math.isqrt(inputs // 3)) if doublings <= 3 else None


def _compact_config(weights: Weights) -> CompactConfig | None:
    channels, inputs, *_ = shape_of(weights, "body.0")
    layers = sum(len(weight.shape) == 4 for weight in weights.values())
    outputs = shape_of(weights, f"body.{2 * layers - 2}")[0]
    scale = math.isqrt(outputs // 3)
    return CompactConfig(channels, layers, scale) if inputs == 3 and scale and outputs == 3 * scale**2 else None


def _in_our_names(weights: Weights) -> dict[str, Weight]:
    """From Real-ESRGAN's, BSRGAN's or the first ESRGAN's, whose layers are only numbered."""
    numbered = sorted({int(found[1]) for name in weights if (found := re.match(r"model\.(\d{1,2})\.weight", name))})
    roles = ["conv_first", *(f"conv_up.{number}" for number in range(len(numbered) - 3)), "conv_hr", "conv_last"]
    rules = [(rf"^model\.{number}\.(?=weight|bias)", f"{role}.") for number, role in zip(numbered, roles, strict=False)]
    rules += [
        (r"^(?:model\.1\.sub|RRDB_trunk)\.(\d+)\.RDB(\d)\.conv(\d)(?:\.0)?\.", r"body.\1.rdb\2.conv\3."),
        (r"^(?:model\.1\.sub\.\d+|trunk_conv)\.(?=weight|bias)", "conv_body."),
        (r"^HRconv\.", "conv_hr."),
    ]
    rules += [(rf"^(?:conv_up|upconv){number + 1}\.", f"conv_up.{number}.") for number in range(3)]

    def renamed(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {renamed(name): weight for name, weight in weights.items()}


def upscaler_setups(
    config: UpscalerConfig, source: tuple[int, int], target: tuple[int, int], frames: int, type_name: str
) -> list[Setup]:
    """One for each height of tile, the largest first. They leave out the host's work."""
    value_bytes = bytes_of(type_name, 1)
    columns, rows = (math.ceil(side / config.unshuffle) for side in source)
    pixels = source[0] * source[1]
    enlarged = pixels * config.scale**2
    # The network's result, one channel of it in float32, and the frame in 8 bits with that channel resized.
    resizing = (3 * value_bytes + 4) * enlarged + 7 * target[0] * target[1] + 4 * target[0] * source[1] * config.scale
    setups = []
    for tile_rows in _tile_heights(rows, columns):
        forward = config.working_values(rows, columns, tile_rows) * value_bytes
        # A convolution of three channels has them padded to eight in a workspace.
        workspace = 8 * value_bytes * pixels
        frame = config.work(rows, tile_rows, value_bytes) * columns
        frame += Work(launches=config.launches * math.ceil(rows / tile_rows), spilled=3 * target[0] * target[1])
        working = (15 + 6 * value_bytes) * pixels + max(forward + workspace, resizing)
        setups.append(
            Setup(
                int(RESERVED * working),
                lean_bytes=int(LEAN_RESERVED * working),
                settings={"tile_rows": tile_rows},
                slowdown=THIN_CONVOLUTIONS,
                work=frame * frames,
            )
        )
    return setups


def _tile_heights(rows: int, columns: int) -> list[int]:
    """Heights that cut a frame into nearly equal tiles."""
    tiles = math.ceil(rows * columns / LARGEST_TILE_PIXELS)
    heights = [math.ceil(rows / tiles)]
    while heights[-1] >= 2 * SMALLEST_TILE_ROWS:
        tiles *= 2
        heights.append(math.ceil(rows / tiles))
    return heights
