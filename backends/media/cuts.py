"""Finds where one scene ends and the next begins."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from backends.media.flow import dense_flow, is_inside, warp
from backends.media.framing import resize
from backends.media.video import Frame
from backends.threads import mapped

THUMBNAIL_SIZE = (128, 96)
NEIGHBOURS = 4
"""On each side. Drawn animation holds each picture for up to four frames."""
STANDS_OUT = 3.0
LEAST_RESIDUAL = 1.5
"""In 8-bit levels. A codec's key frame changes a still scene by less."""
CERTAIN_RESIDUAL = 20.0
CERTAIN_COLOUR_CHANGE = 0.5
COLOUR_BINS = 4


@dataclass(frozen=True)
class _Change:
    """From one frame to the next."""

    residual: float
    """The mean difference that motion does not explain."""
    colours: float
    """The share of the colour histogram that has moved."""


def find_cuts(frames: Iterable[Frame]) -> list[int]:
    """The frames that begin a new scene: motion explains them far worse than their neighbours, or not at all."""
    thumbnails = (resize(frame, THUMBNAIL_SIZE, "area") for frame in frames)
    changes = list(mapped(lambda pair: _change(*pair), itertools.pairwise(thumbnails)))
    return [index + 1 for index in range(len(changes)) if _is_cut(changes, index)]


def _is_cut(changes: list[_Change], index: int) -> bool:
    change = changes[index]
    if change.residual > CERTAIN_RESIDUAL and change.colours > CERTAIN_COLOUR_CHANGE:
        return True
    nearby = changes[max(0, index - NEIGHBOURS) : index] + changes[index + 1 : index + 1 + NEIGHBOURS]
    if not nearby:
        return False
    residuals = sorted(each.residual for each in nearby)
    usual = residuals[-2:][0]  # The largest may be another cut.
    return change.residual > max(LEAST_RESIDUAL, STANDS_OUT * usual)


def _change(before: Frame, after: Frame) -> _Change:
    flow = dense_flow(after, before)
    unexplained = cv2.absdiff(warp(before, flow), after)
    was_in_view = is_inside(flow)  # What a moving camera has just come upon is no sign of a cut.
    residual = float((unexplained[was_in_view] if was_in_view.mean() > 0.5 else unexplained).mean())
    return _Change(residual, float(np.abs(_histogram(before) - _histogram(after)).sum() / 2))


def _histogram(frame: Frame) -> np.ndarray:
    counts = cv2.calcHist([frame], [0, 1, 2], None, [COLOUR_BINS] * 3, [0, 256] * 3)
    return np.asarray(counts / counts.sum())
