"""The autoencoder's memory and arithmetic, counted from its structure."""

import math
from dataclasses import dataclass, replace

from backends.engine.kernels.limits import scratch_bytes
from backends.engine.planning.demand import PhaseDemand, Setup, Source
from backends.engine.planning.work import Work
from backends.engine.vae.geometry import Stage, VaeGeometry
from backends.engine.weights.costs import source_of
from backends.engine.weights.stored import Shape, Weights, bytes_of
from backends.units import MIB

BAND_BYTES = (1024 * MIB, 256 * MIB, 64 * MIB, 16 * MIB)
SPILL_STEPS = 16
STEADY_FRAMES = 25
"""The encoder skips a repeated frame once it has filled the layers' memory, which takes about this many."""


@dataclass
class _Tally:
    """Counts in values, not bytes."""

    history: int = 0
    largest_history: int = 0
    working: int = 0
    largest_frame: int = 0
    largest_window: int = 0
    flops: float = 0
    traffic: float = 0
    calls: int = 0

    def convolve(self, pixels: int, frames: int, inputs: int, outputs: int, taps: int = 3, area: int = 9) -> None:
        remembered = min(taps - 1, frames - 1) and taps - 1
        self.history += remembered * pixels * inputs
        self.largest_history = max(self.largest_history, remembered * pixels * inputs)
        self.largest_frame = max(self.largest_frame, pixels * inputs)
        self.largest_window = max(self.largest_window, pixels * (min(taps, frames) * inputs + outputs))
        self.flops += 2 * frames * pixels * inputs * outputs * area * min(taps, frames)
        # The norm, the window's copy and its reading, the bias and the residual.
        self.traffic += frames * pixels * ((2 + 3 * min(taps, frames)) * inputs + 6 * outputs)
        self.calls += frames

    def resnets(self, stage: Stage, pixels: int, frames: int, waiting: int) -> None:
        self.convolve(pixels, frames, stage.in_channels, stage.channels)
        for _ in range(2 * len(stage.resnets) - 1):
            self.convolve(pixels, frames, stage.channels, stage.channels)
        inside = max(stage.in_channels + stage.channels, 3 * stage.channels)
        self.working = max(self.working, waiting + pixels * (stage.in_channels + inside))

    def middle(self, pixels: int, frames: int, width: int) -> None:
        for _ in range(4):
            self.convolve(pixels, frames, width, width)
        self.flops += frames * (4 * pixels**2 * width + 8 * pixels * width**2)
        self.working = max(self.working, 10 * pixels * width)


def decode_demand(
    vae: VaeGeometry, weights: Weights, frames: int, height: int, width: int, type_name: str, is_saved: bool = True
) -> PhaseDemand:
    """`is_saved` says that the frames are compressed as they come."""
    tally, stages = _Tally(), vae.decoder_stages()
    pixels = latent_pixels = height * width // vae.space_stride**2
    count = (frames - 1) // vae.time_stride + 1
    tally.convolve(pixels, count, vae.latent_channels, stages[0].channels)
    tally.middle(pixels, count, stages[0].channels)
    waiting = 0  # What the coarser stages hold while a finer one runs.
    for stage in stages:
        tally.resnets(stage, pixels, count, waiting)
        waiting += pixels * (stage.in_channels + stage.channels)
        if stage.resamples_time and frames > 1:
            tally.convolve(pixels, count, stage.channels, 2 * stage.channels, area=1)
            waiting += 2 * pixels * stage.channels
            count = 2 * count - 1
        if stage.resampler:
            pixels *= 4
            tally.convolve(pixels, count, stage.channels, stage.out_channels, taps=1)
    tally.convolve(pixels, count, stages[-1].channels, vae.pixel_channels)
    tally.working += 24 * height * width  # The finished frame, on its way to eight bits.
    work = Work(spilled=3 * frames * height * width, saved_pixels=frames * height * width * is_saved)
    return _demand("decode", tally, work, vae.decoder_shapes(), weights, latent_pixels, frames, type_name)


def encode_demand(
    vae: VaeGeometry, weights: Weights, frames: int, height: int, width: int, type_name: str, work: Work | None = None
) -> PhaseDemand:
    tally, stages = _Tally(), vae.encoder_stages()
    pixels, count = height * width // vae.patch**2, frames
    tally.convolve(pixels, count, vae.pixel_channels, stages[0].in_channels)
    waiting = pixels * (stages[0].in_channels + 4 * vae.pixel_channels)
    for stage in stages:
        tally.resnets(stage, pixels, count, waiting + (3 * pixels * stage.in_channels if vae.has_shortcuts else 0))
        if stage.resampler:
            tally.convolve(pixels, count, stage.channels, stage.channels // 4, taps=1)
            # A stage keeps its last input and output, to skip a repeat, and frames for its time convolution.
            waiting += pixels * (2 * stage.in_channels + stage.channels)
            pixels //= 4
        if stage.resamples_time:
            count = (count + 1) // 2
    tally.middle(pixels, count, stages[-1].channels)
    tally.convolve(pixels, count, stages[-1].channels, 2 * vae.latent_channels)
    return _demand("encode", tally, work or Work(), vae.encoder_shapes(), weights, pixels, frames, type_name)


def _demand(
    name: str, tally: _Tally, work: Work, shapes: dict[str, Shape], weights: Weights, latent_pixels: int, frames: int,
    type_name: str,
) -> PhaseDemand:  # fmt: skip
    size = bytes_of(type_name, 1)
    counts = [math.prod(shape) for shape in shapes.values()]
    history, whole = tally.history * size, tally.largest_window * size
    # A convolution's weight is copied when it runs on a short window, and the middle attention needs room too.
    steady = (tally.working + max(counts)) * size + scratch_bytes(tally.largest_frame, latent_pixels**2)
    traffic = tally.traffic * size
    work += Work(convolutions=tally.flops, traffic=traffic, plain_traffic=1.5 * traffic, launches=10 * tally.calls)
    setups = []
    for band in sorted({min(limit, whole) for limit in BAND_BYTES}, reverse=True):
        for step in range(SPILL_STEPS + 1 if history else 1):
            spill = history * step // SPILL_STEPS
            setups.append(
                Setup(
                    vram_bytes=steady + history - spill + 2 * band,  # The second band is the library's workspace.
                    settings={"band_bytes": band, "spill_bytes": spill},
                    ram_bytes=spill and spill + 2 * tally.largest_history * size,
                    slowdown=1 if band == whole else 1.05 + 4 * MIB / band,
                    lean_bytes=(tally.working + max(counts)) * size + history - spill + 3 * band // 2,
                    work=replace(work, spilled=work.spilled + 3 * spill * frames // 2),
                )
            )
    held = sum(counts) * size
    stored = {name: weights[name].held_as(type_name) for name in shapes if name in weights}
    source = source_of(stored) if stored else Source(held)
    return PhaseDemand(name, tuple(setups), fixed_bytes=held, source=source, prelude_bytes=held + 4 * max(counts))
