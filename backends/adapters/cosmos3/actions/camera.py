"""Simple camera paths as actions. The axes are OpenCV's: x to the right, y down and z ahead."""

from dataclasses import dataclass

import cv2
import numpy as np

METRES_A_SECOND = 1.0
DEGREES_A_SECOND = 15.0
CAMERA_DOMAINS = ("camera_pose", "av")


@dataclass(frozen=True)
class CameraPath:
    label: str
    moves: tuple[int, int, int] = (0, 0, 0)
    turns: tuple[int, int, int] = (0, 0, 0)
    """Along and about the camera's own axes."""


CAMERA_PATHS = {
    "forward": CameraPath("Move forward", moves=(0, 0, 1)),
    "backward": CameraPath("Move back", moves=(0, 0, -1)),
    "left": CameraPath("Slide left", moves=(-1, 0, 0)),
    "right": CameraPath("Slide right", moves=(1, 0, 0)),
    "up": CameraPath("Rise", moves=(0, -1, 0)),
    "down": CameraPath("Sink", moves=(0, 1, 0)),
    "pan_left": CameraPath("Pan left", turns=(0, -1, 0)),
    "pan_right": CameraPath("Pan right", turns=(0, 1, 0)),
    "tilt_up": CameraPath("Tilt up", turns=(1, 0, 0)),
    "tilt_down": CameraPath("Tilt down", turns=(-1, 0, 0)),
    "turn_left": CameraPath("Curve left", moves=(0, 0, 1), turns=(0, -1, 0)),
    "turn_right": CameraPath("Curve right", moves=(0, 0, 1), turns=(0, 1, 0)),
    "orbit_left": CameraPath("Orbit left", moves=(-1, 0, 0), turns=(0, 1, 0)),
    "orbit_right": CameraPath("Orbit right", moves=(1, 0, 0), turns=(0, -1, 0)),
    "still": CameraPath("Hold still"),
}


def camera_step(name: str, speed: float, fps: float) -> list[float]:
    """The action between any two frames of the path. A `speed` above 1 widens a curve, and turns no faster."""
    path = CAMERA_PATHS[name]
    turning_speed = min(speed, 1.0) if path.moves[2] else speed
    translation = np.array(path.moves) * METRES_A_SECOND * speed / fps
    rotation, _ = cv2.Rodrigues(np.radians(path.turns) * DEGREES_A_SECOND * turning_speed / fps)
    return [float(value) for value in (*translation, *rotation[:, 0], *rotation[:, 1])]
