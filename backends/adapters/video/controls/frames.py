"""The source's frames at the working size, the controls that need no network, and the cache of all controls."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, islice, repeat
from pathlib import Path

import cv2
import filelock
import numpy as np
from PIL import Image

from backends.adapters.request import given
from backends.adapters.video.controls.clip import ControlledClip
from backends.adapters.video.controls.measured import as_colours, as_inverse_depth, read_values
from backends.adapters.video.controls.request import ControlFields
from backends.adapters.video.controls.signals import Signal
from backends.adapters.video.controls.timeline import Track
from backends.errors import BadInput, PlanOutdated
from backends.media.corrections import Undistorter, with_brightness
from backends.media.framing import Framing, resize
from backends.media.images import READING_THREADS, is_whole_png, open_image, picture_facts
from backends.media.video import Frame, continue_pngs
from backends.threads import mapped

# NVIDIA's recipes: Canny's two thresholds, and how far vis shrinks before its bilateral filter and for its blur.
THRESHOLDS = {"very_low": (20, 50), "low": (50, 100), "medium": (100, 200), "high": (200, 300), "very_high": (300, 400)}
SHRINKS = {"very_low": (1, 4), "low": (4, 4), "medium": (2, 10), "high": (1, 16), "very_high": (4, 16)}
BILATERAL = (30, 150, 100)
FILTER_OF = {"edge": "linear", "depth": "linear", "vis": "area", "seg": "nearest", "wsm": "smooth", "mask": "linear"}
NORMAL_BRIGHTNESS = 0.45


def framing_of(request: ControlFields, track: Track) -> Framing:
    """How the track's frames come to the working size."""
    return Framing(track.footage.size, (given(request.width), given(request.height)), request.fit == "pad")


def source_frames(request: ControlFields, source: Track, normalized: bool = True) -> Iterator[Frame]:
    """Undistorted and at the working size. `normalized` honours "normalize_brightness"."""
    frames = source.footage.frames(source.picks)
    if camera := request.camera:
        matrix = camera.fx, camera.fy, camera.cx, camera.cy
        frames = map(Undistorter(source.footage.size, matrix, camera.distortion, camera.fisheye), frames)
    for frame in map(framing_of(request, source).enter, frames):
        yield with_brightness(frame, NORMAL_BRIGHTNESS) if normalized and request.normalize_brightness else frame


def edges(frame: Frame, level: str) -> Frame:
    """[rows, columns] of 0 and 255."""
    return np.asarray(cv2.Canny(frame, *THRESHOLDS[level]), np.uint8)


def blur(frame: Frame, level: str, antialiases: bool) -> Frame:
    """The vis control: a bilateral filter, then down to a small size and up again."""
    if level == "none":
        return frame
    # For this thread. On over two cores Intel's bilateral filter takes four times the work, and rounds by their number.
    cv2.ipp.setUseIPP(False)
    size = frame.shape[1], frame.shape[0]
    first, second = ((max(1, size[0] // factor), max(1, size[1] // factor)) for factor in SHRINKS[level])
    smooth = resize(np.asarray(cv2.bilateralFilter(resize(frame, first, "area"), *BILATERAL), np.uint8), size, "linear")
    if not antialiases:
        return resize(resize(smooth, second, "cubic"), size, "cubic")
    small = Image.fromarray(smooth).resize(second, Image.Resampling.BICUBIC)
    return np.array(small.resize(size, Image.Resampling.BICUBIC))


def supplied_frames(signal: Signal, first: int = 0) -> Iterator[Frame]:
    """RGB at the file's own size, in the model's convention."""
    track = given(signal.supplied)
    if not signal.holds_numbers:
        return track.footage.frames(track.picks[first:])

    def read(index: int) -> Frame:
        values = read_values(track.footage.pictures[index])
        if signal.depth_range is None:
            return as_colours(values)
        return as_inverse_depth(values, *signal.depth_range)[:, :, None].repeat(3, axis=2)

    return mapped(read, track.picks[first:], READING_THREADS)


def plain_frames(request: ControlFields, source: Track, signal: Signal, first: int = 0) -> Iterator[Frame]:
    """For a signal that needs no estimator. Grey frames have no third dimension."""
    if signal.supplied:
        return map(partial(_at_working_size, request, signal), supplied_frames(signal, first))
    frames = islice(source_frames(request, source), first, None)
    if signal.kind == "vis":
        return mapped(partial(blur, level=signal.setting, antialiases=request.antialiases_blur), frames)
    return mapped(partial(edges, level=signal.setting), frames)


def _at_working_size(request: ControlFields, signal: Signal, frame: Frame) -> Frame:
    framing = framing_of(request, given(signal.supplied))
    if request.recipe == "diffusers" and signal.kind != "mask" and not signal.holds_numbers:
        frame = np.array(Image.fromarray(frame).resize(framing.scaled, Image.Resampling[request.reference_filter]))
    return framing.enter(frame, FILTER_OF[signal.kind])


def store_plain(controls: ControlledClip, signal: Signal, report: Callable[[float], None]) -> None:
    """Makes and caches a signal that needs no estimator."""
    store(signal, partial(plain_frames, controls.request, controls.source, signal), controls.frames, report)


def store(
    signal: Signal, frames_from: Callable[[int], Iterable[Frame]], count: int, report: Callable[[float], None]
) -> None:
    """Caches a signal, going on after the frames that an interrupted job made.

    A batch's workers may want the same signal at once; the later one finds it made.
    """

    def reporting(first: int) -> Iterator[Frame]:
        for index, frame in enumerate(frames_from(first), first):
            report(index / count)
            yield frame

    signal.folder.parent.mkdir(parents=True, exist_ok=True)
    with _lock(signal):
        if not signal.folder.is_dir():
            # The tracker can go back only a few frames, so a power cut must not take more.
            continue_pngs(reporting, signal.folder, flushes_each="tracker" in signal.estimators)


def drop_if_damaged(controls: ControlledClip, signal: Signal) -> bool:
    """Removes a cached signal that lacks a frame or has a broken one, and tells whether it did."""
    size = controls.chunk.width, controls.chunk.height

    def is_sound(index: int) -> bool:
        path = _frame_path(signal, index)
        return is_whole_png(path) and picture_facts(path)[0] == size

    if not signal.folder.is_dir():
        return False
    with _lock(signal):
        if all(mapped(is_sound, range(1 if signal.is_still else controls.frames), READING_THREADS)):
            return False
        shutil.rmtree(signal.folder, ignore_errors=True)
    return True


def stored_frames(signal: Signal, indices: Sequence[int]) -> Iterator[Frame]:
    """RGB. Repeats of a frame are one object, which the encoder makes use of."""

    def read(run: tuple[int, int]) -> Iterator[Frame]:
        index, repeats = run
        try:
            return repeat(np.array(open_image(_frame_path(signal, index))), repeats)
        except BadInput as error:
            shutil.rmtree(signal.folder, ignore_errors=True)
            raise PlanOutdated("A cached control was damaged and has been removed. Run the job again.") from error

    wanted = (0 if signal.is_still else index for index in indices)
    runs = ((index, len(list(same))) for index, same in groupby(wanted))
    return chain.from_iterable(mapped(read, runs, READING_THREADS))


def _frame_path(signal: Signal, index: int) -> Path:
    return signal.folder / f"{index:05d}.png"


def _lock(signal: Signal) -> filelock.BaseFileLock:
    return filelock.FileLock(signal.folder.with_suffix(".lock"))
