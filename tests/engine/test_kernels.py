"""Both sets of kernels against independent arithmetic. Without a GPU, Triton runs in its interpreter."""

import gguf
import pytest
import torch
import torch.nn.functional as F

from backends.engine.kernels import plain
from backends.engine.kernels.attention import sdpa
from backends.engine.weights.quantize import NF4_CODEBOOK
from tests.support.ggml import BLOCKS, random_blocks
from tests.support.kernels import require_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["torch", "triton"])
def kernels(request, monkeypatch):
    if request.param == "torch":
        for operation in ("norm", "dequant"):  # Several slices, the last one short.
            monkeypatch.setattr(f"backends.engine.kernels.{operation}.plain.SLICE_VALUES", 1024)
        return plain.Kernels()
    require_triton()
    from backends.engine.kernels.fused import FusedKernels

    return FusedKernels()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def assert_close(found, expected):
    torch.testing.assert_close(found.double().cpu(), expected.double().cpu(), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("type_name", BLOCKS)
def test_ggml_blocks_expand_as_in_the_gguf_package(kernels, type_name):
    packed = random_blocks(type_name, (5, 768), torch.Generator().manual_seed(0))
    out = torch.full((5, 768), torch.nan, device=DEVICE)
    kernels.expand_ggml(torch.from_numpy(packed).flatten().to(DEVICE), type_name, out)
    expected = torch.from_numpy(gguf.dequantize(packed, gguf.GGMLQuantizationType[type_name]))
    torch.testing.assert_close(out.cpu(), expected, atol=1e-7, rtol=1e-6)
    rounded = torch.empty_like(out, dtype=torch.bfloat16)
    kernels.expand_ggml(torch.from_numpy(packed).flatten().to(DEVICE), type_name, rounded)
    torch.testing.assert_close(rounded.float().cpu(), expected, atol=1e-7, rtol=2**-7)
    assert 0.5 < expected.std() * 768**0.5 < 2


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_every_8_bit_code_expands(kernels, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    data = codes.view(torch.uint8)[codes.float().isfinite()].repeat(3, 5).view(dtype).to(DEVICE)
    scale, out = normal(3), torch.empty(data.shape, device=DEVICE)
    kernels.expand_scaled(data, scale, out)
    assert torch.equal(out, data.float() * scale[:, None])


@pytest.mark.parametrize("count", [64 * 40, 64 * 3 + 16, 70])
def test_nf4_expands_high_half_first(kernels, count):
    codes = torch.randint(0, 16, (count,), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    codebook, absmax = torch.tensor(NF4_CODEBOOK, device=DEVICE), normal(-(-count // 64))
    out = torch.empty(count, device=DEVICE)
    kernels.expand_nf4((codes[0::2] * 16 + codes[1::2]).to(torch.uint8), codebook, absmax, 64, out)
    assert torch.equal(out, codebook[codes] * absmax.repeat_interleave(64)[:count])


def test_nested_scales(kernels):
    codes, codebook, groups = (torch.arange(1500, device=DEVICE) * 7).to(torch.uint8), normal(256), normal(6)
    expected = codebook[codes.long()].double() * groups.repeat_interleave(256)[:1500] + 0.25
    assert_close(kernels.nested_scales(codes, codebook, groups, 256, 0.25), expected)


@pytest.mark.parametrize("width", [3, 96, 300])
def test_a_bias_is_added_into_a_band_and_nowhere_else(kernels, width):
    (x, residual), bias, frame = normal(2, 5, 7, width), normal(width), torch.zeros(7, 7, width, device=DEVICE)
    kernels.add_bias(x, bias, residual, frame[1:6])
    assert_close(frame, F.pad(x + bias + residual, (0, 0, 0, 0, 1, 1)))
    expected = x + bias
    assert_close(kernels.add_bias(x, bias, None, x), expected)


@pytest.mark.parametrize("width", [256, 384, 1280])
def test_row_kernels(kernels, width):
    x, update, (scale, shift) = normal(7, width) * 3 + 1, normal(8, width)[:7], normal(2, width)
    exact = x.double()
    centred = exact - exact.mean(1, keepdim=True)
    standard = centred / (centred.square().mean(1, keepdim=True) + 1e-6).sqrt()
    assert_close(kernels.norm_modulate(x, scale, shift, 1e-6), standard * scale + shift)
    assert_close(kernels.add_gated_(x.clone(), update, scale), exact + update * scale)
    assert_close(kernels.gelu_(x.clone()), F.gelu(exact, approximate="tanh"))

    normed = exact / (exact.square().mean(1, keepdim=True) + 1e-6).sqrt() * scale
    assert_close(kernels.rms_silu(x, scale), F.silu(normed))
    assert_close(kernels.rms_silu(x * 0, scale), x * 0)
    assert_close(kernels.rms_rotate_(x.clone(), scale, 1e-6), normed)
    angles = normal(7, 64)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    even, odd = normed.view(7, -1, 64, 2).unbind(-1)
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).view(7, width)
    assert_close(kernels.rms_rotate_(x.clone(), scale, 1e-6, torch.stack([angles.cos(), angles.sin()], -1)), turned)


@pytest.mark.parametrize(("heads", "width"), [(4, 32), (3, 24)])
def test_kernels_of_a_qwen_block(kernels, heads, width):
    x, weight, angles = normal(5, heads * width), normal(width), normal(5, width // 2)
    exact = x.double().view(5, heads, width)
    first, second = (exact / (exact.square().mean(2, keepdim=True) + 1e-6).sqrt() * weight).chunk(2, dim=2)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    turned = torch.cat([first * cos - second * sin, first * sin + second * cos], dim=2).flatten(1)
    assert_close(kernels.head_rotate_(x.clone(), weight, 1e-6, torch.stack([angles.cos(), angles.sin()], -1)), turned)
    assert_close(kernels.head_rotate_(x.clone(), weight, 1e-6), torch.cat([first, second], dim=2).flatten(1))
    assert_close(kernels.silu_gate_(x.clone(), x + 1), F.silu(x.double()) * (x + 1))


def test_sliced_attention_equals_the_whole_score_matrix(monkeypatch):
    monkeypatch.setattr(sdpa, "SCORE_BYTES", 8 * 50 * 7)
    q, k, v = normal(30, 64), normal(50, 64), normal(51, 64)[:50]
    heads = [tensor.double().view(len(tensor), 2, 32).transpose(0, 1) for tensor in (q, k, v)]
    expected = ((heads[0] @ heads[1].mT / 32**0.5).softmax(-1) @ heads[2]).transpose(0, 1).flatten(1)
    assert_close(sdpa.attend(sdpa.SLICED, q, k, v, heads=2), expected)


@pytest.mark.parametrize("backend", [sdpa.SLICED, "flash"])
def test_grouped_attention_pairs_each_query_head_with_its_key_head(backend):
    q, k, v = normal(9, 6 * 32).cpu(), normal(13, 64).cpu(), normal(14, 64)[:13].cpu()
    keys, values = (tensor.view(13, 2, 32).repeat_interleave(3, dim=1).flatten(1) for tensor in (k, v))
    assert_close(sdpa.attend_grouped(backend, q, k, v, 2), sdpa.attend(sdpa.SLICED, q, keys, values, 6))


def test_backends_that_fail_are_passed_over(tmp_path, monkeypatch):
    from backends.engine.devices.device import Device

    assert sdpa.fastest_backend(Device(), torch.float32, 64, tmp_path) == "flash"  # The CPU's only fused one.
    monkeypatch.delitem(sdpa.BACKENDS, "flash")
    assert sdpa.fastest_backend(Device(), torch.float32, 64, tmp_path) == sdpa.SLICED
