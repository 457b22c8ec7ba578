"""The autoencoder's memory and work, counted from its structure."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from backends.engine.kernels.limits import scratch_bytes
from backends.engine.planning.demand import CONVOLUTION_START_SECONDS, PhaseDemand, Setup, Source
from backends.engine.planning.work import Work
from backends.engine.vae.config import Stage, VaeConfig, is_enlarging
from backends.engine.vae.strips import stage_rows, strips_of
from backends.engine.weights.costs import source_of
from backends.engine.weights.stored import Shape, Weights, bytes_of
from backends.threads import THREADS
from backends.units import MIB

if TYPE_CHECKING:
    from backends.engine.runtime import Phase

BAND_BYTES = (1024 * MIB, 256 * MIB, 64 * MIB, 16 * MIB)
SPILL_STEPS = 8
STRIPS = (1, 2, 3, 5)
LEAST_STRIP_PIXELS = 96
"""In height. A thinner strip is mostly its margins."""
STEADY_FRAMES = 20
"""The encoder skips a repeated frame once it has filled the layers' memory, which takes about this many."""
LEAN_HOLES = 1.11
PLAIN_HOLES = 1.3
"""What the allocator reserves for a frame's passing tensors, over their size."""
STRIP_HOLES = 0.1
"""More, since each strip's tensors have other sizes than the last one's."""


