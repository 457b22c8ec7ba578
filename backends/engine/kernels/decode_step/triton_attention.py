"""One token's attention to the cache. Its length is read on the device, so only the rows in use are touched.

`qkv` is [branches, query heads + key heads + value heads, head_dim], and a cache is its keys, values and their scales.
"""

import triton
import triton.language as tl


@triton.jit
def _store(
    data: tl.tensor,
    scales: tl.tensor,
    entry: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    HEAD_DIM: tl.constexpr,
    IS_8_BIT: tl.constexpr,
) -> None:
    pair = tl.arange(0, low.shape[0])
    if IS_8_BIT:
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high))) / 127, 1e-20)
        tl.store(scales + entry, scale)
        low = tl.floor(low / scale + 0.5)
        high = tl.floor(high / scale + 0.5)
    tl.store(data + entry * HEAD_DIM + pair, low, pair < HEAD_DIM // 2)
    tl.store(data + entry * HEAD_DIM + HEAD_DIM // 2 + pair, high, pair < HEAD_DIM // 2)


@triton.jit
def append(
    qkv: tl.tensor,
    norm_q: tl.tensor,
    norm_k: tl.tensor,
    eps: tl.tensor,
    rotary: tl.tensor,
    cache: tl.tuple,
    starts: tl.tensor,
    positions: tl.tensor,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    IS_8_BIT: tl.constexpr,
) -> None:
    """Norms and rotates a query head in place, or a key head into the cache, or stores a value head."""
    keys, values, key_scales, value_scales = cache
    branch = tl.program_id(0)
    head = tl.program_id(1)
    pair = tl.arange(0, HALF)
    inside = pair < HEAD_DIM // 2
    position = tl.load(positions + branch)
    entry = (tl.load(starts + branch) + position) * KEY_HEADS + head % KEY_HEADS
    source = qkv + (branch * (HEADS + 2 * KEY_HEADS) + head) * HEAD_DIM + pair
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HEAD_DIM // 2, inside, 0.0).to(tl.float32)
    if head >= HEADS + KEY_HEADS:
        _store(values, value_scales, entry, low, high, HEAD_DIM, IS_8_BIT)
    else:
        norm = norm_q
        if head >= HEADS:
            norm = norm_k
        scale = tl.rsqrt(tl.sum(low * low + high * high) / HEAD_DIM + eps)
        first = low * scale * tl.load(norm + pair, inside, 0.0).to(tl.float32)
        second = high * scale * tl.load(norm + HEAD_DIM // 2 + pair, inside, 0.0).to(tl.float32)
        rope = rotary + position * HEAD_DIM + pair * 2
        cos = tl.load(rope, inside, 0.0)
        sin = tl.load(rope + 1, inside, 0.0)
        low = first * cos - second * sin
        high = first * sin + second * cos
        if head >= HEADS:
            _store(keys, key_scales, entry, low, high, HEAD_DIM, IS_8_BIT)
        else:
            tl.store(source, low, inside)
            tl.store(source + HEAD_DIM // 2, high, inside)


@triton.jit
def attend_part(
    qkv: tl.tensor,
    cache: tl.tuple,
    starts: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    softmax_scale: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    IS_8_BIT: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One key head's queries against every `SPLITS`th tile of keys: their result, and the log of its weight."""
    keys, values, key_scales, value_scales = cache
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    key_head = tl.program_id(0)
    split = tl.program_id(1)
    branch = tl.program_id(2)
    query = tl.arange(0, QUERIES)
    column = tl.arange(0, COLUMNS)[None, :]
    head = key_head * GROUP + query
    is_real = (query < GROUP)[:, None] & (column < HEAD_DIM)
    q = tl.load(qkv + (branch * (HEADS + 2 * KEY_HEADS) + head[:, None]) * HEAD_DIM + column, is_real, 0.0)
    first_row = tl.load(starts + branch).to(tl.int32)
    length = tl.load(positions + branch).to(tl.int32) + 1
    largest = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, COLUMNS), tl.float32)
    start = split * KEYS
    while start < length:
        token = start + tl.arange(0, KEYS)
        entry = (first_row + token) * KEY_HEADS + key_head
        is_used = token < length
        at = entry[:, None] * HEAD_DIM + column
        inside = is_used[:, None] & (column < HEAD_DIM)
        k = tl.load(keys + at, inside, 0).to(q.dtype)
        v = tl.load(values + at, inside, 0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * softmax_scale
        if IS_8_BIT:
            scores *= tl.load(key_scales + entry, is_used, 0.0)[None, :]
        scores = tl.where(is_used[None, :], scores, -1e30)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares = tl.exp(scores - new_largest[:, None])
        fading = tl.exp(largest - new_largest)
        largest = new_largest
        total = total * fading + tl.sum(shares, 1)
        if IS_8_BIT:
            shares *= tl.load(value_scales + entry, is_used, 0.0)[None, :]
        mixed = tl.dot(shares.to(q.dtype), v, mixed * fading[:, None], input_precision="ieee")
        start += SPLITS * KEYS
    part = (branch * HEADS + head) * SPLITS + split
    total = tl.maximum(total, 1e-30)
    tl.store(parts + part[:, None] * HEAD_DIM + column, mixed / total[:, None], is_real)
    tl.store(weights + part, largest + tl.log(total), query < GROUP)


@triton.jit
def join_parts(
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Averages a head's partial results, weighted by the softmax of their log-sums."""
    head = tl.program_id(0)
    column = tl.arange(0, COLUMNS)
    part = head * SPLITS + tl.arange(0, SPLITS)
    mixed = tl.load(parts + part[:, None] * HEAD_DIM + column[None, :], column[None, :] < HEAD_DIM, 0.0)
    logs = tl.load(weights + part)
    shares = tl.exp(logs - tl.max(logs))
    tl.store(out + head * HEAD_DIM + column, tl.sum(mixed * shares[:, None], 0) / tl.sum(shares), column < HEAD_DIM)
