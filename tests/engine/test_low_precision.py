"""Matmuls of quantized rows, plain and fused, against float64. Without a GPU, Triton runs in its interpreter."""

import random

import pytest
import torch
import torch.nn.functional as F

from backends.engine.devices.device import open_device
from backends.engine.kernels.low_precision import make_attention, usual_attention
from backends.engine.kernels.matmul import plain
from backends.engine.kernels.matmul.plain import Finish, Matmul, mixing_matrix
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.low_precision import KernelConfig
from tests.support.jobs import error
from tests.support.kernels import require_triton

DEVICE = open_device()
TOLERANCES = {"int8": 0.02, "fp8": 0.06, "fp16": 0.005}
PATHS = ["int8 plain", "fp8 plain", "fp16 plain", "int8 pointers"]
if DEVICE.is_gpu:  # The interpreter rounds to FP8 wrongly, and cannot run the descriptors' loop.
    PATHS += ["fp8 pointers", "int8 descriptors", "fp8 descriptors"]


def make(kind, path):
    if path == "plain":
        return Matmul(kind, Kernels(), DEVICE)
    require_triton()
    from backends.engine.kernels.matmul.fused import TILES, FusedMatmul, Tile

    tile = TILES[path == "pointers"] if DEVICE.is_gpu else Tile(16, 32, 128, 4, 2)
    return FusedMatmul(kind, Kernels(), DEVICE, tile)


@pytest.fixture(params=PATHS)
def products(request, monkeypatch):
    monkeypatch.setattr(plain, "SLICE_VALUES", 2048)  # Several slices, the last one short.
    return make(*request.param.split())


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed)).to(DEVICE.torch)


def product(products, x, weight):
    return products.multiply(
        products.quantize(x), products.quantize(weight), x.new_empty(len(x), len(weight)), Finish()
    )


@pytest.mark.parametrize("kind", TOLERANCES)
def test_plain_steps_in_bfloat16_lose_little_and_keep_a_small_lora(kind):
    products, x, weight = make(kind, "plain"), normal(64, 256).bfloat16(), (normal(96, 256) / 16).bfloat16()
    rounded, (low, up) = (
        (products.quantize(x), products.quantize(weight)),
        (x.new_ones(64, 1), x.new_full((96, 1), 1e-3)),
    )
    bare, updated = (products.multiply(*rounded, x.new_empty(64, 96), Finish(lora=lora)) for lora in (None, (low, up)))
    assert error(bare, x.double() @ weight.double().T) < TOLERANCES[kind] + 0.003
    is_coarse = bare.abs() > 1  # There a step of bfloat16 is eight times the update or more.
    assert 0.7e-3 < (updated.float() - bare.float())[is_coarse].mean() < 1.3e-3


@pytest.mark.parametrize("seed", range(3))
def test_any_shape_and_finish(products, seed):
    chance = random.Random(seed)
    tokens, rows, columns = chance.randint(1, 70), 8 * chance.randint(1, 9) + seed // 2, chance.randint(100, 600)
    x, weight = normal(tokens, columns).half(), (normal(rows, columns, seed=1) / columns**0.5).half()
    x[0] *= 100  # Each row has a scale of its own.
    bias, gate, start = normal(rows).half(), normal(rows, seed=1), normal(tokens, rows).half()
    low, up = normal(tokens, 40).half(), (normal(rows, 40) / 6).half()
    rounded, exact = (products.quantize(x), products.quantize(weight)), x.double() @ weight.double().T
    whole = start + (exact + low.double() @ up.double().T + bias) * gate / 2
    for finish, expected in ((Finish(), exact), (Finish(bias, 0.5, (low, up), gate, adds=True), whole)):
        found = products.multiply(*rounded, start.clone(), finish)
        assert (
            max(error(found[part], expected[part]) for part in (slice(1), slice(1, None))) < TOLERANCES[products.kind]
        )


def test_outlier_channels_do_not_drown_the_others(products):
    """The weights ignore the outliers, so all of the result comes from the channels that they would crush."""
    x, weight = normal(8, 512), normal(32, 512, seed=1)
    x[:, [3, 300]], weight[:, [3, 300]] = 60, 0
    expected, scales = x @ weight.T, x.abs().amax(1, keepdim=True) / 127
    assert error((x / scales).round() * scales @ weight.T, expected) > 0.12
    assert error(product(products, x, weight), expected) < 0.06


def test_a_constant_offset_does_not_become_an_outlier():
    matrix = mixing_matrix()
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(256))
    torch.testing.assert_close((torch.ones(256) @ matrix).abs(), torch.ones(256))


def test_a_row_depends_on_no_other_and_keeps_its_nan(products):
    x, weight = normal(5, 256), normal(16, 256)
    x[1], x[2, 7] = 0, torch.nan
    found = product(products, x, weight)
    torch.testing.assert_close(found[3:], product(products, x[3:], weight))
    assert not found[1].any()
    assert found[2].isnan().all()


@pytest.mark.parametrize("path", ["plain", "pointers"])
def test_the_operation_before_is_done_with_the_rounding(path):
    products, (x, other), (scale, shift) = make("int8", path), 1 + 2 * normal(2, 3, 300), normal(2, 300)
    cases = (
        (products.norm_modulate(x, scale, shift, 0.5), F.layer_norm(x, (300,), scale, shift, 0.5)),
        (products.rms_norm(x, scale, 0.5), F.rms_norm(x, (300,), scale, 0.5)),
        (products.gelu(x.clone(), "tanh"), F.gelu(x, approximate="tanh")),
        (products.gelu(x.clone(), "none"), F.gelu(x)),
        (products.silu_gate(x.clone(), other), F.silu(x) * other),
    )
    for found, values in cases:
        mixed = (F.pad(values, (0, 212)).view(-1, 256) @ mixing_matrix().to(x.device)).view(3, 512)
        torch.testing.assert_close(found.scales, mixed.abs().amax(1) / 127, rtol=1e-5, atol=0)
        assert (found.codes - mixed / found.scales[:, None]).abs().max() < 0.501


@pytest.mark.skipif(not DEVICE.is_gpu, reason="needs a GPU: Triton's interpreter cannot run the kernel's loop")
@pytest.mark.parametrize(("tile", "width", "keys"), [(0, 128, 1000), (1, 32, 1), (2, 64, 128), (3, 128, 333)])
def test_8_bit_attention_with_shared_heads_and_keys_far_from_zero(tile, width, keys):
    query, (key, value) = normal(77, 4 * width).half(), normal(2, keys, 2 * width).half()
    key += 20 * normal(2 * width).half()
    value[:, 5] *= 1000
    over, expected = make_attention(KernelConfig("8-bit", tile)), usual_attention("sliced")(key, value, 2)(query)
    found = over(key, value, 2)(query)
    assert max(error(found[:, part], expected[:, part]) for part in (slice(6), slice(6, width))) < 0.06
    assert error(found, expected) < 0.06
    key[-1, 0] = torch.nan
    assert over(key, value, 2)(query)[:, : 2 * width].isnan().all()
