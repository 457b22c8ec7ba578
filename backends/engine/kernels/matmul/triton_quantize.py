"""One Triton kernel that does the operation before a matmul and quantizes its rows, as `plain` defines it."""

import triton
import triton.language as tl


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Never zero. Compared as whole numbers a NaN is the largest, so it reaches a result through its scale."""
    return tl.max(tl.abs(x).to(tl.int32, bitcast=True), axis).to(tl.float32, bitcast=True) + 1e-30


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2**23 leaves the nearest whole number in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _before(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    eps: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    OP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    inside = column < WIDTH
    row = tl.load(x + start + column, inside, 0.0).to(tl.float32)
    if OP == "norm_modulate":
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    if OP == "norm_modulate" or OP == "rms_norm":
        row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(first + column, inside, 0.0).to(tl.float32)
    if OP == "norm_modulate":
        row += tl.load(second + column, inside, 0.0).to(tl.float32)
    if OP == "gelu_tanh":
        row = _times_sigmoid(row, 1.5957691216057308 * row * (1.0 + 0.044715 * row * row))
    if OP == "gelu_none":
        row *= 0.5 + 0.5 * tl.erf(row * 0.7071067811865476)
    if OP == "silu_gate":
        row = _times_sigmoid(row, row) * tl.load(first + start + column, inside, 0.0).to(tl.float32)
    return row


@triton.jit
def _times_sigmoid(x: tl.tensor, of: tl.tensor) -> tl.tensor:
    return tl.fdiv(x, 1.0 + tl.exp2(of * -1.4426950408889634))


@triton.jit
def _mix(row: tl.tensor, column: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """`plain.mixing_matrix` as eight rounds of sums and differences."""
    row *= tl.where((0x6996 >> (column & (column >> 4) & 15)) & 1 == 1, -1 / 16, 1 / 16)
    factor = -2.0 * tl.arange(0, 2)[None, :, None]
    for level in tl.static_range(8):
        pairs = tl.reshape(row, (BLOCK >> (level + 1), 2, 1 << level))
        row = tl.reshape(tl.sum(pairs, 1, keep_dims=True) + factor * pairs, (BLOCK,))
    return row


@triton.jit
def quantize_rows(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    OP: tl.constexpr,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program to a row. `first` and `second` are the further operands of `OP`."""
    number = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    row = _before(x, first, second, eps, number * WIDTH, column, OP, WIDTH)
    if codes.dtype.element_ty == tl.int8:
        row = _mix(row, column, BLOCK)
    scale = largest(row, None) / LARGEST
    row *= 1.0 / scale
    if codes.dtype.element_ty == tl.int8:
        row = to_int8(row)
    tl.store(codes + number * PADDED + column, row.to(codes.dtype.element_ty), column < PADDED)
    tl.store(scales + number, scale)
