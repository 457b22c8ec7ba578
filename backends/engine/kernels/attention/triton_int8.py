"""Attention with int8 queries and keys and, on cards that have it, FP8 weights and values.

It follows the SageAttention papers (Zhang et al., 2024): the keys lose their mean, which softmax ignores, and have one
scale for each block; each block's FP8 sums are made apart and added up in float32.
"""

import triton
import triton.language as tl

from backends.engine.kernels.matmul.triton_quantize import largest, to_int8


@triton.jit
def _in_operand_order(x: tl.tensor) -> tl.tensor:
    """Reorders the columns so that a matmul's result is an FP8 operand with no exchange between threads."""
    parts = tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2))
    return tl.reshape(tl.permute(parts, (0, 1, 3, 2, 4)), x.shape)


@triton.jit(do_not_specialize=["keys"])
def quantize_block(
    key: tl.tensor,
    value: tl.tensor,
    key_mean: tl.tensor,
    value_scales: tl.tensor,
    key_codes: tl.tensor,
    key_scales: tl.tensor,
    value_codes: tl.tensor,
    keys: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One block of one head. Its codes lie together, the values' transposed."""
    block = tl.program_id(0)
    head = tl.program_id(1)
    row = tl.arange(0, KEYS)
    channel = head * HEAD + tl.arange(0, HEAD)
    at = (block * KEYS + row).to(tl.int64)[:, None] * STRIDE + channel[None, :]
    inside = (block * KEYS + row < keys)[:, None]
    number = head * tl.num_programs(0) + block
    tile = tl.where(inside, tl.load(key + at, inside).to(tl.float32) - tl.load(key_mean + channel)[None, :], 0.0)
    scale = largest(tile, None) / 127
    tl.store(key_scales + number, scale)
    start = number.to(tl.int64) * KEYS * HEAD
    tl.store(key_codes + start + row[:, None] * HEAD + tl.arange(0, HEAD)[None, :], to_int8(tile * (1.0 / scale)))
    tile = tl.load(value + at, inside, 0.0).T
    if value_scales is not None:
        tile = _in_operand_order(tile.to(tl.float32) * (1.0 / tl.load(value_scales + channel))[:, None])
    tl.store(
        value_codes + start + tl.arange(0, HEAD)[:, None] * KEYS + row[None, :], tile.to(value_codes.dtype.element_ty)
    )


@triton.jit
def _load(
    codes: tl.tensor, number: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HAS_DESCRIPTORS: tl.constexpr
) -> tl.tensor:
    if HAS_DESCRIPTORS:
        tile = codes.load([number * ROWS, 0])
    else:
        tile = tl.load(
            codes + number * ROWS * COLUMNS + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        )
    return tile.T


@triton.jit
def _take_in(
    scores: tl.tensor, scale: tl.tensor, values: tl.tensor, highest: tl.tensor, total: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One block of a running softmax. The largest weight is 256, so that FP8 keeps the small ones."""
    higher = tl.maximum(highest, tl.max(scores, 1) * scale - 8.0)
    weights = tl.exp2(scores * scale[:, None] - higher[:, None])
    kept = tl.exp2(highest - higher)
    if values.dtype == tl.float8e4nv:
        sums = sums * kept[:, None] + tl.dot(_in_operand_order(weights).to(values.dtype), values)
    else:
        sums = tl.dot(weights.to(values.dtype), values, sums * kept[:, None])
    return higher, total * kept + tl.sum(weights, 1), sums


@triton.jit
def _quantize_queries(
    query: tl.tensor, at: tl.tensor, inside: tl.tensor, HEAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Their codes, and for each the factor that turns a product of codes into a score in base 2."""
    tile = tl.load(query + at, inside, 0.0).to(tl.float32)
    scale = largest(tile, 1) / 127
    return to_int8(tile * (1.0 / scale)[:, None]), scale * (1.4426950408889634 / HEAD**0.5)


@triton.jit
def _take_in_biased(
    codes: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    scores = tl.dot(codes, keys, out_dtype=tl.int32).to(tl.float32) * scale[:, None] + bias[None, :]
    highest, total, sums = _take_in(scores, tl.full(scale.shape, 1.0, tl.float32), values, highest, total, sums)
    return highest, total, sums


@triton.jit
def _store(
    out: tl.tensor, inside: tl.tensor, sums: tl.tensor, total: tl.tensor, value_scales: tl.tensor, key_head: tl.tensor
) -> None:
    sums *= (1.0 / total)[:, None]
    if value_scales is not None:
        sums *= tl.load(value_scales + key_head * sums.shape[1] + tl.arange(0, sums.shape[1]))[None, :]
    tl.store(out, sums, inside)


@triton.jit(do_not_specialize=["queries", "keys"])
def attend(
    query: tl.tensor,
    key_codes: tl.tensor,
    value_codes: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    HEAD: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HAS_DESCRIPTORS: tl.constexpr,
) -> None:
    """Some queries of one head. `GROUPS` heads in a row share their keys and values."""
    row = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    head = tl.program_id(1)
    at = row.to(tl.int64)[:, None] * STRIDE + head * HEAD + tl.arange(0, HEAD)[None, :]
    codes, scale = _quantize_queries(query, at, (row < queries)[:, None], HEAD)

    blocks = tl.cdiv(keys, KEYS)
    first = head // GROUPS * blocks
    last = first + blocks - 1
    highest = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, HEAD), tl.float32)
    for number in range(first, last):
        scores = tl.dot(codes, _load(key_codes, number, KEYS, HEAD, HAS_DESCRIPTORS), out_dtype=tl.int32).to(tl.float32)
        values = _load(value_codes, number, HEAD, KEYS, HAS_DESCRIPTORS)
        highest, total, sums = _take_in(scores, scale * tl.load(key_scales + number), values, highest, total, sums)
    scores = tl.dot(codes, _load(key_codes, last, KEYS, HEAD, HAS_DESCRIPTORS), out_dtype=tl.int32).to(tl.float32)
    scores = tl.where(
        (tl.arange(0, KEYS) < keys - (blocks - 1) * KEYS)[None, :],
        scores * (scale * tl.load(key_scales + last))[:, None],
        -1e30,
    )
    values = _load(value_codes, last, HEAD, KEYS, HAS_DESCRIPTORS)
    highest, total, sums = _take_in(scores, tl.full((QUERIES,), 1.0, tl.float32), values, highest, total, sums)
    _store(out + at, (row < queries)[:, None], sums, total, value_scales, head // GROUPS)


@triton.jit(do_not_specialize=["queries", "keys", "choosable"])
def attend_sparsely(
    query: tl.tensor,
    key_codes: tl.tensor,
    value_codes: tl.tensor,
    key_scales: tl.tensor,
    centroid_key_codes: tl.tensor,
    centroid_value_codes: tl.tensor,
    centroid_key_scales: tl.tensor,
    value_scales: tl.tensor,
    ranking: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    choosable: tl.tensor,
    STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    HEAD: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    KEYS_PER_CENTROID: tl.constexpr,
    HAS_DESCRIPTORS: tl.constexpr,
) -> None:
    """One block of queries of one head: its best blocks of keys, those past `choosable`, and the others' centroids.

    `ranking` lists the blocks, best first, and `places` gives each one's place there. The third axis of the
    programs goes over rows of `counts`, each with a result of its own.
    """
    row = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    head = tl.program_id(1)
    at = row.to(tl.int64)[:, None] * STRIDE + head * HEAD + tl.arange(0, HEAD)[None, :]
    codes, scale = _quantize_queries(query, at, (row < queries)[:, None], HEAD)
    ranked = (head * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * choosable
    count = tl.load(counts + tl.program_id(2) * tl.num_programs(1) + head)
    out += tl.program_id(2).to(tl.int64) * queries * STRIDE

    blocks = tl.cdiv(keys, KEYS)
    first = head // GROUPS * blocks
    last = first + blocks - 1
    highest = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, HEAD), tl.float32)
    for place in range(count + blocks - 1 - choosable):
        number = first + tl.load(ranking + ranked + place, place < count, place - count + choosable)
        scores = tl.dot(codes, _load(key_codes, number, KEYS, HEAD, HAS_DESCRIPTORS), out_dtype=tl.int32).to(tl.float32)
        values = _load(value_codes, number, HEAD, KEYS, HAS_DESCRIPTORS)
        highest, total, sums = _take_in(scores, scale * tl.load(key_scales + number), values, highest, total, sums)
    highest, total, sums = _take_in_biased(
        codes,
        scale * tl.load(key_scales + last),
        _load(key_codes, last, KEYS, HEAD, HAS_DESCRIPTORS),
        _load(value_codes, last, HEAD, KEYS, HAS_DESCRIPTORS),
        tl.where(tl.arange(0, KEYS) < keys - (blocks - 1) * KEYS, 0.0, -1e30),
        highest,
        total,
        sums,
    )

    tiles = tl.cdiv(choosable, KEYS_PER_CENTROID)
    weight = tl.log2(tl.full((KEYS,), KEYS_PER_CENTROID, tl.float32))
    for tile in range(tl.where(count < choosable, tiles, 0)):
        block = (tile * KEYS + tl.arange(0, KEYS)) // (KEYS // KEYS_PER_CENTROID)
        is_skipped = tl.load(places + ranked + block, block < choosable, -1) >= count
        number = head // GROUPS * tiles + tile
        highest, total, sums = _take_in_biased(
            codes,
            scale * tl.load(centroid_key_scales + number),
            _load(centroid_key_codes, number, KEYS, HEAD, HAS_DESCRIPTORS),
            _load(centroid_value_codes, number, HEAD, KEYS, HAS_DESCRIPTORS),
            tl.where(is_skipped, weight, -1e30),
            highest,
            total,
            sums,
        )
    _store(out + at, (row < queries)[:, None], sums, total, value_scales, head // GROUPS)
