"""Turns the model's frames into the files that the request asks for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from backends.adapters.request import given
from backends.adapters.transfer.controls import FILTER_OF, framing_of, source_frames, stored_frames
from backends.adapters.transfer.task import TransferTask
from backends.media.corrections import Deflicker, brightness, with_brightness
from backends.media.framing import resize
from backends.media.spool import Spool
from backends.media.video import Frame, Sound, extract_sound, write_frames

COMPARISON_WIDTH = 2560


def finish(task: TransferTask, frames: Iterable[Frame], out: Path, report: Callable[[float], None]) -> list[Path]:
    request, footage, fps = task.request, task.source.footage, given(task.request.fps)
    framing, count, comparison = framing_of(request, task.source), len(task.source.picks), Spool()
    beside = [source_frames(request, task.source, normalized=False)] if request.compare_source else []
    beside += [
        stored_frames(signal, range(count)) for signal in task.signals.controls.values() if request.compare_controls
    ]

    def finished() -> Iterator[Frame]:
        for index, (frame, *others) in enumerate(zip(_corrected(task, frames), *beside, strict=True)):
            if others:
                comparison.append(_side_by_side([framing.leave(each, False) for each in (*others, frame)]))
            report(index / count)
            yield framing.leave(frame, request.source_size)

    sound = (
        Sound(footage.path, footage.times[0] + request.start, count / fps)
        if request.keep_audio and footage.has_sound
        else None
    )
    files = [write_frames(finished(), out, request.format, fps, sound, comment=request.tag)]
    if sound and request.format == "png":
        files.append(extract_sound(sound, out / "sound.wav"))
    if beside:
        files.append(write_frames(comparison, out, "h264", fps, sound, name="comparison", comment=request.tag))
    return files + (export_signals(task, out, lambda _: report(1.0)) if request.export_controls else [])


def export_signals(task: TransferTask, out: Path, report: Callable[[float], None]) -> list[Path]:
    """At the result's size and rate, so that they lie on it frame for frame."""
    request, framing, count = task.request, framing_of(task.request, task.source), len(task.source.picks)
    named = task.signals.named()

    def frames(name: str) -> Iterator[Frame]:
        for index, frame in enumerate(stored_frames(named[name], range(count))):
            report((list(named).index(name) + index / count) / len(named))
            yield framing.leave(frame, request.source_size, FILTER_OF[named[name].kind])

    return [
        write_frames(frames(name), out, request.format, given(request.fps), name=name, comment=request.tag)
        for name in named
    ]


def _corrected(task: TransferTask, frames: Iterable[Frame]) -> Iterator[Frame]:
    request, deflicker = task.request, Deflicker()
    if not (request.match_brightness or request.deflicker):
        yield from frames
        return
    for frame, source in zip(frames, source_frames(request, task.source, normalized=False), strict=True):
        frame = with_brightness(frame, brightness(source)) if request.match_brightness else frame
        yield deflicker(frame, source) if request.deflicker else frame


def _side_by_side(frames: Sequence[Frame]) -> Frame:
    row = np.concatenate(frames, axis=1)
    shrink = min(1.0, COMPARISON_WIDTH / row.shape[1])
    return resize(row, (round(row.shape[1] * shrink), max(1, round(row.shape[0] * shrink))))
