"""Turns the model's frames into the files that the request asks for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from backends.adapters.request import given
from backends.adapters.steps import Sink
from backends.adapters.video.controls.clip import ControlledClip
from backends.adapters.video.controls.frame_map import Placement
from backends.adapters.video.controls.frames import (
    FILTER_OF,
    framing_of,
    source_frames,
    stored_frames,
    supplied_frames,
)
from backends.adapters.video.controls.signals import Signal
from backends.adapters.video.controls.structure import StructureScore
from backends.media.corrections import Deflicker, brightness, with_brightness
from backends.media.framing import resize
from backends.media.sound import Sound, extract_sound
from backends.media.spool import Spool
from backends.media.video import Frame, write_frames

COMPARISON_WIDTH = 2560
Report = Callable[[float], None]


def source_sound(controls: ControlledClip) -> Sound | None:
    """The part of the source's sound that goes with the result, if it is to be kept."""
    request = controls.request
    footage = controls.source.footage
    if not (request.keep_audio and footage.has_sound) or controls.is_picture:
        return None
    return Sound(footage.path, footage.times[0] + request.start, controls.frames / given(request.fps))


def write_result(
    controls: ControlledClip, frames: Iterable[Frame], sink: Sink, out: Path, report: Report
) -> tuple[list[Path], dict[str, Any]]:
    """The files, the main one first, and the structure score. `frames` are at the working size."""
    request = controls.request
    fps = given(request.fps)
    framing = framing_of(request, controls.source)
    working = Placement.of(framing, at_source_scale=False)
    against, references = _references(controls)
    score = StructureScore(against)
    deflicker = Deflicker()
    comparison = Spool()
    shown = controls.signals.controls.values() if request.compare_controls else ()
    beside = [stored_frames(signal, range(controls.frames)) for signal in shown]

    def finished() -> Iterator[Frame]:
        for index, (frame, reference, *others) in enumerate(zip(frames, references, *beside, strict=True)):
            if request.match_brightness:
                frame = with_brightness(frame, brightness(reference))
            if request.deflicker:
                frame = deflicker(frame, reference)
            score.add(working.without_padding(frame), working.without_padding(reference))
            if request.compare_source:
                others.insert(0, reference)
            if others:
                comparison.append(_side_by_side([framing.leave(each, False) for each in (*others, frame)]))
            report(index / controls.frames)
            yield framing.leave(frame, request.source_size)

    sound = source_sound(controls)
    files = sink.write(finished(), sound)
    if files and sound and request.format == "png":
        files.append(extract_sound(sound, out / "sound.wav"))
    if comparison.count:
        files.append(write_frames(comparison, out, "h264", fps, sound, name="comparison", comment=request.tag))
    if request.export_controls:
        files += export_signals(controls, out, lambda _: report(1.0))
    return files, score.facts()


def _references(controls: ControlledClip) -> tuple[str, Iterator[Frame]]:
    """What the result should keep the structure of: the source, or else its first control."""
    if controls.request.video:
        return "source", source_frames(controls.request, controls.source, normalized=False)
    name, signal = next(iter(controls.signals.named().items()))
    return name, stored_frames(signal, range(controls.frames))


def export_signals(controls: ControlledClip, out: Path, report: Report) -> list[Path]:
    """At the result's size and rate, so that they lie on it frame for frame. Label maps are always lossless."""
    request = controls.request
    named = controls.signals.named()

    def frames(number: int, signal: Signal) -> Iterator[Frame]:
        for index, frame in enumerate(_exported_frames(controls, signal)):
            report((number + index / controls.frames) / len(named))
            yield frame

    files = []
    for number, (name, signal) in enumerate(named.items()):
        video_format = "png" if signal.kind == "seg" or controls.is_picture else request.format
        files.append(
            write_frames(frames(number, signal), out, video_format, given(request.fps), name=name, comment=request.tag)
        )
    return files


def _exported_frames(controls: ControlledClip, signal: Signal) -> Iterator[Frame]:
    request = controls.request
    framing = framing_of(request, controls.source)
    if signal.kind != "seg" or signal.supplied is None:
        stored = stored_frames(signal, range(controls.frames))
        return (framing.leave(frame, request.source_size, FILTER_OF[signal.kind]) for frame in stored)
    # Straight from the file, since going through the working size would lose thin labels and move borders.
    own = Placement.of(framing_of(request, signal.supplied), False)
    result = Placement.of(framing, request.source_size)
    placed: Iterator[Frame]
    if signal.supplied.footage.size == framing.source:
        placed = map(result.place_labels, supplied_frames(signal))
    else:
        working = map(own.place_labels, supplied_frames(signal))
        placed = (framing.leave(frame, request.source_size, "nearest") for frame in working)
    return repeat(next(placed), controls.frames) if signal.is_still else placed


def _side_by_side(frames: Sequence[Frame]) -> Frame:
    row = np.concatenate(frames, axis=1)
    shrink = min(1.0, COMPARISON_WIDTH / row.shape[1])
    return resize(row, (round(row.shape[1] * shrink), max(1, round(row.shape[0] * shrink))))
