"""Orders a clip's tokens so that every aligned run of them is a compact piece of space and time."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Grid = tuple[int, int, int]
"""Frames, rows and columns of tokens."""
FRAME_DISTANCE = 1.5
"""In rows. A token spans four frames, so it differs more from the next one in time than from the one beside it."""


@lru_cache(maxsize=4)
def token_order(grids: Sequence[Grid], smallest: int) -> NDArray[np.int64]:
    """For each place, the token that goes there. Each grid's tokens stay among themselves.

    A piece is halved across its longest side, at a place that the largest possible power of two divides, down to
    pieces of `smallest` tokens. So the blocks of every size are compact, with no padding for any grid.
    """
    pieces: list[NDArray[np.int64]] = []

    def split(tokens: NDArray[np.int64], positions: NDArray[np.floating], start: int) -> None:
        cut = _cut(start, start + len(tokens), smallest)
        if cut is None:
            pieces.append(tokens)
            return
        order = np.argsort(positions[:, np.ptp(positions, axis=0).argmax()], kind="stable")
        for part, at in ((order[: cut - start], start), (order[cut - start :], cut)):
            split(tokens[part], positions[part], at)

    start = 0
    for grid in (grid for grid in grids if math.prod(grid)):
        positions = np.indices(grid).reshape(3, -1).T * (FRAME_DISTANCE, 1, 1)
        split(np.arange(start, start + len(positions)), positions, start)
        start += len(positions)
    return np.concatenate(pieces)


def _cut(start: int, stop: int, smallest: int) -> int | None:
    """Of the places between the two with the roundest number, the nearest to the middle."""
    unit = 1 << max((stop - start) // 4, 1).bit_length()
    unit = max(unit, min(1024, 1 << (stop - start).bit_length()))
    while unit >= smallest:
        cut = (start + stop + unit) // (2 * unit) * unit
        if start < cut < stop:
            return cut
        unit //= 2
    return None
