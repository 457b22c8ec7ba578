"""Both sets of decoding kernels, and the sampler, against independent arithmetic."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from backends.engine.decoding.cache import Cursor, KeyValueCache
from backends.engine.decoding.sampler import Rules, Sampler
from backends.engine.kernels.decode_step.plain import TokenKernels
from backends.engine.kernels.dequant.packed import Packed
from backends.engine.kernels.plain import Kernels
from backends.engine.weights.quantize import NF4_CODEBOOK
from tests.support.jobs import error
from tests.support.kernels import require_triton

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# Triton's interpreter has no 16-bit arithmetic to speak of.
TOLERANCES = {torch.float32: 1e-5} | ({torch.bfloat16: 0.02} if ON_GPU else {})


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    if request.param == "torch":
        return TokenKernels(Kernels(), ON_GPU)
    require_triton()
    from backends.engine.kernels.decode_step.fused import FusedTokenKernels

    return FusedTokenKernels(Kernels(), ON_GPU)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def matrix_of(kind, rows, columns, dtype):
    values, scale, codebook = normal(rows, columns), None, None
    if kind == "NF4":
        codes, codebook = (values * 1000).long().flatten() % 16, torch.tensor(NF4_CODEBOOK, device=DEVICE)
        data, scale = (codes[0::2] * 16 + codes[1::2]).to(torch.uint8), normal(rows * columns // 64)
        values = (codebook[codes] * scale.repeat_interleave(64)).view(rows, columns)
    elif kind == "plain":
        data = values = values.to(dtype)
    else:
        data, scale = (values**3 * 1.5).to(torch.int8 if kind == "I8" else torch.float8_e4m3fn), normal(rows)
        values = data.float() * scale[:, None]
    return Packed(rows, columns, kind, data, scale, codebook, values.to), values.double()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", ["plain", "I8", "F8_E4M3", "NF4"])
@pytest.mark.parametrize("branches", [1, 2])
def test_products(kernels, kind, branches, dtype):
    x, norm = normal(branches, 192, dtype=dtype), (normal(192, dtype=dtype), 0.1)
    matrices, values = zip(*(matrix_of(kind, rows, 192, dtype) for rows in (8, 4, 7)), strict=True)
    normed = F.rms_norm(x.double(), (192,), norm[0].double(), 0.1)
    assert error(kernels.project(x, norm, matrices, dtype), normed @ torch.cat(values).T) < TOLERANCES[dtype]
    assert error(kernels.project(x, norm, matrices[2:], torch.float32), normed @ values[2].T) < TOLERANCES[dtype]
    up = replace(matrices[0], rows=7, data=matrices[0].data[: len(matrices[0].data) // 8 * 7])
    up = replace(up, scale=None if up.scale is None else up.scale[: len(up.scale) // 8 * 7], expand=values[0][:7].to)
    expected = F.silu(normed @ values[2].T) * (normed @ values[0][:7].T)
    assert error(kernels.gated(x, norm, matrices[2], up), expected) < TOLERANCES[dtype]
    target = normal(branches, 7, dtype=dtype)
    expected = target + x.double() @ values[2].T
    kernels.add_matvec_(target, x, matrices[2])
    assert error(target, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("is_8_bit", [False, True])
def test_attention_appends_and_sees_only_its_own_branchs_past(kernels, is_8_bit, dtype):
    lengths, width = [2100 if ON_GPU else 1100, 3], 24
    cache = KeyValueCache(1, 2, width, [length + 9 for length in lengths], torch.int8 if is_8_bit else dtype, DEVICE)
    layer, rows = cache.layers[0], sum(lengths) + 18
    layer.write(slice(rows), normal(2, rows, 2 * width, dtype=dtype))
    qkv, weights, angles = normal(2, 10 * width, dtype=dtype), normal(2, width, dtype=dtype), normal(rows, width // 2)
    spans = [slice(start, start + length + 9) for start, length in zip(cache.starts, lengths, strict=True)]
    places = (torch.tensor(values, device=DEVICE) for values in (cache.starts, lengths))
    cursor = Cursor(*places, torch.stack([angles.cos(), angles.sin()], -1), spans)
    found = kernels.attend(qkv.clone(), (weights[0], 1e-6), (weights[1], 1e-6), layer, cursor)

    for branch, (start, length) in enumerate(zip(cache.starts, lengths, strict=True)):
        q, k, v = qkv[branch].double().view(10, width).split([6, 2, 2])
        turn = torch.polar(torch.ones_like(angles[0]), angles[length])
        q, k = (
            torch.complex(*F.rms_norm(heads, (width,), weight.double(), 1e-6).chunk(2, dim=1)) * turn
            for heads, weight in zip((q, k), weights, strict=True)
        )
        q, k = (torch.cat([heads.real, heads.imag], dim=1) for heads in (q, k))
        stored = layer.read(slice(start, start + length + 1), torch.float64).double().view(2, -1, 2, width)
        assert error(stored[:, -1], torch.stack([k, v])) < TOLERANCES[dtype] + 0.01 * is_8_bit
        keys, values = stored.transpose(1, 2).repeat_interleave(3, dim=1)
        expected = ((keys @ q[:, :, None]).mT / width**0.5).softmax(-1) @ values
        assert error(found[branch], expected.flatten()) < TOLERANCES[dtype]


def chances(rules, logits, history):
    """The rules, one token at a time."""
    scores = {}
    for token, score in enumerate(logits):
        if token not in rules.forbidden and (token != rules.end or len(history) >= rules.min_tokens):
            factor = rules.repetition_penalty ** history[-rules.penalty_window :].count(token)
            scores[token] = (score * factor if score < 0 else score / factor) / rules.temperature
    least = sorted(scores.values())[-min(rules.top_k, len(scores))]
    ranked = sorted((token for token in scores if scores[token] >= least), key=lambda token: -scores[token])
    shares = torch.tensor([scores[token] for token in ranked], dtype=torch.float64).softmax(0).tolist()
    kept = {
        token: shares[at]
        for at, token in enumerate(ranked)
        if at < rules.always_kept or sum(shares[:at]) <= rules.top_p
    }
    return torch.tensor([kept.get(token, 0) / sum(kept.values()) for token in range(len(logits))])


@pytest.mark.parametrize("seed", range(12))
def test_the_sampler_draws_what_the_rules_allow_as_often_as_they_say(seed):
    chance = random.Random(seed)
    rules = Rules(
        chance.uniform(0.3, 2), chance.choice([0.31, 0.9, 1]), chance.choice([2, 5, 99]), chance.choice([0.9, 1, 1.3]),
        chance.randint(1, 9), 20, 300, end=0, forbidden=range(3, 5), always_kept=chance.choice([1, 3]),
    )  # fmt: skip
    sampler, history, surplus = Sampler(rules, 12, seed, DEVICE), [], torch.zeros(12)
    for _ in range(rules.max_tokens):
        logits = [chance.randint(-4, 4) + 0.5 for _ in range(12)]  # Coarse, so that there are ties.
        expected = chances(rules, logits, history)
        history.append(int(sampler.choose(torch.tensor([logits], device=DEVICE))))
        assert expected[history[-1]] > 0
        surplus += F.one_hot(torch.tensor(history[-1]), 12) - expected
    assert sampler.tokens(0, 300) == history
    assert surplus.abs().max() < 20  # Four standard deviations.
