"""Moving pictures that can be drawn at any moment, so that a frame between two others is known."""

from collections.abc import Iterator

import cv2
import numpy as np

from backends.media.video import Frame

CELLS = (2, 4, 8, 16, 64)


def texture(size: tuple[int, int], seed: int = 0) -> Frame:
    """Detail at every scale, as in a photograph."""
    random = np.random.RandomState(seed)
    layers = (random.randn(size[1] // cell + 1, size[0] // cell + 1, 3) * cell**0.5 for cell in CELLS)
    field = np.sum([cv2.resize(layer, size, interpolation=cv2.INTER_CUBIC) for layer in layers], axis=0)
    return np.asarray((128 + 5 * field).clip(0, 255), np.uint8)


def panning(picture: Frame, count: int, step: int = 3) -> Iterator[Frame]:
    """The picture goes round and round, `step` pixels a frame."""
    return (np.roll(picture, -step * index, axis=1) for index in range(count))


def turning(picture: Frame, count: int, degrees: float = 0.75, growth: float = 0.01) -> Iterator[Frame]:
    """A camera that rolls and zooms in."""
    height, width = picture.shape[:2]
    for index in range(count):
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees * index, 1.2 + growth * index)
        yield np.asarray(cv2.warpAffine(picture, matrix, (width, height), flags=cv2.INTER_CUBIC), np.uint8)


def crossing(ground: Frame, figure: Frame, count: int, step: int = 4) -> Iterator[Frame]:
    """A disc cut from `figure` crosses a ground that pans the other way."""
    height, width = ground.shape[:2]
    rows, columns = np.ogrid[:height, :width]
    disc = np.hypot(rows - height / 2, columns - width / 4)[:, :, None] < height / 4
    for index, behind in enumerate(panning(ground, count, 1)):
        yield np.where(np.roll(disc, step * index, axis=1), np.roll(figure, step * index, axis=1), behind)
