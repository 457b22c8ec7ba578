"""Corrections of single frames and of their flow: the lens, brightness and flicker."""

from collections.abc import Sequence

import cv2
import numpy as np

from backends.media.framing import resize
from backends.media.video import Frame

LUMA = np.array([0.299, 0.587, 0.114])
LARGEST_GAMMA = 6.0
FLOW_WIDTH = 480
CARRIED_SHARE = 0.6
"""Of the last frame, where the source shows that it was followed exactly."""
MISMATCH_LEVELS = 12.0


class Undistorter:
    """For OpenCV's pinhole or fisheye model. The picture keeps its size and focal length."""

    def __init__(
        self, size: tuple[int, int], matrix: Sequence[float], distortion: Sequence[float], is_fisheye: bool
    ) -> None:
        fx, fy, cx, cy = matrix
        camera = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)
        make = cv2.fisheye.initUndistortRectifyMap if is_fisheye else cv2.initUndistortRectifyMap
        self._maps = make(camera, np.array(distortion, np.float64), np.eye(3), camera, size, cv2.CV_32FC1)

    def __call__(self, frame: Frame) -> Frame:
        return np.asarray(cv2.remap(frame, *self._maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), np.uint8)


def brightness(frame: Frame) -> float:
    """Mean luma, from 0 to 1."""
    return float(np.array(cv2.mean(frame)[:3]) @ LUMA / 255)


def with_brightness(frame: Frame, target: float) -> Frame:
    """Through a gamma curve, so that nothing clips and black stays black."""
    counts = np.stack([np.bincount(frame[::2, ::2, channel].ravel(), minlength=256) for channel in range(3)])
    shares = LUMA @ counts / counts[0].sum()  # [256]: each level's part in the mean luma
    levels = np.arange(256) / 255
    gammas = np.geomspace(1 / LARGEST_GAMMA, LARGEST_GAMMA, 1001)
    curves = levels ** gammas[:, None]
    best = curves[np.abs(curves @ shares - target).argmin()]
    return np.asarray(cv2.LUT(frame, (255 * best).round().astype(np.uint8)), np.uint8)


class Deflicker:
    """Carries each frame forward along the source's optical flow, and blends it in where the source agrees."""

    def __init__(self) -> None:
        self._last: tuple[Frame, np.ndarray] | None = None

    def __call__(self, frame: Frame, source: Frame) -> Frame:
        height, width = frame.shape[:2]
        shrink = min(1.0, FLOW_WIDTH / max(width, height))
        small = resize(source, (max(1, round(width * shrink)), max(1, round(height * shrink))))
        grey = np.asarray(cv2.cvtColor(small, cv2.COLOR_RGB2GRAY), np.uint8)
        blended = frame.astype(np.float32)
        if self._last is not None:
            last_grey, last_frame = self._last
            flow = cv2.calcOpticalFlowFarneback(
                grey, last_grey, np.zeros((*grey.shape, 2), np.float32), 0.5, 4, 15, 3, 5, 1.2, 0
            )
            mismatch = np.abs(_warp(last_grey.astype(np.float32), flow) - grey) / MISMATCH_LEVELS
            share = cv2.resize(CARRIED_SHARE * np.exp(-(cv2.blur(mismatch, (3, 3)) ** 2)), (width, height))
            blended += share[:, :, None] * (_warp(last_frame, cv2.resize(flow, (width, height)) / shrink) - blended)
        self._last = grey, blended
        return blended.round().astype(np.uint8)


def _warp(picture: np.ndarray, flow: np.ndarray) -> np.ndarray:
    rows, columns = np.indices(flow.shape[:2], np.float32)
    return cv2.remap(
        picture, columns + flow[:, :, 0], rows + flow[:, :, 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
