"""Holds a continuation's colours to those of the frame that it goes on from.

Each round through the VAE and the model shifts brightness, tint and contrast a little, and a film adds the shifts up.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from backends.media.video import Frame

Statistics = NDArray[np.float64]
"""[2, 3]: each channel's mean and standard deviation, in 8-bit levels."""
DRIFT_LEVELS = 4.0
"""A change within one shot is undone up to this size. From three times that, it is taken to be meant and is left."""
FOLLOWING = 0.25
"""The share of each new frame in the running statistics, so that quick movement causes no flicker."""
FLAT_LEVELS = 8.0
"""Added to both deviations of a gain, which would otherwise blow up the noise of a flat picture."""
GAINS = (0.8, 1.25)


def statistics_of(frame: Frame) -> Statistics:
    """Of all its pixels."""
    return np.asarray(cv2.meanStdDev(frame), np.float64)[:, :, 0]


class ColourHold:
    """Corrects a shot's new frames, which it must be given in order."""

    def __init__(self, given: Frame, remade: Frame) -> None:
        """`remade` is the model's own rendering of `given`, so all that differs between the two is error."""
        self._wanted = statistics_of(given)
        self._start = statistics_of(remade)
        self._running = self._start

    def __call__(self, frame: Frame) -> Frame:
        self._running = self._running + FOLLOWING * (statistics_of(frame) - self._running)
        change = self._running - self._start
        size = np.abs(change).max()
        undone = np.clip((3 * DRIFT_LEVELS - size) / 2, 0, size) / size if size else 0.0
        mean, deviation = self._running
        wanted_mean, wanted_deviation = self._wanted + (1 - undone) * change
        gain = np.clip((wanted_deviation + FLAT_LEVELS) / (deviation + FLAT_LEVELS), *GAINS)
        table = (np.arange(256)[:, None] - mean) * gain + wanted_mean  # [level, channel]
        return np.asarray(cv2.LUT(frame, table.round().clip(0, 255).astype(np.uint8)[:, None]), np.uint8)
