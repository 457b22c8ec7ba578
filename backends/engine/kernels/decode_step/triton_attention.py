"""One token's attention to the cache. Its length is read on the device, so only the rows in use are touched.

`qkv` is [branches, query heads + key heads + value heads, width], and a cache is its keys, values and their scales.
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
    WIDTH: tl.constexpr,
    IS_8_BIT: tl.constexpr,
) -> None:
    pair = tl.arange(0, low.shape[0])
    if IS_8_BIT:
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high))) / 127, 1e-20)
        tl.store(scales + entry, scale)
        low, high = tl.floor(low / scale + 0.5), tl.floor(high / scale + 0.5)
    tl.store(data + entry * WIDTH + pair, low, pair < WIDTH // 2)
    tl.store(data + entry * WIDTH + WIDTH // 2 + pair, high, pair < WIDTH // 2)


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
    WIDTH: tl.constexpr,
    IS_8_BIT: tl.constexpr,
) -> None:
    """Norms and turns a query head in place, or a key head into the cache, or stores a value head."""
    keys, values, key_scales, value_scales = cache
    branch, head, pair = tl.program_id(0), tl.program_id(1), tl.arange(0, HALF)
    inside, position = pair < WIDTH // 2, tl.load(positions + branch)
    entry = (tl.load(starts + branch) + position) * KEY_HEADS + head % KEY_HEADS
    source = qkv + (branch * (HEADS + 2 * KEY_HEADS) + head) * WIDTH + pair
    low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + WIDTH // 2, inside, 0.0).to(tl.float32)
    if head >= HEADS + KEY_HEADS:
        _store(values, value_scales, entry, low, high, WIDTH, IS_8_BIT)
    else:
        norm = norm_q
        if head >= HEADS:
            norm = norm_k
        scale = tl.rsqrt(tl.sum(low * low + high * high) / WIDTH + eps)
        first = low * scale * tl.load(norm + pair, inside, 0.0).to(tl.float32)
        second = high * scale * tl.load(norm + WIDTH // 2 + pair, inside, 0.0).to(tl.float32)
        turn = rotary + position * WIDTH + pair * 2
        cos, sin = tl.load(turn, inside, 0.0), tl.load(turn + 1, inside, 0.0)
        low, high = first * cos - second * sin, first * sin + second * cos
        if head >= HEADS:
            _store(keys, key_scales, entry, low, high, WIDTH, IS_8_BIT)
        else:
            tl.store(source, low, inside)
            tl.store(source + WIDTH // 2, high, inside)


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
    WIDTH: tl.constexpr,
    IS_8_BIT: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One key head's queries against every `SPLITS`th tile of keys: their result, and the log of its weight."""
    keys, values, key_scales, value_scales = cache
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    key_head, split, branch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    query, column = tl.arange(0, QUERIES), tl.arange(0, COLUMNS)[None, :]
    head, is_real = key_head * GROUP + query, (query < GROUP)[:, None] & (column < WIDTH)
    q = tl.load(qkv + (branch * (HEADS + 2 * KEY_HEADS) + head[:, None]) * WIDTH + column, is_real, 0.0)
    first_row, length = tl.load(starts + branch).to(tl.int32), tl.load(positions + branch).to(tl.int32) + 1
    largest, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, COLUMNS), tl.float32)
    start = split * KEYS
    while start < length:
        token = start + tl.arange(0, KEYS)
        entry, is_used = (first_row + token) * KEY_HEADS + key_head, token < length
        at, inside = entry[:, None] * WIDTH + column, is_used[:, None] & (column < WIDTH)
        k, v = tl.load(keys + at, inside, 0).to(q.dtype), tl.load(values + at, inside, 0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * softmax_scale
        if IS_8_BIT:
            scores *= tl.load(key_scales + entry, is_used, 0.0)[None, :]
        scores = tl.where(is_used[None, :], scores, -1e30)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares, fading = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        largest, total = new_largest, total * fading + tl.sum(shares, 1)
        if IS_8_BIT:
            shares *= tl.load(value_scales + entry, is_used, 0.0)[None, :]
        mixed = tl.dot(shares.to(q.dtype), v, mixed * fading[:, None], input_precision="ieee")
        start += SPLITS * KEYS
    part, total = (branch * HEADS + head) * SPLITS + split, tl.maximum(total, 1e-30)
    tl.store(parts + part[:, None] * WIDTH + column, mixed / total[:, None], is_real)
    tl.store(weights + part, largest + tl.log(total), query < GROUP)


@triton.jit
def join_parts(
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, column = tl.program_id(0), tl.arange(0, COLUMNS)
    part = head * SPLITS + tl.arange(0, SPLITS)
    mixed = tl.load(parts + part[:, None] * WIDTH + column[None, :], column[None, :] < WIDTH, 0.0)
    logs = tl.load(weights + part)
    shares = tl.exp(logs - tl.max(logs))
    tl.store(out + head * WIDTH + column, tl.sum(mixed * shares[:, None], 0) / tl.sum(shares), column < WIDTH)