class _Convolution(NamedTuple):
    """The values that one convolution holds."""

    alive: int
    """Beside its output."""
    window: int
    copy: int
    """That it makes of its window."""
    out: int

    def peak(self, band: int) -> int:
        """In bands, it also holds the band of its output."""
        bands = -(-(self.window + self.out) // band)
        passing = (self.copy + self.out) // bands if bands > 1 else self.copy
        return self.alive + self.out + passing


@dataclass
class _Tally:
    """Counts in values, not bytes."""

    history: int = 0
    largest_history: int = 0
    largest_frame: int = 0
    convolutions: set[_Convolution] = field(default_factory=set)
    work: Work = field(default_factory=Work)

    def convolve(
        self, pixels: int, frames: int, inputs: int, outputs: int, alive: int, taps: int = 3, area: int = 9
    ) -> None:
        """One tap is a resampler, which pads its input, or holds its output a second time."""
        seen = min(taps, frames)
        remembered = (taps - 1) * pixels * inputs if frames > 1 else 0
        self.history += remembered
        self.largest_history = max(self.largest_history, remembered)
        self.largest_frame = max(self.largest_frame, pixels * inputs)
        window = seen * pixels * inputs
        copy = window if seen > 1 or taps == 1 else 0
        self.convolutions.add(_Convolution(alive, window, copy, pixels * outputs))
        # The norm, the copy to remember, the window's copy and its reading, the bias and the residual.
        traffic = (4 if remembered else 2) * pixels * inputs + 3 * window + 6 * pixels * outputs
        self.work += Work(convolutions=2 * window * outputs * area, traffic=traffic, launches=10) * frames

    def resnets(self, stage: Stage, pixels: int, frames: int, waiting: int) -> None:
        """A convolution runs while the stage's input, its block's input and its own are alive."""
        inputs = stage.in_channels
        width = stage.channels
        self.convolve(pixels, frames, inputs, width, waiting + 2 * pixels * inputs)
        for _ in range(2 * len(stage.resnets) - 1):
            self.convolve(pixels, frames, width, width, waiting + pixels * (inputs + 2 * width))

    def middle(self, pixels: int, frames: int, width: int, waiting: int = 0) -> None:
        for _ in range(4):
            self.convolve(pixels, frames, width, width, waiting + 9 * pixels * width)
        self.work += Work(convolutions=frames * (4 * pixels**2 * width + 8 * pixels * width**2))

    def peak(self, band: int) -> int:
        return max(convolution.peak(band) for convolution in self.convolutions)


def decode_estimate(
    vae: VaeConfig, weights: Weights, frames: int, height: int, width: int, type_name: str, is_saved: bool = True
) -> PhaseDemand:
    """`is_saved` says that the frames are compressed as they come."""
    setups = _decode_setups(vae, frames, height, width, type_name, is_saved)

    def rehearse(phase: "Phase") -> None:
        from backends.engine.vae.codec import rehearse_decode  # Imports torch.

        rehearse_decode(phase, vae, frames, height, width)

    return replace(_phase_estimate("decode", setups, vae.decoder_shapes(), weights, type_name), rehearse=rehearse)


@lru_cache(maxsize=32)
def _decode_setups(
    vae: VaeConfig, frames: int, height: int, width: int, type_name: str, is_saved: bool
) -> tuple[Setup, ...]:
    latent_rows = height // vae.space_stride
    latent_pixels = latent_rows * width // vae.space_stride
    shapes = vae.decoder_shapes()
    saved = height * width if is_saved else 0
    # The last latent's frames are compressed when the card has finished, and one frame is one thread's work.
    last_turns = math.ceil(min(frames, vae.time_stride) / THREADS)
    saving = Work(spilled=3 * frames * height * width, host_pixels=last_turns * saved, saved_pixels=frames * saved)
    counts = [count for count in STRIPS if count == 1 or (frames > 1 and height >= count * LEAST_STRIP_PIXELS)]
    setups = []
    for count in counts:
        strips = strips_of(vae, latent_rows, count)
        tallies = [_decode_tally(vae, frames, height, width, strip) for strip in strips]
        waiting_bytes = bytes_of(type_name, 3 * frames * width * vae.patch * strips[-1].start)
        work = sum((tally.work for tally in tallies), saving + Work(spilled=2 * waiting_bytes))
        if count > 1:  # Frames are compressed only beside the last strip.
            work += Work(host_pixels=work.saved_pixels / THREADS * (count - 1) / count)
        tally = replace(max(tallies, key=lambda tally: tally.history), work=work)
        may_spill = count in (counts[0], counts[-1])
        for setup in _setups(tally, shapes, latent_pixels, frames, type_name, is_in_strips=count > 1):
            if spill := setup.settings["spill_bytes"]:
                if not may_spill:
                    continue
                setup = replace(setup, work=setup.work + Work(spilled=(count - 1) * 3 * spill * frames // 2))
            if count > 1:
                settings = {**setup.settings, "strips": count}
                setup = replace(setup, settings=settings, ram_bytes=setup.ram_bytes + waiting_bytes)
            setups.append(setup)
    return tuple(setups)


def _decode_tally(vae: VaeConfig, frames: int, height: int, width: int, strip: range) -> _Tally:
    tally = _Tally()
    stages = vae.decoder_stages()
    latent_rows = height // vae.space_stride
    columns = width // vae.space_stride
    count = (frames - 1) // vae.time_stride + 1
    tally.convolve(latent_rows * columns, count, vae.latent_channels, stages[0].channels, 0)
    tally.middle(latent_rows * columns, count, stages[0].channels)
    pixels = [len(rows) * columns << depth for depth, rows in enumerate(stage_rows(vae, latent_rows, strip))]
    waiting = 3 * height * width  # The last frame, and then what the coarser stages hold while a finer one runs.
    for depth, stage in enumerate(stages):
        tally.resnets(stage, pixels[depth], count, waiting)
        waiting += pixels[depth] * (stage.in_channels + stage.channels)
        if stage.resamples_time and frames > 1:
            tally.convolve(pixels[depth], count, stage.channels, 2 * stage.channels, waiting, area=1)
            waiting += 2 * pixels[depth] * stage.channels
            count = 2 * count - 1
        if stage.resampler:
            tally.convolve(pixels[depth + 1], count, stage.channels, stage.out_channels, waiting, taps=1, area=4)
    # The finished frame passes through float32 on its way to eight bits.
    tally.convolve(pixels[-1], count, stages[-1].channels, vae.pixel_channels, waiting + 15 * height * width)
    return tally


def encode_estimate(
    vae: VaeConfig, weights: Weights, frames: int, height: int, width: int, type_name: str, is_still: bool = False
) -> PhaseDemand:
    """`is_still` says that most frames are the same one."""
    tally = _Tally()
    stages = vae.encoder_stages()
    pixels = height * width // vae.patch**2
    count = frames
    # Each stage keeps its last output, to skip a repeat, and one more for its convolution in time.
    outputs = sum(pixels * stage.channels // 4 ** (depth + 1) for depth, stage in enumerate(stages))
    kept = 2 * outputs if frames > 1 else 0
    waiting = kept + 4 * pixels * vae.pixel_channels
    tally.convolve(pixels, count, vae.pixel_channels, stages[0].in_channels, waiting)
    for stage in stages:
        tally.resnets(stage, pixels, count, waiting)
        waiting += pixels * stage.in_channels
        if stage.resampler:
            tally.convolve(
                pixels, count, stage.channels, stage.channels // 4, waiting + pixels * stage.channels, taps=1
            )
            pixels //= 4
        if stage.resamples_time:
            count = (count + 1) // 2
    tally.middle(pixels, count, stages[-1].channels, waiting)
    tally.convolve(pixels, count, stages[-1].channels, 2 * vae.latent_channels, waiting)
    if is_still:
        tally.work *= min(1, STEADY_FRAMES / frames)
    setups = _setups(tally, vae.encoder_shapes(), pixels, frames, type_name)
    return _phase_estimate("encode", setups, vae.encoder_shapes(), weights, type_name)


def _setups(
    tally: _Tally, shapes: dict[str, Shape], latent_pixels: int, frames: int, type_name: str, is_in_strips: bool = False
) -> tuple[Setup, ...]:
    """One for each size of band and each share of the earlier frames that waits in RAM."""
    size = bytes_of(type_name, 1)
    counts = [math.prod(shape) for shape in shapes.values()]
    history = tally.history * size
    whole = max(each.window + each.out for each in tally.convolutions) * size
    # A convolution's weight is copied when it runs on a short window, and the middle attention needs room too.
    scratch = max(counts) * size + scratch_bytes(tally.largest_frame, latent_pixels**2)
    work = replace(tally.work, traffic=tally.work.traffic * size, plain_traffic=1.5 * tally.work.traffic * size)
    more_holes = STRIP_HOLES if is_in_strips else 0
    setups = []
    for band in sorted({min(limit, whole) for limit in BAND_BYTES}, reverse=True):
        passing = tally.peak(band // size) * size
        for step in range(SPILL_STEPS + 1 if history else 1):
            spill = history * step // SPILL_STEPS
            setups.append(
                Setup(
                    vram_bytes=history - spill + int(passing * (PLAIN_HOLES + more_holes)) + scratch,
                    settings={"band_bytes": band, "spill_bytes": spill},
                    ram_bytes=spill and spill + 2 * tally.largest_history * size,
                    slowdown=1 if band == whole else 1.05 + 4 * MIB / band,
                    lean_bytes=history - spill + int(passing * (LEAN_HOLES + more_holes)),
                    work=replace(work, spilled=work.spilled + 3 * spill * frames // 2),
                )
            )
    return tuple(setups)


def _phase_estimate(
    name: str, setups: tuple[Setup, ...], shapes: dict[str, Shape], weights: Weights, type_name: str
) -> PhaseDemand:
    size = bytes_of(type_name, 1)
    counts = [math.prod(shape) for shape in shapes.values()]
    enlarging = sum(math.prod(shape) for name, shape in shapes.items() if is_enlarging(name))
    held = (sum(counts) + enlarging * 7 // 9) * size  # Their nine taps are held as sixteen.
    stored = {name: weights[name].held_as(type_name) for name in shapes if name in weights}
    source = source_of(stored) if stored else Source(held)
    return PhaseDemand(
        name,
        setups,
        fixed_bytes=held,
        source=source,
        prelude_bytes=held + 4 * max(counts),
        start_seconds=CONVOLUTION_START_SECONDS,
    )
