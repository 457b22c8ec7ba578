"""Shape, size and seconds, as pixels and frames."""

import math
from collections.abc import Mapping

from backends.adapters.reductions import FRAMES_STEP, SIDE_STEP

SHAPES = {"16:9": 16 / 9, "9:16": 9 / 16, "1:1": 1.0}
ITS_OWN = "picture"
"""The shape of the picture or clip that the job starts from."""
SAME_SHAPE = 0.06
"""Models call 832x480 and 1280x704 16:9."""
SAME_AREA = 0.1
MAX_SECONDS = 3600


def shape_of(size: tuple[int, int]) -> str:
    """Empty if it is none of `SHAPES`."""
    return next((name for name, ratio in SHAPES.items() if _is_near(size[0] / size[1], ratio)), "")


def size_of(area: int, sizes: Mapping[str, tuple[int, int]]) -> str:
    """The name of the size that has about this area, if one does."""
    return next((name for name, (width, height) in sizes.items() if _is_near(area, width * height, SAME_AREA)), "")


def reshaped(size: tuple[int, int], ratio: float) -> tuple[int, int]:
    """The same area in other proportions. A size that the model knows, or that size turned, stays exact."""
    for width, height in (size, size[::-1]):
        if _is_near(width / height, ratio):
            return width, height
    step = max(SIDE_STEP // 2, math.gcd(*size, SIDE_STEP))
    area = size[0] * size[1]
    width, height = (max(1, round(math.sqrt(area * share) / step)) * step for share in (ratio, 1 / ratio))
    return width, height


def frames_for(seconds: float, fps: float) -> int:
    """The nearest count that the video models take."""
    return max(1, round(seconds * fps / FRAMES_STEP)) * FRAMES_STEP + 1


def _is_near(value: float, other: float, tolerance: float = SAME_SHAPE) -> bool:
    return abs(math.log(value) - math.log(other)) < tolerance
