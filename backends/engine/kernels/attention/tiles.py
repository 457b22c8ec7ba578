"""The tile sizes of our attention kernels. The planner reads them too, so this imports neither torch nor Triton."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    """One program's share of the work, and how it is launched."""

    has_fp8: bool
    queries: int
    keys: int
    warps: int
    has_descriptors: bool = False


TILES = (
    Tile(True, 64, 128, 4, has_descriptors=True),
    Tile(True, 128, 64, 8),
    Tile(False, 128, 64, 8),
    Tile(False, 64, 64, 4),
)
"""The autotuner picks one. RTX 30 has no FP8, and keeps its values in 16 bits."""


def tile_of(number: int | None) -> Tile:
    """With no choice made, the one that every card has room for."""
    return TILES[-1 if number is None else number]
