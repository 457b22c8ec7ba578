"""Cuts a picture into horizontal strips that can each be decoded alone, with no seam.

Most of a decode's memory is the last stages' earlier frames, and those stages reach only a few pixels. So a strip
needs little more than its own rows there.
"""

from backends.engine.vae.config import VaeConfig


def strips_of(config: VaeConfig, latent_rows: int, count: int) -> list[range]:
    """Nearly equal runs of the last stage's rows."""
    rows = latent_rows << (len(config.multipliers) - 1)
    step = -(-rows // count)
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def stage_rows(config: VaeConfig, latent_rows: int, strip: range) -> list[range]:
    """The rows of each stage's input that the strip depends on. Each 3x3 convolution reaches one row further."""
    reach = 2 * (config.resnets_per_stage + 1) + 1  # The blocks', and the resampler's or the last one's.
    start = strip.start
    stop = strip.stop
    spans = []
    for depth in reversed(range(len(config.multipliers))):
        spans.append(range(max(start - reach, 0), min(stop + reach, latent_rows << depth)))
        start = spans[-1].start // 2
        stop = -(-spans[-1].stop // 2)
    return spans[::-1]
