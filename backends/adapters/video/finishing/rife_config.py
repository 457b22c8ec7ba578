"""RIFE 4.7 to 4.26: a network's sizes from its file's tensors, and what running it takes."""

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

RIFE = HubFile("Comfy-Org/frame_interpolation", "frame_interpolation/rife_v4.26.safetensors", 22_674_688)
RESIDUAL_LAYERS = 8
LITE_CHANNELS = 24
"""In its last block. Only this tells 4.25.lite, which looks at coarser scales, from the others of five blocks."""
FULL_SCALE_PIXELS = 2560 * 1440
"""Above this the flow is found at half the size, as RIFE's authors advise for 4K."""
RESERVED = 1.2
"""What an allocator without expandable segments holds for each byte in use, since each block has its own sizes."""
TRAINING_ONLY = ("teacher.", "caltime.")
RENAMINGS = (
    (r"^block(\d)\.", r"blocks.\1."),
    (r"\.conv0\.(\d)\.0\.", r".down.\1."),
    (r"\.convblock\.", ".layers."),
    (r"\.lastconv\.0\.", ".up."),
    (r"^encode\.(?:cnn)?(\d)\.", r"encoder.\1."),
)


@dataclass(frozen=True)
class RifeConfig:
    """The defaults are 4.26's."""

    block_channels: tuple[int, ...] = (192, 128, 96, 64, 32)
    encoder_channels: int = 16
    encoder_layers: int = 4
    features: int = 4
    """The channels that the encoder adds to a frame's three."""
    carried: int = 8
    """The channels that a block hands to the next, beside the flow and the mask."""

    def strides(self, size: tuple[int, int]) -> tuple[int, ...]:
        """How many times smaller than frames of this size each block works."""
        count = len(self.block_channels)
        is_lite = count == 5 and self.block_channels[-1] == LITE_CHANNELS
        strides = (32, 16, 8, 4, 1) if is_lite else (16, 8, 4, 2, 1)[-count:]
        return tuple(2 * stride for stride in strides) if size[0] * size[1] > FULL_SCALE_PIXELS else strides

    def padded(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size that the coarsest block divides evenly."""
        multiple = 4 * self.strides(size)[0]
        return size[0] + -size[0] % multiple, size[1] + -size[1] % multiple

    def inputs(self, block: int) -> int:
        """Both frames with their features and the moment; after the first block, also what the last one found."""
        return 2 * (3 + self.features) + 1 + (5 + self.carried if block else 0)

    def shapes(self) -> dict[str, Shape]:
        """Of its state dict."""
        shapes: dict[str, Shape] = {}
        for layer in range(self.encoder_layers - 1):
            shapes |= conv_shapes(f"encoder.{layer}", self.encoder_channels if layer else 3, self.encoder_channels)
        shapes |= _doubling_shapes(f"encoder.{self.encoder_layers - 1}", self.encoder_channels, self.features)
        for block, channels in enumerate(self.block_channels):
            shapes |= conv_shapes(f"blocks.{block}.down.0", self.inputs(block), channels // 2)
            shapes |= conv_shapes(f"blocks.{block}.down.1", channels // 2, channels)
            for layer in range(RESIDUAL_LAYERS):
                shapes |= conv_shapes(f"blocks.{block}.layers.{layer}.conv", channels, channels)
                shapes[f"blocks.{block}.layers.{layer}.beta"] = (1, channels, 1, 1)
            shapes |= _doubling_shapes(f"blocks.{block}.up", channels, 4 * self.outputs)
        return shapes

    @property
    def outputs(self) -> int:
        """A block's: two flows, a mask, and what it carries on, or else one unused channel."""
        return 5 + (self.carried or 1)


def _doubling_shapes(name: str, inputs: int, outputs: int) -> dict[str, Shape]:
    return {f"{name}.weight": (inputs, outputs, 4, 4), f"{name}.bias": (outputs,)}


def default_stand_in() -> Component[RifeConfig]:
    """To plan with, before `RIFE` is downloaded."""
    config = RifeConfig()
    return Component(config, placeholders(config.shapes(), "F32"))


def read_rife(path: Path, field: str) -> Component[RifeConfig]:
    """Refuses a file of any other network."""
    weights = _in_our_names(open_network(path, field))
    layers = sum(bool(re.fullmatch(r"encoder\.\d\.weight", name)) for name in weights)
    channels = tuple(filter(None, (shape_of(weights, f"blocks.{block}.down.1")[0] for block in range(6))))
    outputs = shape_of(weights, "blocks.0.up")[1] // 4
    config = RifeConfig(
        block_channels=channels,
        encoder_channels=shape_of(weights, "encoder.0")[0],
        encoder_layers=layers,
        features=shape_of(weights, f"encoder.{layers - 1}")[1],
        carried=outputs - 5 if outputs > 6 else 0,
    )
    shapes = config.shapes()
    is_alike = all(shapes.get(name) == weight.shape for name, weight in weights.items())
    if len(channels) not in (4, 5) or layers not in (2, 4) or not is_alike:
        raise BadInput(
            f'{path} is not an interpolator that Shoehorn runs. Set "{field}" to a RIFE network from 4.7 to 4.26, '
            'or to "rife" or "flow".',
            field=field,
        )
    return Component(config, take_weights(path, weights, shapes))


def _in_our_names(weights: Weights) -> dict[str, Weight]:
    """From the authors' or ComfyUI's."""
    counts_activations = "encode.6.weight" in weights

    def renamed(name: str) -> str:
        if counts_activations:
            name = re.sub(r"^encode\.(\d)\.", lambda found: f"encode.{int(found[1]) // 2}.", name)
        for pattern, replacement in RENAMINGS:
            name = re.sub(pattern, replacement, name)
        return name

    return {renamed(name): weight for name, weight in weights.items() if not name.startswith(TRAINING_ONLY)}


def rife_setup(config: RifeConfig, size: tuple[int, int], frames: int, type_name: str) -> Setup:
    """For `frames` new ones. It leaves out the host's work. A flow may reach anywhere, so there are no tiles."""
    value_bytes = bytes_of(type_name, 1)
    width, height = config.padded(size)
    pixels = width * height
    frame = 4 * (3 + config.features)
    inputs = value_bytes * config.inputs(1)
    # In float32: both frames and the flow. A block's input is gathered beside them, from one warped frame at a time.
    steady = 2 * frame + 16 + value_bytes * config.outputs
    gathering = inputs + frame + 24
    # cuDNN copies an input into a workspace to pad its channels to a multiple of eight.
    convolving = 2 * inputs + 8 * value_bytes + value_bytes * config.block_channels[-1] // 4
    channel_pairs = sum(
        (config.inputs(1) * channels / 8 + (RESIDUAL_LAYERS + 2) * channels**2 / 16) / stride**2
        for channels, stride in zip(config.block_channels, config.strides(size), strict=True)
    )
    traffic = pixels * len(config.block_channels) * (8 * frame + 200 + 4 * inputs)
    work = Work(
        convolutions=18 * pixels * (channel_pairs + config.encoder_channels**2),
        traffic=traffic,
        plain_traffic=traffic,
        launches=90 * len(config.block_channels),
        spilled=6 * pixels,
    )
    working = pixels * (steady + max(gathering, convolving))
    return Setup(int(RESERVED * working), lean_bytes=working, slowdown=1.5, work=work * frames)
