"""Matrix times one or two vectors, reading each weight once and decoding it in registers.

A program takes `ROWS` rows, and each of its threads a run of eight columns at a time. A matrix is its data, scales
and codebook.

Tiles are [runs, rows], and NF4 codes are declared not to be adjacent, because Triton then gives every load the same
threads. In any other form it passes each weight through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def _input(x: tl.tensor, norm: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The values that the matrix meets, and the squares that the norm sums."""
    value = tl.load(x + column).to(tl.float32)
    if norm is None:
        return value, value
    else:  # noqa: RET505 (Triton compiles what follows a return.)
        return value * tl.load(norm + column).to(tl.float32), value * value


@triton.jit
def _matmul(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    matrix: tl.tuple,
    row: tl.tensor,
    TYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BRANCHES: tl.constexpr,
    RUNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each branch's products with some rows. The norm's division is linear, so it waits until the end."""
    data, scales, codebook = matrix
    one = tl.zeros((RUNS, row.shape[0]), tl.float32)
    two = tl.zeros((RUNS, row.shape[0]), tl.float32)
    one_squares = tl.zeros((RUNS, 1), tl.float32)
    two_squares = tl.zeros((RUNS, 1), tl.float32)
    if TYPE == "NF4":
        table = tl.load(codebook + tl.arange(0, 16))  # A load for each weight would cost what the packing saves.
    for start in tl.static_range(0, COLUMNS // 8, RUNS):
        run = start + tl.arange(0, RUNS)[:, None]
        column = run[:, :, None] * 8 + tl.arange(0, 8)[None, None, :]
        scale = 1.0
        if TYPE == "NF4":
            codes = tl.load(tl.max_contiguous(data + (row[None, :] * (COLUMNS // 8) + run), [1, 1]))
            scale = tl.load(scales + row[None, :] * (COLUMNS // 64) + run // 8)
            codes = codes[:, :, None] >> (tl.arange(0, 8)[None, None, :] ^ 1) * 4 & 15  # High halves come first.
            weight = tl.reshape(tl.gather(table, tl.ravel(codes), 0), codes.shape)
        else:
            weight = tl.load(data + row[None, :, None] * COLUMNS + column, eviction_policy="evict_first")
            if TYPE == "F8_E4M3":  # Through the bits of a float16, which gives 1/256 of the value on any card.
                weight = (weight.to(tl.int16) << 7 & -16512).to(tl.float16, bitcast=True)
            weight = weight.to(tl.float32)
        value, square = _input(x, norm, column)
        one = one + tl.sum(weight * value, 2) * scale
        one_squares = one_squares + tl.sum(square, 2)
        if BRANCHES == 2:
            value, square = _input(x + COLUMNS, norm, column)
            two = two + tl.sum(weight * value, 2) * scale
            two_squares = two_squares + tl.sum(square, 2)
    first = tl.sum(one, 0)
    second = tl.sum(two, 0)
    if TYPE == "I8" or TYPE == "F8_E4M3":
        factor = tl.load(scales + row) * (256.0 if TYPE == "F8_E4M3" else 1.0)
        first = first * factor
        second = second * factor
    if norm is not None:
        first *= tl.rsqrt(tl.sum(one_squares, 0) / COLUMNS + eps)
        second *= tl.rsqrt(tl.sum(two_squares, 0) / COLUMNS + eps)
    return first, second


@triton.jit
def project(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    third: tl.tuple,
    out: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    TYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BRANCHES: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Up to three matrices as one; `FIRST`, `SECOND` and `THIRD` are their numbers of rows."""
    COUNT: tl.constexpr = FIRST + SECOND + THIRD
    start = tl.program_id(0) * ROWS
    at = start + tl.arange(0, ROWS)
    row = tl.minimum(at, COUNT - 1)
    if start < FIRST:
        one, two = _matmul(x, norm, eps, first, row, TYPE, COLUMNS, BRANCHES, RUNS)
    elif start < FIRST + SECOND:
        one, two = _matmul(x, norm, eps, second, row - FIRST, TYPE, COLUMNS, BRANCHES, RUNS)
    else:
        one, two = _matmul(x, norm, eps, third, row - FIRST - SECOND, TYPE, COLUMNS, BRANCHES, RUNS)
    tl.store(out + at, one, at < COUNT)
    if BRANCHES == 2:
        tl.store(out + COUNT + at, two, at < COUNT)


@triton.jit
def gated(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    gate: tl.tuple,
    up: tl.tuple,
    out: tl.tensor,
    COUNT: tl.constexpr,
    SCALE: tl.constexpr,
    TYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BRANCHES: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """SwiGLU's hidden values for the normed input, times `SCALE`."""
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(at, COUNT - 1)
    gate_one, gate_two = _matmul(x, norm, eps, gate, row, TYPE, COLUMNS, BRANCHES, RUNS)
    one, two = _matmul(x, norm, eps, up, row, TYPE, COLUMNS, BRANCHES, RUNS)
    tl.store(out + at, gate_one * tl.sigmoid(gate_one) * one * SCALE, at < COUNT)
    if BRANCHES == 2:
        tl.store(out + COUNT + at, gate_two * tl.sigmoid(gate_two) * two * SCALE, at < COUNT)


@triton.jit
def add_matvec(
    x: tl.tensor,
    matrix: tl.tuple,
    target: tl.tensor,
    COUNT: tl.constexpr,
    TYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BRANCHES: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """`target += x @ matrix.T`."""
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    one, two = _matmul(x, None, 0.0, matrix, tl.minimum(at, COUNT - 1), TYPE, COLUMNS, BRANCHES, RUNS)
    tl.store(target + at, tl.load(target + at, at < COUNT).to(tl.float32) + one, at < COUNT)
    if BRANCHES == 2:
        tl.store(target + COUNT + at, tl.load(target + COUNT + at, at < COUNT).to(tl.float32) + two, at < COUNT)
