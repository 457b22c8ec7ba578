"""The phases that make a job's controls, masks and style features, and keep them in the cache."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
from torch import Tensor

from backends.adapters.request import given
from backends.adapters.transfer.controls import plain_frames, source_frames, store
from backends.adapters.transfer.signals import Signal
from backends.adapters.transfer.task import TransferTask
from backends.engine.runtime import Run
from backends.engine.savepoint import load_tensors, save_tensors
from backends.errors import JobFailed, PlanOutdated
from backends.media.images import open_image
from backends.media.video import Frame


def make_signals(task: TransferTask, run: Run) -> list[str]:
    """Returns notices."""
    request, source, count, notices = task.request, task.source, len(task.source.picks), []
    missing = task.signals.to_make()
    plain = [signal for signal in missing if not signal.estimators]
    for number, signal in enumerate(plain):
        with run.phase("controls", number, len(plain)) as phase:
            store(signal, partial(plain_frames, request, source, signal), count, phase.report)
    for signal in (signal for signal in missing if signal.estimators == ("depth",)):
        _estimate_depth(task, run, signal)
    segmented = [signal for signal in missing if "tracker" in signal.estimators]
    for number, signal in enumerate(segmented):
        notices += _segment(task, run, signal, (number, len(segmented)))
    for signal in task.signals.all():
        os.utime(signal.folder)  # What has gone unused for longest is dropped first.
    return notices


def _require(run: Run, phase: str) -> None:
    if not run.has_phase(phase):
        raise PlanOutdated("A cached control was removed after the job was planned. Run the job again.")


def _estimate_depth(task: TransferTask, run: Run, signal: Signal) -> None:
    from backends.adapters.transfer import estimators  # Importing transformers' models takes seconds.

    _require(run, "depth")
    count, frames = len(task.source.picks), source_frames(task.request, task.source)
    folder, maps = given(task.estimators["depth"]), signal.folder.with_name(f".maps-{signal.folder.name}")

    def frames_from(first: int) -> Iterator[Frame]:
        pictures = estimators.depth_frames(phase, folder, frames, maps, lambda done: phase.report(done / count))
        return islice(pictures, first, None)

    with run.phase("depth") as phase:
        store(signal, frames_from, count, lambda _: phase.report(1.0))
    shutil.rmtree(maps, ignore_errors=True)


def _segment(task: TransferTask, run: Run, signal: Signal, piece: tuple[int, int]) -> list[str]:
    """Objects are found in the first frame, as in NVIDIA's code, so one that enters later stays black."""
    from backends.adapters.transfer import estimators

    _require(run, "detect")
    tracker, kept = given(task.estimators["tracker"]), signal.folder.with_name(f".tracks-{signal.folder.name}")
    if (found := load_tensors(kept / "boxes.safetensors")) is None:
        found = {"boxes": _detect(task, run, signal, piece)}
        save_tensors(kept / "boxes.safetensors", found)
    boxes = found["boxes"]

    def frames_from(first: int) -> Iterator[Frame]:
        tracked = estimators.track_objects(phase, tracker, source_frames(task.request, task.source), boxes, kept, first)
        for masks in stack.enter_context(closing(tracked)):
            yield (
                255 * masks.any(dim=0).cpu().numpy().astype(np.uint8)
                if signal.kind == "mask"
                else estimators.painted(masks)
            )

    with run.phase("track", *piece) as phase, ExitStack() as stack:
        store(signal, frames_from, len(task.source.picks), phase.report)
    shutil.rmtree(kept, ignore_errors=True)
    return [f"Only the {len(boxes)} surest objects are followed."] * (len(boxes) == estimators.MAX_OBJECTS)


def _detect(task: TransferTask, run: Run, signal: Signal, piece: tuple[int, int]) -> Tensor:
    from backends.adapters.transfer import estimators

    first = next(source_frames(task.request, task.source))
    with run.phase("detect", *piece) as phase:
        boxes = estimators.find_objects(phase, given(task.estimators["detector"]), first, signal.setting)
    if not len(boxes):
        use = "mask" if signal.kind == "mask" else "seg control"
        raise JobFailed(
            f'Nothing in the first frame matches "{signal.setting[:200]}", so the {use} would be all black. '
            "Name what is there."
        )
    return boxes


def style_features(task: TransferTask, run: Run) -> Tensor | None:
    request, config = task.request, task.components.transformer.config
    if not task.has_style:
        return None
    from backends.adapters.transfer import estimators

    if request.style_frame is not None:
        picture = next(source_frames(request, replace(task.source, picks=(request.style_frame,)), normalized=False))
    else:
        picture = np.array(open_image(given(request.style_image)))
    with run.phase("style") as phase:
        features = estimators.style_features(
            phase, given(task.estimators["style"]), picture, config.img_context_num_tokens
        )
    if features.shape[1] != config.img_context_dim_in:
        raise JobFailed(f'{task.estimators["style"]} was not made for this transformer. Correct "estimators.style".')
    return features
