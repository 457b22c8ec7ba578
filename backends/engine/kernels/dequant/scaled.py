"""8-bit weights with more to them than a scale for each row: ConvRot's rotation, and scales by block."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from backends.engine.kernels.limits import SLICE_VALUES
from backends.engine.weights.stored import ScaleBlocks


@cache
def regular_hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """ConvRot's rotation. It is symmetric, its own inverse, and exact in every float type.

    It is kept on the device, since a recorded graph cannot copy from the host.
    """
    four = 0.5 - torch.eye(4).flip(0)
    matrix = four
    while len(matrix) < size:
        matrix = torch.kron(matrix, four)
    return matrix.to(device, dtype)


def rotate(x: Tensor, size: int) -> Tensor:
    """Each run of `size` columns of `x`, rotated. Rotating a layer's input undoes the rotation of its weight."""
    return (x.reshape(-1, size) @ regular_hadamard(size, x.dtype, x.device)).view(x.shape)


def expand_rotated(
    expand_scaled: Callable[[Tensor, Tensor, Tensor], None], data: Tensor, scale: Tensor, size: int, out: Tensor
) -> None:
    """[rows, columns] `data` times one `scale`, or one for each row, and rotated back in runs of `size` columns."""
    rows, columns = data.shape
    hadamard = regular_hadamard(size, out.dtype, out.device).T  # The same, in the layout that CPUs are quick at.
    step = max(1, SLICE_VALUES // columns)
    scratch = out.new_empty(min(step, rows), columns)
    for codes, factors, target in zip(data.split(step), scale.expand(rows).split(step), out.split(step), strict=True):
        rotated = scratch[: len(codes)]
        expand_scaled(codes, factors, rotated)
        torch.mm(rotated.view(-1, size), hadamard, out=target.view(-1, size))


def expand_block_scaled(data: Tensor, scale: Tensor, blocks: ScaleBlocks, out: Tensor) -> None:
    """[rows, columns] `data` times the float32 [row blocks, column blocks] `scale`."""
    rows, columns = data.shape
    whole_blocks = columns // blocks.columns
    edge = whole_blocks * blocks.columns
    step = max(1, SLICE_VALUES // columns)
    block_of_row = torch.arange(blocks.first_row, blocks.first_row + rows, device=data.device) // blocks.rows
    for codes, indices, target in zip(data.split(step), block_of_row.split(step), out.split(step), strict=True):
        factors = scale[indices]  # [rows, column blocks]
        values = codes.to(torch.float32, copy=True)
        values[:, :edge].unflatten(1, (whole_blocks, blocks.columns)).mul_(factors[:, :whole_blocks, None])
        values[:, edge:].mul_(factors[:, -1:])
        target.copy_(values)
