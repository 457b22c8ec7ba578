"""Merges the updates that have no cheap side matmul into a weight: differences, LoKr, LoHa and DoRA."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backends.engine.kernels.limits import SLICE_VALUES
from backends.engine.weights.stored import Delta

SLICES = 8
"""A large weight is merged in at least so many, which keeps the temporaries smaller than the weight itself."""
SMALL_VALUES = 1 << 16
"""A weight this small is merged at once."""


class Update:
    """A `Delta` with its tensors on the device, as float32 matrices."""

    def __init__(self, delta: Delta, factors: list[list[Tensor]], magnitude: Tensor | None) -> None:
        self.delta = delta
        self.magnitude = magnitude
        if delta.is_kronecker:  # Its factors are small, and a row of the update needs a whole row of each.
            factors = [[_rows_of(factor, slice(None))] for factor in factors]
        self.factors = factors

    @property
    def rows(self) -> int:
        """Of the matrix that its factors make."""
        first = len(self.factors[0][0])
        return first * len(self.factors[1][0]) if self.delta.is_kronecker else first

    def shifted(self, rows: slice) -> slice:
        """The update's rows for some of the weight's."""
        return slice(self.delta.first_row + rows.start, self.delta.first_row + rows.stop)

    def values(self, rows: slice) -> Tensor:
        """The unscaled update for some of the weight's rows. It may be a view of the block."""
        rows = self.shifted(rows)
        if self.delta.is_kronecker:
            [outer], [inner] = self.factors
            indices = torch.arange(rows.start, rows.stop, device=outer.device)
            return (outer[indices // len(inner), :, None] * inner[indices % len(inner), None, :]).flatten(1)
        first = _rows_of(self.factors[0], rows)
        return first if len(self.factors) == 1 else first * _rows_of(self.factors[1], rows)

    def moved(self, weight: Tensor, rows: slice) -> Tensor:
        """Some rows of the weight with the update at full strength, before DoRA normalises them."""
        return torch.add(weight[rows], self.values(rows), alpha=self.delta.scale)


def _rows_of(factor: Sequence[Tensor], rows: slice) -> Tensor:
    return factor[0][rows] if len(factor) == 1 else factor[0][rows] @ factor[1]


def add_kronecker(base: Tensor, update: Update, dtype: torch.dtype) -> Tensor:
    """A weight of any float type plus a whole LoKr, summed in float32 and rounded to `dtype` in one operation."""
    [outer], [inner] = update.factors
    if base.dtype == dtype:  # Operands of one type take a faster kernel, whose arithmetic is still float32.
        outer = outer.to(dtype)
        inner = inner.to(dtype)
    shape = (len(outer), len(inner), outer.shape[1], inner.shape[1])
    out = torch.empty(shape, dtype=dtype, device=base.device)
    value = update.delta.strength * update.delta.scale
    return torch.addcmul(base.view(shape), outer[:, None, :, None], inner[None, :, None, :], value=value, out=out)


def merge_(weight: Tensor, updates: Sequence[Update]) -> None:
    """Adds the updates to a float32 [rows, columns] weight.

    As in peft, each DoRA normalises the original weight plus its own update, so the updates' order does not matter.
    """
    count, columns = weight.shape
    step = max(1, min(SLICE_VALUES, max(SMALL_VALUES, weight.numel() // SLICES)) // columns)
    slices = [slice(start, min(start + step, count)) for start in range(0, count, step)]
    doras = [(update, _column_norms(weight, update, slices)) for update in updates if update.magnitude is not None]
    for rows in slices:
        if doras:
            weight[rows] += sum(_dora_change(weight, update, rows, norms) for update, norms in doras)
        for update in updates:
            if update.magnitude is None:
                weight[rows].add_(update.values(rows), alpha=update.delta.strength * update.delta.scale)


def _column_norms(weight: Tensor, update: Update, slices: Sequence[slice]) -> Tensor | None:
    if not update.delta.has_column_magnitudes:
        return None
    return torch.stack([update.moved(weight, rows).square_().sum(dim=0) for rows in slices]).sum(dim=0).sqrt_()


def _dora_change(weight: Tensor, update: Update, rows: slice, column_norms: Tensor | None) -> Tensor:
    """The strength blends between the original and the DoRA's result, so that 0 changes nothing."""
    assert update.magnitude is not None
    moved = update.moved(weight, rows)
    if column_norms is None:
        factors = update.magnitude[update.shifted(rows)] / moved.norm(dim=1, keepdim=True).clamp_min_(1e-30)
    else:
        factors = update.magnitude / column_norms.clamp_min(1e-30)
    return moved.mul_(factors).sub_(weight[rows]).mul_(update.delta.strength)
