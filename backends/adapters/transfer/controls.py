"""The source's frames at the working size, and the controls that need no network: edges, blur and supplied ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, islice, repeat

import cv2
import filelock
import numpy as np
from PIL import Image

from backends.adapters.request import given
from backends.adapters.transfer.request import TransferRequest
from backends.adapters.transfer.signals import Signal
from backends.adapters.transfer.timeline import Track
from backends.media.corrections import Undistorter, with_brightness
from backends.media.framing import Framing, resize
from backends.media.images import READING_THREADS, open_image
from backends.media.video import Frame, continue_pngs
from backends.threads import mapped

# NVIDIA's recipes: Canny's two thresholds, and how far vis shrinks before its bilateral filter and for its blur.
THRESHOLDS = {"very_low": (20, 50), "low": (50, 100), "medium": (100, 200), "high": (200, 300), "very_high": (300, 400)}
SHRINKS = {"very_low": (1, 4), "low": (4, 4), "medium": (2, 10), "high": (1, 16), "very_high": (4, 16)}
BILATERAL = (30, 150, 100)
FILTER_OF = {"edge": "linear", "depth": "linear", "vis": "area", "seg": "nearest", "mask": "linear"}
NORMAL_BRIGHTNESS = 0.45


def framing_of(request: TransferRequest, track: Track) -> Framing:
    return Framing(track.footage.size, (given(request.width), given(request.height)), request.fit == "pad")


def source_frames(request: TransferRequest, source: Track, normalized: bool = True) -> Iterator[Frame]:
    frames, framing = source.footage.frames(source.picks), framing_of(request, source)
    if camera := request.camera:
        matrix = camera.fx, camera.fy, camera.cx, camera.cy
        frames = map(Undistorter(source.footage.size, matrix, camera.distortion, camera.fisheye), frames)
    for frame in map(framing.enter, frames):
        yield with_brightness(frame, NORMAL_BRIGHTNESS) if normalized and request.normalize_brightness else frame


def edges(frame: Frame, level: str) -> Frame:
    return np.asarray(cv2.Canny(frame, *THRESHOLDS[level]), np.uint8)


def blur(frame: Frame, level: str) -> Frame:
    # For this thread. On over two cores Intel's bilateral filter takes four times the work, and rounds by their number.
    cv2.ipp.setUseIPP(False)
    size = frame.shape[1], frame.shape[0]
    first, second = ((max(1, size[0] // factor), max(1, size[1] // factor)) for factor in SHRINKS[level])
    smooth = resize(np.asarray(cv2.bilateralFilter(resize(frame, first, "area"), *BILATERAL), np.uint8), size, "linear")
    return np.array(
        Image.fromarray(smooth).resize(second, Image.Resampling.BICUBIC).resize(size, Image.Resampling.BICUBIC)
    )


def plain_frames(request: TransferRequest, source: Track, signal: Signal, first: int = 0) -> Iterator[Frame]:
    """For a signal that needs no estimator. Grey frames have no third dimension."""
    if track := signal.supplied:
        how = "lanczos" if request.recipe == "diffusers" and signal.kind != "mask" else FILTER_OF[signal.kind]
        return (
            framing_of(request, track).enter(frame, how)
            for frame in islice(track.footage.frames(track.picks), first, None)
        )
    frames = islice(source_frames(request, source), first, None)
    return mapped(partial(blur if signal.kind == "vis" else edges, level=signal.setting), frames)


def store(
    signal: Signal, frames_from: Callable[[int], Iterable[Frame]], count: int, report: Callable[[float], None]
) -> None:
    """Goes on after the frames that an interrupted job made.

    A batch's workers may want the same signal at once; the later one finds it made.
    """

    def reporting(first: int) -> Iterator[Frame]:
        for index, frame in enumerate(frames_from(first), first):
            report(index / count)
            yield frame

    signal.folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(signal.folder.with_suffix(".lock")):
        if not signal.folder.is_dir():
            # The tracker can go back only a few frames, so a power cut must not take more.
            continue_pngs(reporting, signal.folder, flushes_each="tracker" in signal.estimators)


def stored_frames(signal: Signal, indices: Sequence[int]) -> Iterator[Frame]:
    """RGB. Repeats of a frame are one object, which the encoder makes use of."""
    is_still = signal.supplied is not None and len(signal.supplied.picks) == 1

    def read(run: tuple[int, int]) -> Iterator[Frame]:
        return repeat(np.array(open_image(signal.folder / f"{run[0]:05d}.png")), run[1])

    runs = ((index, len(list(same))) for index, same in groupby(0 if is_still else index for index in indices))
    return chain.from_iterable(mapped(read, runs, READING_THREADS))
