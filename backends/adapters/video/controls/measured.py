"""Controls whose pixels are numbers and not colours: metric depth, and maps of class numbers."""

import colorsys
import math
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from backends.errors import BadInput
from backends.files import fingerprint
from backends.media.decoding import check_frames, check_size
from backends.media.footage import STILL_SUFFIXES, Footage, files_in, frames_in
from backends.media.images import READING_THREADS, check_proportions
from backends.media.video import Frame
from backends.threads import mapped

SUFFIXES = (".png", ".tif", ".tiff", ".npy")
METRES = {"mm": 0.001, "m": 1.0}
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
ADVICE = "Give a folder of one-channel PNG, TIFF or .npy frames"


def open_measured(path: Path, field: str) -> Footage:
    """A folder of such frames, or one of them. Each is read, once for each version of the folder."""
    if not os.path.exists(path):
        raise BadInput(f'{path} does not exist. Correct the field "{field}".')
    if not path.is_dir() and path.suffix.lower() not in SUFFIXES:
        raise BadInput(f'{path} cannot hold exact numbers. {ADVICE} as "{field}".')
    return _checked(path, fingerprint([path]))


@lru_cache(maxsize=16)
def _checked(path: Path, _version: str) -> Footage:
    files = frames_in(path, SUFFIXES) if path.is_dir() else [path]
    if not files:
        raise BadInput(f"{path} holds no frames. {ADVICE}.")
    check_frames(path, len(files))
    height, width = read_values(files[0]).shape
    check_proportions(path, (width, height))
    for file, shape in zip(files, mapped(lambda file: read_values(file).shape, files, READING_THREADS), strict=True):
        if shape != (height, width):
            raise BadInput(
                f"{file} is {shape[1]}x{shape[0]}, but {files[0].name} is {width}x{height}. Give frames of one size."
            )
    return Footage(path, (width, height), tuple(files))


def read_values(path: Path) -> NDArray[Any]:
    """[rows, columns] of the numbers as they are stored."""
    try:
        if path.suffix.lower() == ".npy":
            values = np.load(path, mmap_mode="r", allow_pickle=False)
            check_size(path, (values.size, 1))
            values = np.array(values)
        else:
            with Image.open(path, formats=("PNG", "TIFF")) as picture:
                check_size(path, picture.size)
                if _page_repeats(picture):
                    raise BadInput(f"{path} holds several frames. {ADVICE}, with a file for each.")
                values = np.array(picture)
    except (BadInput, MemoryError):
        raise
    except Exception as error:  # On damaged files, the decoders raise nearly every built-in kind.
        raise BadInput(f"{path} cannot be read ({error}). {ADVICE}.") from error
    if values.ndim > 2:  # Saved with a channel or a batch of one, first or last.
        values = values.squeeze()
    if values.ndim != 2 or not values.size or values.dtype.kind not in "uif":
        raise BadInput(f"{path} does not hold one number for each pixel. {ADVICE}.")
    return values


def _page_repeats(picture: Image.Image) -> bool:
    """A stack's second page has the first one's size, and a preview has not."""
    if not getattr(picture, "is_animated", False):
        return False
    size = picture.size
    picture.seek(1)
    repeats = picture.size == size
    picture.seek(0)
    return repeats


def holds_arrays(path: Path) -> bool:
    """Whether it is a .npy file, or a folder of only such frames."""
    files = files_in(path, (*STILL_SUFFIXES, ".npy")) if path.is_dir() else [path]
    return {file.suffix.lower() for file in files} == {".npy"}


@lru_cache(maxsize=16)
def has_deep_frames(footage: Footage, _version: str) -> bool:
    """Whether its pictures have one channel of more than 8 bits, as sensors and simulators write distances."""
    try:
        return bool(footage.pictures) and read_values(footage.pictures[0]).itemsize > 1
    except BadInput:
        return False


def _is_measured(depth: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(np.isfinite(depth) & (depth > 0))


def depth_range(footage: Footage, picks: tuple[int, ...]) -> tuple[float, float]:
    """The nearest and the farthest distance in those frames, in the file's units. Holes do not count."""
    return _depth_range(footage, tuple(sorted(set(picks))), fingerprint([footage.path]))


@lru_cache(maxsize=16)
def _depth_range(footage: Footage, picks: tuple[int, ...], _version: str) -> tuple[float, float]:
    def of_frame(index: int) -> tuple[float, float]:
        depth = read_values(footage.pictures[index])
        measured = depth[_is_measured(depth)]
        return (float(measured.min()), float(measured.max())) if measured.size else (math.inf, 0.0)

    nearest, farthest = zip(*mapped(of_frame, picks, READING_THREADS), strict=True)
    if not max(farthest):
        raise BadInput(f"{footage.path} holds no distance above zero, so it is all holes. Check that it is depth.")
    return min(nearest), max(farthest)


def as_inverse_depth(depth: NDArray[Any], nearest: float, farthest: float) -> Frame:
    """What the models were trained on: inverse depth, white at the clip's nearest and black at its farthest.

    A hole is taken for the far distance, as the sky is.
    """
    inverse = 1 / np.where(_is_measured(depth), depth, farthest).astype(np.float64)
    span = (1 / nearest - 1 / farthest) or 1
    return np.asarray((255 * (inverse - 1 / farthest) / span).clip(0, 255).round(), np.uint8)


def colour_of(number: int) -> list[int]:
    """Neighbouring numbers get colours that lie far apart."""
    colour = colorsys.hsv_to_rgb(number * GOLDEN_RATIO % 1, 0.85 - 0.2 * (number % 3), 1 - 0.25 * (number % 2))
    return [round(255 * part) for part in colour]


def as_colours(ids: NDArray[Any]) -> Frame:
    """Each class number in its own colour, the same in every frame and clip. Zero is black."""
    numbers, places = np.unique(np.nan_to_num(ids).astype(np.int64), return_inverse=True)
    palette = np.array([colour_of(int(number) - 1) if number else [0, 0, 0] for number in numbers], np.uint8)
    return palette[places.reshape(ids.shape)]
