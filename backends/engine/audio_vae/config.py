"""The decoder's sizes, the tensors they imply under diffusers' names, and what a decode needs."""

import math
from dataclasses import dataclass

from backends.engine.planning.demand import PhaseDemand, Setup, Source
from backends.engine.planning.work import Work
from backends.engine.weights.stored import Shape

DILATIONS = (1, 3, 9)
CHUNK_FRAMES = (256, 64, 16)
SLOWDOWN = 2.7
"""Of long, thin convolutions that must repeat exactly, against a matmul."""


@dataclass(frozen=True)
class AudioVaeConfig:
    """An Oobleck decoder's sizes."""

    sample_rate: int
    latent_channels: int
    width: int
    multipliers: tuple[int, ...]
    strides: tuple[int, ...]
    speakers: int
    pads_odd_strides: bool
    """Without it, an upsampling by an odd stride loses its last sample."""

    @property
    def hop(self) -> int:
        """Samples for each latent frame."""
        return math.prod(self.strides)

    def stages(self) -> list[tuple[int, int, int]]:
        """Each upsampling's input channels, output channels and stride."""
        widths = [self.width * factor for factor in (*reversed(self.multipliers), 1)]
        return list(zip(widths, widths[1:], reversed(self.strides), strict=False))

    def reach(self) -> int:
        """How many latent frames to each side a sample depends on."""
        frames = 3.0
        rate = 1
        for *_, stride in self.stages():
            frames += 1 / rate + 3 * sum(DILATIONS) / (rate * stride)
            rate *= stride
        return math.ceil(frames + 3 / rate)

    def shapes(self) -> dict[str, Shape]:
        """Every tensor of the decoder."""
        shapes: dict[str, Shape] = {}

        def conv(name: str, *shape: int, bias: int | None) -> None:
            shapes.update({f"{name}.weight_v": shape, f"{name}.weight_g": (shape[0], 1, 1)})
            shapes.update({f"{name}.bias": (bias,)} if bias else {})

        def snake(name: str, channels: int) -> None:
            shapes.update({f"{name}.{part}": (1, channels, 1) for part in ("alpha", "beta")})

        widest = self.stages()[0][0]
        conv("decoder.conv1", widest, self.latent_channels, 7, bias=widest)
        for index, (inputs, outputs, stride) in enumerate(self.stages()):
            block = f"decoder.block.{index}"
            snake(f"{block}.snake1", inputs)
            conv(f"{block}.conv_t1", inputs, outputs, 2 * stride, bias=outputs)
            for unit in (1, 2, 3):
                for number, kernel in ((1, 7), (2, 1)):
                    snake(f"{block}.res_unit{unit}.snake{number}", outputs)
                    conv(f"{block}.res_unit{unit}.conv{number}", outputs, outputs, kernel, bias=outputs)
        snake("decoder.snake1", self.width)
        conv("decoder.conv2", self.speakers, self.width, 7, bias=None)
        return shapes


def sound_estimate(name: str, config: AudioVaeConfig, frames: int) -> PhaseDemand:
    """In float32: the decoder's sines magnify rounding."""
    counts = [math.prod(shape) for shape in config.shapes().values()]
    rate = 1
    widest = 0
    flops = 0
    traffic = 0
    for inputs, outputs, stride in config.stages():
        rate *= stride
        widest = max(widest, rate * outputs)
        flops += rate * outputs * (4 * inputs + 48 * outputs)
        traffic += 4 * 90 * rate * outputs
    work = (
        Work(float32=flops, traffic=traffic, plain_traffic=traffic, host_pixels=config.hop * config.speakers / 4)
        * frames
    )
    spans = {chunk: min(frames, chunk + 2 * config.reach()) for chunk in CHUNK_FRAMES}
    setups = tuple(
        Setup(
            9 * 4 * widest * span,  # The shorter first and last pieces leave segments that the others cannot use.
            settings={"chunk_frames": chunk},
            ram_bytes=12 * config.speakers * frames * config.hop,
            slowdown=SLOWDOWN * span / min(frames, chunk),
            lean_bytes=4 * 4 * widest * span,
            work=work,
        )
        for chunk, span in spans.items()
    )
    weights = 4 * sum(counts)
    return PhaseDemand(
        name, setups, fixed_bytes=weights, source=Source(weights), prelude_bytes=weights + 6 * max(counts)
    )
