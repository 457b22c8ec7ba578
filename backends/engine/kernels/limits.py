"""Bounds on the kernels' temporary memory, which the planner counts without importing torch."""

from backends.units import MIB

SLICE_VALUES = 1 << 23
"""Plain torch expands and normalises this many values at a time."""
SLICE_BYTES_PER_VALUE = 12
SCORE_BYTES = 96 * MIB
"""The most that sliced attention holds of the score matrix, its softmax included."""
CAUSAL_QUERIES = 256
"""Causal attention takes this many queries at a time, with a mask over all their keys."""


def scratch_bytes(largest_tensor_values: int, scores: int) -> int:
    """The larger of a slice's temporaries and a slice of attention's scores."""
    return max(min(largest_tensor_values, SLICE_VALUES) * SLICE_BYTES_PER_VALUE, min(scores * 8, SCORE_BYTES))
