"""Where each frame and pixel of a result came from, so that the source's labels carry over."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from backends.adapters.request import given
from backends.adapters.steps import Media
from backends.adapters.video.controls.clip import ControlledClip
from backends.adapters.video.controls.frames import framing_of
from backends.media.framing import Framing
from backends.media.video import Frame


@dataclass(frozen=True)
class Placement:
    """A point (x, y) of the upright source lies at `scale * point + offset` in the result.

    Coordinates start at the picture's top left corner, so the first pixel's centre is (0.5, 0.5).
    """

    source_size: tuple[int, int]
    size: tuple[int, int]
    scale: tuple[float, float]
    offset: tuple[float, float]

    @classmethod
    def of(cls, framing: Framing, at_source_scale: bool) -> "Placement":
        """For frames that have gone through the framing's `enter` and `leave`."""
        sizes = []
        scales = []
        offsets = []
        for source, working, scaled in zip(framing.source, framing.size, framing.scaled, strict=True):
            margin = abs(scaled - working) // 2
            if at_source_scale and framing.pads:
                size = source
                scale = 1.0
                offset = 0.0
            else:
                size = max(1, round(working * source / scaled)) if at_source_scale else working
                scale = scaled / source * size / working
                offset = (margin if framing.pads else -margin) * size / working
            sizes.append(size)
            scales.append(scale)
            offsets.append(offset)
        return cls(framing.source, (sizes[0], sizes[1]), (scales[0], scales[1]), (offsets[0], offsets[1]))

    def resized(self, size: tuple[int, int]) -> "Placement":
        """After the whole result has been scaled to `size`."""
        across = size[0] / self.size[0]
        down = size[1] / self.size[1]
        scale = self.scale[0] * across, self.scale[1] * down
        return Placement(self.source_size, size, scale, (self.offset[0] * across, self.offset[1] * down))

    def crop(self) -> list[float]:
        """The left, top, right and bottom of the part of the source that the result shows."""
        axes = list(zip(self.source_size, self.size, self.scale, self.offset, strict=True))
        starts = [max(0.0, -offset / scale) for _, _, scale, offset in axes]
        ends = [min(float(source), (size - offset) / scale) for source, size, scale, offset in axes]
        return [round(edge, 4) for edge in starts + ends]

    def without_padding(self, frame: Frame) -> Frame:
        """The part of a frame of the result that shows the source."""
        columns, rows = (
            slice(max(0, round(offset)), round(offset + scale * source))
            for source, scale, offset in zip(self.source_size, self.scale, self.offset, strict=True)
        )
        return frame[rows, columns]

    def place_labels(self, labels: Frame) -> Frame:
        """Each pixel takes the label under its centre, so none is blended. Padding is black."""
        columns, rows = (
            np.floor((np.arange(size) + 0.5 - offset) / scale).astype(int)
            for size, scale, offset in zip(self.size, self.scale, self.offset, strict=True)
        )
        width, height = self.source_size
        placed: Frame = labels[rows.clip(0, height - 1)[:, None], columns.clip(0, width - 1)]
        placed[(rows < 0) | (rows >= height)] = 0
        placed[:, (columns < 0) | (columns >= width)] = 0
        return placed


def frame_map(controls: ControlledClip, delivered: Media | None = None) -> dict[str, Any]:
    """For `result.json`, of the clip as it is made or as later steps deliver it.

    Times are seconds from the source's first frame. An interpolated frame has its own time, and the nearest index.
    """
    request = controls.request
    footage = controls.source.footage
    fps = given(request.fps)
    picks = np.array(controls.source.picks)
    times = np.array(footage.times)[picks] - footage.times[0] if footage.times else picks / fps
    placement = Placement.of(framing_of(request, controls.source), request.source_size)
    if delivered:
        places = (np.arange(delivered.frames) * fps / delivered.fps).clip(max=len(picks) - 1)
        times = np.interp(places, np.arange(len(picks)), times)
        picks = picks[np.ceil(places - 0.5).astype(int)]
        placement = placement.resized(delivered.size)
    facts = {
        "source": str(footage.path),
        "source_size": list(placement.source_size),
        "size": list(placement.size),
        "scale": list(placement.scale),
        "offset": list(placement.offset),
        "crop": placement.crop(),
        "undistorted": request.camera is not None,
        "source_index": picks.tolist(),
        "source_time": times.round(6).tolist(),
    }
    if footage.pictures:
        facts["source_file"] = [footage.pictures[pick].name for pick in picks]
    return facts
