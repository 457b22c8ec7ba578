"""Triton kernels that read and write each activation once, computing in float32."""

import triton
import triton.language as tl


@triton.jit
def norm_modulate(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    row = tl.load(x + start + column, inside, 0.0).to(tl.float32)
    row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    row = row * tl.load(scale + column, inside).to(tl.float32) + tl.load(shift + column, inside).to(tl.float32)
    tl.store(out + start + column, row, inside)


@triton.jit
def rms_rotate(
    x: tl.tensor,
    weight: tl.tensor,
    rotary: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    row = tl.load(x + token * WIDTH + column, inside, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(weight + column, inside, 0.0).to(tl.float32)
    if HEAD > 0:
        rope = tl.load(rotary + token * HEAD + column % HEAD, inside, 0.0)
        cos, sin = tl.split(tl.reshape(rope, (BLOCK // 2, 2)))
        first, second = tl.split(tl.reshape(row, (BLOCK // 2, 2)))
        row = tl.reshape(tl.join(first * cos - second * sin, first * sin + second * cos), (BLOCK,))
    tl.store(x + token * WIDTH + column, row, inside)


@triton.jit
def head_rotate(
    x: tl.tensor,
    weight: tl.tensor,
    rotary: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, ROWS)[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (pair < HALF)
    low = x + (token * HEADS + head) * 2 * HALF + pair
    first = tl.load(low, inside, 0.0).to(tl.float32)
    second = tl.load(low + HALF, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / (2 * HALF) + eps)[:, None]
    first *= scale * tl.load(weight + pair, pair < HALF, 0.0).to(tl.float32)
    second *= scale * tl.load(weight + HALF + pair, pair < HALF, 0.0).to(tl.float32)
    if rotary is not None:
        rope = rotary + (token * HALF + pair) * 2
        cos = tl.load(rope, pair < HALF, 0.0)
        sin = tl.load(rope + 1, pair < HALF, 0.0)
        rotated = first * cos - second * sin
        second = first * sin + second * cos
        first = rotated
    tl.store(low, first, inside)
    tl.store(low + HALF, second, inside)


@triton.jit
def silu_gate(gate: tl.tensor, x: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(gate + at, at < count, 0.0).to(tl.float32)
    tl.store(gate + at, value * tl.sigmoid(value) * tl.load(x + at, at < count, 0.0).to(tl.float32), at < count)


@triton.jit
def add_gated(x: tl.tensor, update: tl.tensor, gate: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    inside = column < WIDTH
    gated = tl.load(update + at, inside).to(tl.float32) * tl.load(gate + column, inside).to(tl.float32)
    tl.store(x + at, tl.load(x + at, inside).to(tl.float32) + gated, inside)


@triton.jit
def gelu(x: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count, 0.0).to(tl.float32)
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    doubled = 1.5957691216057308 * value * (1.0 + 0.044715 * value * value)
    tl.store(x + at, value * tl.sigmoid(doubled), at < count)


@triton.jit(do_not_specialize=["rows"])
def rms_silu(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    tile = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tile *= tl.rsqrt(tl.sum(tile * tile, axis=1) / WIDTH + 1e-24)[:, None]
    tile *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, tile * tl.sigmoid(tile), inside)


@triton.jit(do_not_specialize=["rows"])
def add_bias(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The width is no constant, so that one compilation serves all of an autoencoder's layers."""
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at = row * width + column
    inside = (row < rows) & (column < width)
    tile = tl.load(x + at, inside).to(tl.float32) + tl.load(bias + column, column < width).to(tl.float32)
    if residual is not None:
        tile += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, tile, inside)
