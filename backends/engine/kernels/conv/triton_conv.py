"""A 3x3 convolution between some channels of channels-last pictures, with its bias, activation and residuals."""

import triton
import triton.language as tl

ROWS = tl.constexpr(4)
"""Of the result, for each program. They need six of the input, where four programs would load twelve."""
STEP = tl.constexpr(32)


@triton.jit
def _row(x: tl.tensor, row: tl.tensor, rows: tl.tensor, row_stride: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x + row * row_stride, inside & (row >= 0) & (row < rows), 0.0)


@triton.jit
def _store(
    sums: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLOPE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    channel = tl.arange(0, OUTPUTS)[None, :]
    pixel = row * columns + column
    inside = (column < columns) & (row < rows)
    result = sums + tl.load(bias + channel).to(tl.float32)
    if SLOPE is not None:
        result = tl.where(result < 0, result * SLOPE, result)
    if SCALE is not None:
        result = tl.load(x + pixel * X_STRIDE + channel, inside).to(tl.float32) + SCALE * result
    if skip is not None:
        result = tl.load(skip + pixel * OUTPUTS + channel, inside).to(tl.float32) + SCALE * result
    tl.store(out + pixel * OUT_STRIDE + channel, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "columns"])
def conv3x3(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLOPE: tl.constexpr,
    SCALE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`weight` is [OUTPUTS, 3, 3, INPUTS]. The strides are from one pixel to the next."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    top = tl.program_id(1) * ROWS + tl.zeros_like(column)
    channel = tl.arange(0, STEP)
    weight += tl.arange(0, OUTPUTS)[None, :] * (9 * INPUTS) + channel[:, None]
    row_stride = columns * X_STRIDE
    sums_0 = tl.zeros((COLUMNS, OUTPUTS), tl.float32)
    sums_1 = tl.zeros((COLUMNS, OUTPUTS), tl.float32)
    sums_2 = tl.zeros((COLUMNS, OUTPUTS), tl.float32)
    sums_3 = tl.zeros((COLUMNS, OUTPUTS), tl.float32)
    for step in range(3 * INPUTS // STEP):
        across = step // (INPUTS // STEP)
        start = step * STEP - across * INPUTS
        shifted = column + across - 1
        inside = (shifted >= 0) & (shifted < columns)
        pixels = x + shifted * X_STRIDE + (start + channel)[None, :]
        above = tl.load(weight + across * INPUTS + start)
        level = tl.load(weight + (3 + across) * INPUTS + start)
        below = tl.load(weight + (6 + across) * INPUTS + start)
        row_0 = _row(pixels, top - 1, rows, row_stride, inside)
        row_1 = _row(pixels, top, rows, row_stride, inside)
        row_2 = _row(pixels, top + 1, rows, row_stride, inside)
        row_3 = _row(pixels, top + 2, rows, row_stride, inside)
        row_4 = _row(pixels, top + 3, rows, row_stride, inside)
        row_5 = _row(pixels, top + 4, rows, row_stride, inside)
        sums_0 = tl.dot(row_2, below, tl.dot(row_1, level, tl.dot(row_0, above, sums_0)))
        sums_1 = tl.dot(row_3, below, tl.dot(row_2, level, tl.dot(row_1, above, sums_1)))
        sums_2 = tl.dot(row_4, below, tl.dot(row_3, level, tl.dot(row_2, above, sums_2)))
        sums_3 = tl.dot(row_5, below, tl.dot(row_4, level, tl.dot(row_3, above, sums_3)))
    _store(sums_0, top, column, x, out, bias, skip, rows, columns, X_STRIDE, OUT_STRIDE, OUTPUTS, SLOPE, SCALE)
    _store(sums_1, top + 1, column, x, out, bias, skip, rows, columns, X_STRIDE, OUT_STRIDE, OUTPUTS, SLOPE, SCALE)
    _store(sums_2, top + 2, column, x, out, bias, skip, rows, columns, X_STRIDE, OUT_STRIDE, OUTPUTS, SLOPE, SCALE)
    _store(sums_3, top + 3, column, x, out, bias, skip, rows, columns, X_STRIDE, OUT_STRIDE, OUTPUTS, SLOPE, SCALE)
