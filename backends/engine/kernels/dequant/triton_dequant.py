"""Triton kernels that dequantize packed weights in one pass."""

import struct

import triton
import triton.language as tl

from backends.engine.kernels.dequant.ggml import IQ4_LEVELS

# Four levels to a word, so that looking one up reads no memory.
_IQ4_WORDS = struct.unpack("<4i", struct.pack("<16b", *IQ4_LEVELS))
_IQ4_FROM_0 = tl.constexpr(_IQ4_WORDS[0])
_IQ4_FROM_4 = tl.constexpr(_IQ4_WORDS[1])
_IQ4_FROM_8 = tl.constexpr(_IQ4_WORDS[2])
_IQ4_FROM_12 = tl.constexpr(_IQ4_WORDS[3])


@triton.jit
def _byte(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.int32)


@triton.jit
def _half(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _signed(value: tl.tensor) -> tl.tensor:
    return (value ^ 128) - 128


@triton.jit
def _q4_k_scale(block: tl.tensor, index: tl.tensor, at: tl.constexpr) -> tl.tensor:
    """The 6-bit scale (`at` 4) or minimum (`at` 8) of one 32-value group."""
    low = _byte(block + at + index % 4)
    extra = _byte(block + 12 + index % 4) >> (at - 4) & 15
    return tl.where(index < 4, low & 63, extra | low >> 6 << 4).to(tl.float32)


@triton.jit
def _iq4_level(code: tl.tensor) -> tl.tensor:
    lower = tl.where(code < 4, _IQ4_FROM_0, _IQ4_FROM_4)
    upper = tl.where(code < 12, _IQ4_FROM_8, _IQ4_FROM_12)
    return _signed(tl.where(code < 8, lower, upper) >> code % 4 * 8 & 255)


@triton.jit(do_not_specialize=["runs"])
def ggml(
    packed: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    TYPE: tl.constexpr,
    VALUES: tl.constexpr,
    BYTES: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """In every format, a run of 16 values shares its scale and has its codes in 16 adjacent bytes."""
    run = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    worker = tl.arange(0, 16)[None, :]
    source = tl.minimum(run, runs - 1)  # Reading the last run again is cheaper than masking every load.
    block = packed + (source // (VALUES // 16)).to(tl.int64) * BYTES
    index = source % (VALUES // 16)
    pair = index // 2
    within = index % 2 * 16 + worker
    if TYPE == "Q8_0":
        value = _half(block) * _signed(_byte(block + 2 + within))
    elif TYPE == "Q4_0":
        value = _half(block) * ((_byte(block + 2 + worker) >> index * 4 & 15) - 8)
    elif TYPE == "Q4_1":
        value = _half(block) * (_byte(block + 4 + worker) >> index * 4 & 15) + _half(block + 2)
    elif TYPE == "Q5_0":
        high = _byte(block + 2 + within // 8) >> worker % 8 & 1
        value = _half(block) * ((_byte(block + 6 + worker) >> index * 4 & 15 | high << 4) - 16)
    elif TYPE == "Q5_1":
        high = _byte(block + 4 + within // 8) >> worker % 8 & 1
        value = _half(block) * (_byte(block + 8 + worker) >> index * 4 & 15 | high << 4) + _half(block + 2)
    elif TYPE == "IQ4_NL":
        value = _half(block) * _iq4_level(_byte(block + 2 + worker) >> index * 4 & 15)
    elif TYPE == "IQ4_XS":
        scale = _byte(block + 4 + pair // 2) >> pair % 2 * 4 & 15
        scale |= (_byte(block + 2 + pair // 4) >> pair % 4 * 2 & 3) << 4
        code = _byte(block + 8 + pair * 16 + worker) >> index % 2 * 4 & 15
        value = _half(block) * (scale - 32) * _iq4_level(code)
    elif TYPE == "Q2_K":
        code = _byte(block + 16 + pair // 4 * 32 + within) >> pair % 4 * 2 & 3
        both = _byte(block + index)
        value = _half(block + 80) * (both & 15) * code - _half(block + 82) * (both >> 4)
    elif TYPE == "Q3_K":
        code = _byte(block + 32 + pair // 4 * 32 + within) >> pair % 4 * 2 & 3
        code |= (_byte(block + within) >> pair & 1) << 2
        scale = _byte(block + 96 + index % 8) >> index // 8 * 4 & 15
        scale |= (_byte(block + 104 + index % 4) >> index // 4 * 2 & 3) << 4
        value = _half(block + 108) * (scale - 32) * (code - 4)
    elif TYPE == "Q6_K":
        code = _byte(block + pair // 4 * 64 + pair % 2 * 32 + within) >> pair % 4 // 2 * 4 & 15
        code |= (_byte(block + 128 + pair // 4 * 32 + within) >> pair % 4 * 2 & 3) << 4
        value = _half(block + 208) * _signed(_byte(block + 192 + index)) * (code - 32)
    else:
        code = _byte(block + (BYTES - 128) + pair // 2 * 32 + within) >> pair % 2 * 4 & 15
        if TYPE == "Q5_K":
            code |= (_byte(block + 16 + within) >> pair & 1) << 4
        value = _half(block) * _q4_k_scale(block, pair, 4) * code - _half(block + 2) * _q4_k_scale(block, pair, 8)
    tl.store(out + run.to(tl.int64) * 16 + worker, value, run < runs)


@triton.jit
def scaled(
    data: tl.tensor, scale: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, TYPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """FP8 is decoded through its bits, because Triton's own FP8 types need an RTX 40 or later."""
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = row.to(tl.int64) * COLUMNS + column
    bits = tl.load(data + at, column < COLUMNS, 0).to(tl.int32)
    if TYPE == "I8":
        value = _signed(bits).to(tl.float32)
    elif TYPE == "F8_E5M2":
        value = (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        half = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        value = half.to(tl.float32) * 256.0
    tl.store(out + at, value * tl.load(scale + row), column < COLUMNS)


@triton.jit(do_not_specialize=["runs"])
def nf4(
    packed: tl.tensor,
    codebook: tl.tensor,
    absmax: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Looks each 4-bit code up, and scales it by its block's `absmax`."""
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    source = tl.minimum(run, runs - 1)
    codes = _byte(packed + source * 8 + tl.arange(0, 8)[None, :])
    value = tl.reshape(tl.join(tl.load(codebook + (codes >> 4)), tl.load(codebook + (codes & 15))), (RUNS, 16))
    value *= tl.load(absmax + source // (BLOCK_SIZE // 16))
    tl.store(out + run * 16 + tl.arange(0, 16)[None, :], value, run < runs)


@triton.jit
def nested_scales(
    codes: tl.tensor,
    codebook: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    offset: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Decodes the 8-bit `absmax` of double quantization."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    coded = tl.load(codebook + tl.load(codes + at, at < count, 0).to(tl.int32))
    tl.store(out + at, coded * tl.load(groups + at // GROUP, at < count, 0.0) + offset, at < count)
