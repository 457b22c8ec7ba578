"""The phases that make a job's controls and masks, and keep them in the cache."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import numpy as np

from backends.adapters.request import given
from backends.adapters.video.controls.clip import ControlledClip
from backends.adapters.video.controls.frames import drop_if_damaged, source_frames, store, store_plain
from backends.adapters.video.controls.signals import CACHE_BYTES, Signal
from backends.engine.runtime import Run
from backends.engine.savepoint import load_tensors, save_tensors
from backends.errors import JobFailed, PlanOutdated
from backends.files import trim_folder
from backends.media.video import Frame


def make_plain(controls: ControlledClip, run: Run) -> list[str]:
    """Checks every cached signal, and makes those that need no estimator. Returns notices."""
    damaged = [name for name, signal in controls.signals.named().items() if drop_if_damaged(controls, signal)]
    plain = [signal for signal in controls.signals.to_make() if not signal.estimators]
    for number, signal in enumerate(plain):
        with run.phase("controls", number, len(plain)) as phase:
            store_plain(controls, signal, phase.report)
    return [f"The cached {name} was damaged, and was made again." for name in damaged]


def estimate_depth(controls: ControlledClip, run: Run) -> None:
    """Makes the depth control, unless it is supplied or cached."""
    for signal in _needing(controls, run, "depth", "depth"):
        _estimate_depth(controls, run, signal)


def detect_objects(controls: ControlledClip, run: Run) -> None:
    """Objects are found in the first frame, as in NVIDIA's code, so one that enters later stays black."""
    signals = _needing(controls, run, "detector", "detect")
    for number, signal in enumerate(signals):
        if load_tensors(_boxes_file(signal)) is None:
            _detect(controls, run, signal, (number, len(signals)))


def track_objects(controls: ControlledClip, run: Run) -> list[str]:
    """Follows what was detected, and then tidies the cache. Returns notices."""
    signals = _needing(controls, run, "tracker", "track")
    notices = []
    for number, signal in enumerate(signals):
        notices += _track(controls, run, signal, (number, len(signals)))
    used = [signal.folder for signal in controls.signals.all()]
    for folder in used:
        os.utime(folder)  # What has gone unused for longest is dropped first.
    trim_folder(controls.cache / "controls", CACHE_BYTES, keep=used)
    return notices


def _needing(controls: ControlledClip, run: Run, estimator: str, phase: str) -> list[Signal]:
    signals = [signal for signal in controls.signals.to_make() if estimator in signal.estimators]
    if signals and not run.has_phase(phase):
        raise PlanOutdated("A cached control was removed after the job was planned. Run the job again.")
    return signals


def _boxes_file(signal: Signal) -> Path:
    return signal.folder.with_name(f".tracks-{signal.folder.name}") / "boxes.safetensors"


def _estimate_depth(controls: ControlledClip, run: Run, signal: Signal) -> None:
    from backends.adapters.video.controls import estimators  # Importing transformers' models takes seconds.

    maps = signal.folder.with_name(f".maps-{signal.folder.name}")

    def frames_from(first: int) -> Iterator[Frame]:
        frames = source_frames(controls.request, controls.source)
        folder = given(controls.estimators["depth"])
        depths = estimators.depth_frames(phase, folder, frames, maps, lambda done: phase.report(done / controls.frames))
        return islice(depths, first, None)

    with run.phase("depth") as phase:
        store(signal, frames_from, controls.frames, lambda _: phase.report(1.0))
    shutil.rmtree(maps, ignore_errors=True)


def _detect(controls: ControlledClip, run: Run, signal: Signal, piece: tuple[int, int]) -> None:
    from backends.adapters.video.controls import estimators

    first = next(source_frames(controls.request, controls.source))
    with run.phase("detect", *piece) as phase:
        boxes = estimators.find_objects(phase, given(controls.estimators["detector"]), first, signal.setting)
    if not len(boxes):
        use = "mask" if signal.kind == "mask" else "seg control"
        raise JobFailed(
            f'Nothing in the first frame matches "{signal.setting[:200]}", so the {use} would be all black. '
            "Name what is there."
        )
    save_tensors(_boxes_file(signal), {"boxes": boxes})


def _track(controls: ControlledClip, run: Run, signal: Signal, piece: tuple[int, int]) -> list[str]:
    from backends.adapters.video.controls import estimators

    kept = _boxes_file(signal).parent
    if (found := load_tensors(_boxes_file(signal))) is None:
        raise PlanOutdated("The objects that were found are gone from the cache. Run the job again.")
    boxes = found["boxes"]

    def frames_from(first: int) -> Iterator[Frame]:
        frames = source_frames(controls.request, controls.source)
        tracked = estimators.track_objects(phase, given(controls.estimators["tracker"]), frames, boxes, kept, first)
        for masks in stack.enter_context(closing(tracked)):
            if signal.kind == "mask":
                yield 255 * masks.any(dim=0).cpu().numpy().astype(np.uint8)
            else:
                yield estimators.painted(masks)

    with run.phase("track", *piece) as phase, ExitStack() as stack:
        store(signal, frames_from, controls.frames, phase.report)
    shutil.rmtree(kept, ignore_errors=True)
    return [f"Only the {len(boxes)} surest objects are followed."] if len(boxes) == estimators.MAX_OBJECTS else []
