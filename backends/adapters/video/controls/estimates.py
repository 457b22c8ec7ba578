"""The memory and work of making controls, and of writing a controlled clip's files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from backends.adapters.request import given
from backends.adapters.video.controls.clip import ESTIMATORS, ControlledClip
from backends.adapters.video.controls.signals import Signal
from backends.engine.planning.demand import PhaseDemand, Setup
from backends.engine.planning.modules import module_estimate
from backends.engine.planning.work import Work
from backends.engine.weights.reader import open_weights
from backends.engine.weights.stored import bytes_of
from backends.threads import THREADS
from backends.units import MIB

# By phase: the estimator, and for the default one its working memory and its work for each frame. The tracker's are
# for as many objects as it ever follows.
ESTIMATES = {
    "depth": ("depth", 380 * MIB, Work(float32=1e12, launches=700)),
    "detect": ("detector", 1440 * MIB, Work(float32=4e12, launches=25_000)),
    "track": ("tracker", 1450 * MIB, Work(float32=6e12, launches=20_000)),
    "style": ("style", 64 * MIB, Work(products=3e11, launches=5000)),
}
IN_FLOAT32 = ("depth", "detect")
BUILDING_SECONDS = 0.45
"""For transformers to build a model and its processor."""
STYLE_SHARE = 0.38
"""Of SigLIP's file that is its vision tower."""
# A frame's costs on the CPU, in times its compression.
READING = 0.06
BLURRING = 1.0 / THREADS
SCORING = 0.14
SAVING_A_CONTROL = 0.5


def repeated(estimate: PhaseDemand, rounds: int, times: int = 1) -> PhaseDemand:
    """So many times in each round."""
    setups = tuple(replace(setup, work=setup.work * (rounds * times)) for setup in estimate.setups)
    return replace(estimate, setups=setups, rounds=rounds)


def controls_estimate(signals: Sequence[Signal], pixels: int, frames: int) -> PhaseDemand:
    """Of the signals that need no estimator."""
    plain = [signal for signal in signals if not signal.estimators]
    blurred = sum(signal.kind == "vis" and not signal.supplied for signal in plain)
    each_pixel = Work(host_pixels=READING * len(plain) + BLURRING * blurred, saved_pixels=SAVING_A_CONTROL * len(plain))
    work = each_pixel * (pixels * frames)
    return PhaseDemand("controls", (Setup(0, ram_bytes=3 * 48 * pixels, work=work),))


def estimator_estimate(name: str, folder: Path | None, frames: int, type_name: str) -> PhaseDemand:
    """transformers runs these, so their memory and time are measured for the defaults and not counted."""
    estimator, working, work = ESTIMATES[name]
    default = ESTIMATORS[estimator][0] // 4 * (STYLE_SHARE if name == "style" else 1)
    weights = open_weights(folder).weights if folder else {}
    values = sum(each.count for key, each in weights.items() if not key.startswith("text_model.")) or int(default)
    share = min(1.0, 20 * values / default)
    held_type = "F32" if name in IN_FLOAT32 else type_name
    ram_bytes = bytes_of(held_type, values) + int(1024 * MIB * share)
    setup = Setup(int(working * share), ram_bytes=ram_bytes, work=work * (frames * values / default))
    return replace(module_estimate(name, values, held_type, [setup]), start_seconds=BUILDING_SECONDS)


def finish_estimate(controls: ControlledClip) -> PhaseDemand:
    """Of scoring the result, and of writing it and its controls."""
    request = controls.request
    pixels = controls.chunk.width * controls.chunk.height
    if request.source_size:
        pixels = max(pixels, math.prod(controls.source.footage.size))
    exported = len(controls.signals.controls) if request.export_controls else 0
    outputs = 1 + exported / 2 + (3 if request.deflicker else 0)
    work = Work(saved_pixels=0.75 * outputs, host_pixels=READING + SCORING) * (pixels * controls.frames)
    return PhaseDemand("finish", (Setup(0, ram_bytes=3 * pixels * (48 + given(request.overlap)), work=work),))
