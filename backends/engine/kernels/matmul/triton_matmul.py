"""The matmul of two matrices of 8-bit rows, with its `Finish` applied as it is stored."""

import triton
import triton.language as tl

BAND = tl.constexpr(8)
"""Programs that run together cover this many rows of tiles, so that they share what the cache holds."""


@triton.jit
def _corner(
    tile: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    band = tile // (BAND * tl.cdiv(WIDTH, COLUMNS))
    place = tile % (BAND * tl.cdiv(WIDTH, COLUMNS))
    height = tl.minimum(tl.cdiv(tokens, ROWS) - band * BAND, BAND)
    return (band * BAND + place % height) * ROWS, place // height * COLUMNS


@triton.jit
def _finish(
    sums: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    result = sums.to(tl.float32) * tl.load(x_scales + row)[:, None] * tl.load(weight_scales + column)[None, :]
    for at in tl.static_range(0, RANK, 32):
        rank = at + tl.arange(0, 32)
        lows = tl.load(low + row[:, None] * RANK + rank[None, :], rank[None, :] < RANK, 0.0)
        ups = tl.load(up + column[None, :] * RANK + rank[:, None], rank[:, None] < RANK, 0.0)
        result = tl.dot(lows, ups, result)
    if bias is not None:
        result += tl.load(bias + column).to(tl.float32)[None, :]
    return result * (scale if gate is None else scale * tl.load(gate + column).to(tl.float32)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def through_pointers(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RANK: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program for each tile."""
    top, left = _corner(tl.program_id(0), tokens, WIDTH, ROWS, COLUMNS)
    row = top + tl.arange(0, ROWS)
    column = left + tl.arange(0, COLUMNS)
    # Past an edge any row will do, since its results are not stored.
    x += (row % tokens).to(tl.int64)[:, None] * DEPTH + tl.arange(0, STEP)[None, :]
    weight += (column % WIDTH).to(tl.int64)[None, :] * DEPTH + tl.arange(0, STEP)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for at in range(0, DEPTH, STEP):
        sums = tl.dot(tl.load(x + at), tl.load(weight + at), sums, out_dtype=sums.dtype)
    result = _finish(sums, row % tokens, column % WIDTH, x_scales, weight_scales, low, up, bias, gate, scale, RANK)
    result = result.to(out.dtype.element_ty)
    out += row.to(tl.int64)[:, None] * WIDTH + column[None, :]
    inside = (row < tokens)[:, None] & (column < WIDTH)[None, :]
    tl.store(out, tl.load(out, inside) + result if ADDS else result, inside)


@triton.jit(do_not_specialize=["tokens"])
def through_descriptors(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RANK: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """For cards with a tile copier (TMA). One program for each core, which loads a tile while it stores the last."""
    first = tl.program_id(0)
    stride = tl.num_programs(0)
    stored = first - stride  # A counter of its own lets the compiler overlap the two.
    for tile in tl.range(first, tl.cdiv(tokens, ROWS) * tl.cdiv(WIDTH, COLUMNS), stride, flatten=True):
        top, left = _corner(tile, tokens, WIDTH, ROWS, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.int32 if x.dtype == tl.int8 else tl.float32)
        for step in range(DEPTH // STEP):
            sums = tl.dot(x.load([top, step * STEP]), weight.load([left, step * STEP]).T, sums, out_dtype=sums.dtype)
        stored += stride
        top, left = _corner(stored, tokens, WIDTH, ROWS, COLUMNS)
        halves = tl.split(tl.permute(tl.reshape(sums, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        for half in tl.static_range(2):  # A whole tile's buffer would cost a stage of loads.
            start = left + half * (COLUMNS // 2)
            row = (top + tl.arange(0, ROWS)) % tokens
            column = (start + tl.arange(0, COLUMNS // 2)) % WIDTH
            result = _finish(halves[half], row, column, x_scales, weight_scales, low, up, bias, gate, scale, RANK)
            if ADDS:
                out.atomic_add([top, start], result.to(out.dtype))
            else:
                out.store([top, start], result.to(out.dtype))
