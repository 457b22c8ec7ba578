"""Brings frames to a working size and back, by cropping or padding and never by stretching."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from backends.media.video import Frame

FILTERS = {"linear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA, "nearest": cv2.INTER_NEAREST, "cubic": cv2.INTER_CUBIC}


def resize(frame: Frame, size: tuple[int, int], how: str = "smooth") -> Frame:
    """To (width, height). `how` is a key of `FILTERS`, "lanczos", or "smooth" for area down and cubic up."""
    if frame.shape[1::-1] == size:
        return frame
    if how == "lanczos":
        return np.array(Image.fromarray(frame).resize(size, Image.Resampling.LANCZOS))
    if how == "smooth":
        how = "area" if size[0] < frame.shape[1] else "cubic"
    return np.asarray(cv2.resize(frame, size, interpolation=FILTERS[how]), np.uint8)


@dataclass(frozen=True)
class Framing:
    """A source's size and the working size, as (width, height)."""

    source: tuple[int, int]
    size: tuple[int, int]
    pads: bool

    @property
    def scaled(self) -> tuple[int, int]:
        """The source's size once it covers the working size, or fits inside it."""
        scale = (min if self.pads else max)(self.size[0] / self.source[0], self.size[1] / self.source[1])
        return max(1, round(self.source[0] * scale)), max(1, round(self.source[1] * scale))

    def enter(self, frame: Frame, how: str = "smooth") -> Frame:
        """Padding mirrors the picture, because a model would take the edge of a black bar for an object."""
        frame = resize(frame, self.scaled, how)
        margins = self._margins()
        if self.pads:
            return np.pad(frame, (*margins, (0, 0)), "symmetric")
        return np.ascontiguousarray(_inside(frame, margins))

    def leave(self, frame: Frame, at_source_scale: bool, how: str = "smooth") -> Frame:
        """At the working size the padding turns black. At the source's scale it is cut off."""
        if not at_source_scale:
            return np.pad(_inside(frame, self._margins()), (*self._margins(), (0, 0))) if self.pads else frame
        if self.pads:
            return resize(_inside(frame, self._margins()), self.source, how)
        width, height = (
            round(kept * whole / scaled)
            for kept, whole, scaled in zip(self.size, self.source, self.scaled, strict=True)
        )
        return resize(frame, (max(1, width), max(1, height)), how)

    def _margins(self) -> list[tuple[int, int]]:
        """Before and after, for rows and then columns."""
        spare = (abs(self.scaled[axis] - self.size[axis]) for axis in (1, 0))
        return [(pixels // 2, pixels - pixels // 2) for pixels in spare]


def _inside(frame: Frame, margins: Sequence[tuple[int, int]]) -> Frame:
    (top, bottom), (left, right) = margins
    return frame[top : len(frame) - bottom, left : frame.shape[1] - right]
