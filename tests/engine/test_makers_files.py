"""Each encoding and each kind of adapter gives the weights that the library which wrote it gives."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load

from backends.engine.kernels.plain import Kernels
from backends.engine.streaming.block import Block
from backends.engine.weights.host import fill
from backends.engine.weights.layout import Layout
from backends.engine.weights.lora import apply_lora
from backends.engine.weights.lora_file import read_lora
from backends.engine.weights.reader import open_weights, take_weights
from backends.errors import BadInput, JobFailed
from tests.support import files
from tests.support.jobs import error

with np.load(Path(files.__file__).with_name("makers.npz")) as archive:
    RECORDED = {name: archive[name].tobytes() for name in archive}


def cases(kind):
    return [name.split("/")[1] for name in RECORDED if name.startswith(kind) and name.endswith("/expected")]


def unpack(folder, case):
    """Writes a case's files. Returns the weight file, and the weights that its maker reads from it."""
    own = {name.rpartition("/")[2]: raw for name, raw in RECORDED.items() if name.startswith(f"{case}/")}
    expected = load(own.pop("expected"))
    for name, raw in own.items():
        (folder / name).write_bytes(raw)
    return next(folder / name for name in own if name.endswith(".safetensors")), expected


def values_of(weights, dtype=torch.float32):
    layout = Layout(weights)
    fill(buffer := torch.zeros(layout.nbytes, dtype=torch.uint8), layout, 0)
    return {name: Block(layout, buffer, Kernels()).tensor(name, dtype) for name in weights}


def own_name(module, part):
    return f"{module}.{part}"


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/model.safetensors").write_bytes(RECORDED["base"])
    return open_weights(tmp_path / "base").weights


@pytest.mark.parametrize("case", cases("encoding"))
def test_encodings_whole_and_by_rows(tmp_path, case):
    path, expected = unpack(tmp_path, f"encoding/{case}")
    weights = open_weights(path).weights
    for name, wanted in expected.items():
        found = values_of({"whole": weights[name], "rows": weights[name].rows(1, 2)})
        assert error(found["whole"], wanted) < 1e-6
        assert error(found["rows"], wanted[1:3]) < 1e-6


@pytest.mark.parametrize("case", cases("adapter"))
def test_adapters_at_any_strength_and_by_rows(tmp_path, base, case):
    path, expected = unpack(tmp_path, f"adapter/{case}")
    original = values_of(base)
    assert error(original["first.weight"], expected["first.weight"]) > 0.05
    for strength in (1, -0.5):
        patched, left = apply_lora(base, path, strength, own_name)
        wanted = {name: torch.lerp(original[name], each, strength) for name, each in expected.items()}
        assert left == []
        assert max(error(values_of(patched)[name], each) for name, each in wanted.items()) < 1e-5
        assert error(values_of(patched, torch.bfloat16)["first.weight"], wanted["first.weight"]) < 0.01
    if "columns" not in case:
        rows = values_of({"rows": patched["first.weight"].rows(3, 7)})["rows"]
        assert error(rows, wanted["first.weight"][3:10]) < 1e-5


def test_bitsandbytes_fp4(tmp_path):
    stored, expected = files.as_nf4({"a.weight": torch.randn(16, 64)}, kind="fp4")
    found = values_of(open_weights(Path(files.save(tmp_path / "a.safetensors", stored))).weights)
    assert error(found["a.weight"], expected["a.weight"]) < 1e-5


@pytest.mark.parametrize(("scale_name", "shape"), [("weight_scale_inv", (256, 384)), ("weight_scale", (200, 300))])
def test_fp8_with_a_scale_for_each_block(tmp_path, scale_name, shape):
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scale = 0.5 + torch.rand(2, 3)
    expected = codes.float() * torch.kron(scale, torch.ones(128, 128))[: shape[0], : shape[1]]
    path = files.save(tmp_path / "a.safetensors", {"a.weight": codes, f"a.{scale_name}": scale})
    [weight] = open_weights(Path(path)).weights.values()
    found = values_of({"whole": weight, "rows": weight.rows(120, 20)})
    assert torch.equal(found["whole"], expected)
    assert torch.equal(found["rows"], expected[120:140])


