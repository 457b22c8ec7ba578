"""Optical flow, and the frames that it puts between two others. It needs no weights."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from backends.media.framing import resize
from backends.media.video import Frame

Flow = NDArray[np.float32]
"""[height, width, (across, down)], in pixels."""
LONGEST_SIDE = 640
"""Flow is found at no more than this size. The frames are warped at their own."""
SHORTEST_SIDE = 128
"""Smaller frames are enlarged, since flow is matched in patches of 8 pixels."""
TRACING_ROUNDS = 3
MATCHING_WINDOW = (7, 7)
OUTSIDE_WEIGHT = 1e-3


def working_size(size: tuple[int, int]) -> tuple[int, int]:
    """At which the flow between frames of this size is found."""
    scale = max(min(1.0, LONGEST_SIDE / max(size)), SHORTEST_SIDE / min(size))
    return round(size[0] * scale), round(size[1] * scale)


def dense_flow(source: Frame, target: Frame) -> Flow:
    """Where each pixel of `source` has gone in `target`, by dense inverse search."""
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    greys = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in (source, target)]
    return np.asarray(search.calc(*greys, None), np.float32)  # type: ignore[call-overload]


def warp(picture: np.ndarray, flow: Flow, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    """Each pixel takes the value that its flow points at, or the nearest edge's."""
    return cv2.remap(picture, _targets(flow), None, interpolation, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload, no-any-return]


def _targets(flow: Flow) -> Flow:
    targets = flow.copy()
    targets[:, :, 0] += np.arange(flow.shape[1], dtype=np.float32)
    targets[:, :, 1] += np.arange(flow.shape[0], dtype=np.float32)[:, None]
    return targets


@dataclass(frozen=True)
class Motion:
    """Between two frames. It gives the frame at any moment between them."""

    first: Frame
    second: Frame
    small: tuple[Frame, Frame]
    forwards: Flow
    backwards: Flow

    @classmethod
    def between(cls, first: Frame, second: Frame) -> "Motion":
        """Finds the flow in both directions."""
        size = working_size((first.shape[1], first.shape[0]))
        small = resize(first, size), resize(second, size)
        return cls(first, second, small, dense_flow(small[0], small[1]), dense_flow(small[1], small[0]))

    def at(self, moment: float) -> Frame:
        """`moment` runs from 0 at the first frame to 1 at the second."""
        flow = self._flow_through(moment)
        # What has left one frame's view is taken from the other alone.
        weights = [
            share * np.where(is_inside(flow * step), np.float32(1), np.float32(OUTSIDE_WEIGHT))
            for share, step in ((1 - moment, -moment), (moment, 1 - moment))
        ]
        height, width = self.first.shape[:2]
        enlarged = flow * np.array([width / flow.shape[1], height / flow.shape[0]], np.float32)
        flow = np.asarray(cv2.resize(enlarged, (width, height)), np.float32)
        from_first = warp(self.first, flow * -moment, cv2.INTER_CUBIC)
        from_second = warp(self.second, flow * (1 - moment), cv2.INTER_CUBIC)
        share = cv2.resize(weights[0] / (weights[0] + weights[1]), (width, height))
        return np.asarray(cv2.blendLinear(from_first, from_second, share, 1 - share), np.uint8)

    def _flow_through(self, moment: float) -> Flow:
        """The whole motion of what lies at each pixel then: by either frame's flow, whichever matches better."""
        candidates = _traced(self.forwards, moment), -_traced(self.backwards, 1 - moment)
        errors = [self._mismatch(flow, moment) for flow in candidates]
        share = (errors[1] / (errors[0] + errors[1]))[:, :, None]
        return np.asarray(share * candidates[0] + (1 - share) * candidates[1], np.float32)

    def _mismatch(self, flow: Flow, moment: float) -> np.ndarray:
        difference = cv2.absdiff(warp(self.small[0], flow * -moment), warp(self.small[1], flow * (1 - moment)))
        grey = cv2.cvtColor(difference, cv2.COLOR_RGB2GRAY).astype(np.float32)
        return np.asarray((1 + cv2.blur(grey, MATCHING_WINDOW)) ** 4)


def _traced(flow: Flow, share: float) -> Flow:
    """The flow of the pixel that has arrived at each place after `share` of its way."""
    arrived = flow
    for _ in range(TRACING_ROUNDS):
        arrived = warp(flow, arrived * -share)
    return arrived


def is_inside(flow: Flow) -> NDArray[np.bool_]:
    """Where a flow points at a pixel of the frame."""
    targets = _targets(flow)
    across = targets[:, :, 0]
    down = targets[:, :, 1]
    inside = (across > -0.25) & (across < flow.shape[1] - 0.75) & (down > -0.25) & (down < flow.shape[0] - 0.75)
    return np.asarray(inside)
