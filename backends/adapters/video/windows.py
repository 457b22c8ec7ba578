"""Cuts a long clip into the overlapping chunks that a model makes one at a time."""


def chunk_starts(frames: int, length: int, overlap: int) -> range:
    """The first frame of each chunk of `length`, where each shares `overlap` frames with the one before."""
    return range(0, max(frames - overlap, 1), length - overlap)


def padded_chunk(start: int, frames: int, length: int, mirrors: bool) -> list[int]:
    """The frames of a chunk. A short one holds its last frame, or is mirrored as in NVIDIA's code."""
    picks = list(range(start, min(start + length, frames)))
    while len(picks) < length:
        picks += picks[:0:-1] if mirrors and len(picks) > 1 else picks[-1:]
    return picks[:length]