@pytest.mark.parametrize("scale_name", ["weight_scale_inv", "weight_quantizer._scale"])
def test_fp8_with_one_scale_under_another_makers_name(tmp_path, scale_name):
    codes = torch.randn(8, 16).to(torch.float8_e4m3fn)
    tensors = {"a.weight": codes, f"a.{scale_name}": torch.tensor(0.25), "a.input_quantizer._amax": torch.tensor(9.0)}
    weights = open_weights(Path(files.save(tmp_path / "a.safetensors", tensors))).weights
    assert list(weights) == ["a.weight"]
    assert torch.equal(values_of(weights)["a.weight"], codes.float() / 4)


@pytest.mark.parametrize(
    "name", ["a.weight_scale_2", "a.scales", "a.weight_zero_point", "a.weight_quantizer._amax", "a.SCB", "scales.a"]
)
def test_an_unknown_scale_of_a_weight_is_refused(tmp_path, name):
    tensors = {"a.weight": torch.zeros(8, 16).to(torch.float8_e4m3fn), name: torch.tensor(2.0)}
    path = Path(files.save(tmp_path / "a.safetensors", tensors))
    with pytest.raises(BadInput, match=name):
        take_weights(path, open_weights(path).weights, {"a.weight": (8, 16)})


PAIR = {"first.lora_A.weight": torch.ones(4, 24), "first.lora_B.weight": torch.ones(16, 4)}


@pytest.mark.parametrize("name", ["first.scale", "first.lora_mid.weight", "first.alpha_scale", "network_alpha"])
def test_an_unknown_scale_of_a_lora_is_refused(tmp_path, base, name):
    path = Path(files.save(tmp_path / "a.safetensors", PAIR | {name: torch.tensor(2.0)}))
    with pytest.raises(BadInput, match=name):
        apply_lora(base, path, 1, own_name)


def scale_of(base, path):
    return apply_lora(base, Path(path), 1, own_name)[0]["first.weight"].low_ranks[0].scale


def test_the_scale_in_a_diffusers_header_and_an_alpha_that_wins_over_it(tmp_path, base):
    pair = {f"transformer.{name}": tensor for name, tensor in PAIR.items()}
    header = {"lora_adapter_metadata": json.dumps({"transformer.r": 4, "transformer.lora_alpha": 12})}
    assert scale_of(base, files.save(tmp_path / "a.safetensors", pair, header)) == 3
    alpha = {"transformer.first.alpha": torch.tensor(2)}
    assert scale_of(base, files.save(tmp_path / "b.safetensors", pair | alpha, header)) == 0.5


def test_a_config_beside_several_loras_is_not_used_and_that_is_said(tmp_path, base):
    path = files.save(tmp_path / "ink.safetensors", PAIR)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}), "utf-8-sig")
    assert (scale_of(base, path), read_lora(Path(path)).notices) == (2, [])
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 16}))
    assert scale_of(base, path) == 4
    files.save(tmp_path / "other.safetensors", PAIR)
    [notice] = read_lora(Path(path)).notices
    assert (scale_of(base, path), "adapter_config.json is not used for ink" in notice) == (1, True)


@pytest.mark.parametrize("config", [{"lora_alpha": "big"}, {"r": 4, "alpha_pattern": {"(a+)+": 2}}])
def test_a_config_that_gives_no_clear_scale_is_refused(tmp_path, base, config):
    path = files.save(tmp_path / "a.safetensors", PAIR, {"lora_adapter_metadata": json.dumps(config)})
    with pytest.raises(BadInput, match=r"a\.safetensors gives a scale"):
        scale_of(base, path)


def test_a_file_that_is_replaced_after_its_header_was_read_is_named(tmp_path):
    tensors = {"a.weight": torch.randn(8, 16)}
    path = Path(files.save(tmp_path / "a.safetensors", tensors))
    weights = open_weights(path).weights
    os.replace(files.save(tmp_path / "b.safetensors", tensors, {"note": "a longer header"}), path)
    with pytest.raises(JobFailed, match=r"a\.safetensors changed"):
        values_of(weights)
    with pytest.raises(JobFailed, match=r"a\.safetensors changed"):
        replace(weights["a.weight"].data, shape=(1,)).read_bytes()
    assert torch.equal(values_of(open_weights(path).weights)["a.weight"], tensors["a.weight"])
