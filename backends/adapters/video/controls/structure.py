"""Scores how well a result kept its source's structure: the F1 of their edges."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from backends.adapters.video.controls.frames import edges
from backends.media.video import Frame

TOLERANCE = 0.002
"""Of the frame's diagonal, and at least a pixel: how far apart two edges may lie and still match. 3 pixels at 720p."""


def _f1(found: int, made: int, kept: int, wanted: int) -> tuple[float, float, float]:
    """With the precision and the recall. Where there are no edges, none can be wrong or lost."""
    precision = found / made if made else 1.0
    recall = kept / wanted if wanted else 1.0
    return 2 * precision * recall / ((precision + recall) or 1), precision, recall


class StructureScore:
    """Gathers frame by frame. `against` names what the result is compared with."""

    def __init__(self, against: str) -> None:
        self._against = against
        self._counts: list[tuple[int, int, int, int]] = []

    def add(self, frame: Frame, reference: Frame) -> None:
        """Both at one size. An edge control is taken as it is, and anything else goes through Canny."""
        made = edges(frame, "medium") > 0
        wanted = reference[:, :, 0] > 127 if self._against == "control_edge" else edges(reference, "medium") > 0
        reach = max(1, round(TOLERANCE * float(np.hypot(*made.shape))))

        def near(marks: NDArray[np.bool_]) -> NDArray[np.bool_]:
            square = np.ones((2 * reach + 1, 2 * reach + 1), np.uint8)
            return np.asarray(cv2.dilate(marks.view(np.uint8), square), bool)

        found, total, kept, whole = map(np.count_nonzero, (made & near(wanted), made, wanted & near(made), wanted))
        self._counts.append((int(found), int(total), int(kept), int(whole)))

    def facts(self) -> dict[str, Any]:
        """For `result.json`, over the edges of all frames."""
        score, precision, recall = _f1(*(sum(column) for column in zip(*self._counts, strict=True)))
        scores = [_f1(*counts)[0] for counts in self._counts]
        return {
            "score": round(score, 4),
            "measure": "edge_f1",
            "precision": round(precision, 4),
            "recall": round(recall, 4),
            "worst_frame": scores.index(min(scores)),
            "against": self._against,
        }
