"""In every family, a whole file that cannot run is named as what it is, before any download."""

from pathlib import Path

import pytest
import torch

from backends.errors import BadInput
from tests.support import files
from tests.support.cosmos import rewrite_transformer
from tests.support.samples import FAMILIES, transformer_tensors

OTHERS = {
    "It is FLUX": ["double_blocks.0.img_attn.qkv.weight"],
    "It is HunyuanVideo": ["context_embedder.token_refiner.proj.weight", "single_transformer_blocks.0.proj_out.weight"],
    "It is a LoRA": ["blocks.0.attn1.to_q.lora_A.weight", "blocks.0.attn1.to_q.lora_B.weight"],
}


def refusal(shoehorn, request, field, path):
    with pytest.raises(BadInput) as raised:
        shoehorn.plan(request | {"files": {field: str(path)}})
    assert "Download" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("family", FAMILIES)
def test_another_model_is_named_though_the_rest_is_not_downloaded(shoehorn, samples, tmp_path, family):
    request = samples[family] | {"checkpoint": None}
    for number, (words, names) in enumerate(OTHERS.items()):
        path = files.write_header_only(tmp_path / f"{number}.safetensors", dict.fromkeys(names, (8, 8)))
        for field in ("transformer", "vae"):
            assert words in refusal(shoehorn, request, field, path)
    for other, words in zip(FAMILIES, ("of Wan", "Cosmos 3", "Cosmos Transfer", "YuE2"), strict=True):
        folder = Path(samples[other]["checkpoint"], "" if other == "song" else "transformer")
        assert other == family or words in refusal(shoehorn, request, "transformer", folder).partition("It is ")[2]
    nvfp4 = {"a.weight": torch.zeros(16, 8).byte(), "a.weight_scale": torch.ones(16, 1).to(torch.float8_e4m3fn)}
    path = files.save(tmp_path / "a.safetensors", nvfp4 | {"a.weight_scale_2": torch.tensor(1.0)})
    assert "(nvfp4" in refusal(shoehorn, request, "transformer", path)


def test_cosmos_predict_is_not_an_incomplete_transfer(shoehorn, samples, tmp_path):
    shapes = {name: each.shape for name, each in transformer_tensors(samples["transfer"]).items() if "img" not in name}
    path = files.write_header_only(tmp_path / "a.safetensors", shapes)
    assert "It is Cosmos Predict" in refusal(shoehorn, samples["transfer"], "transformer", path)


@pytest.mark.parametrize("family", ["cosmos", "transfer", "song"])
def test_no_layer_is_left_out_in_silence(shoehorn, samples, tmp_path, family):
    request = samples[family]
    tensors = transformer_tensors(request) | {"camera_encoder.weight": torch.ones(8, 8)}
    path = files.write_header_only(tmp_path / "a.safetensors", {name: each.shape for name, each in tensors.items()})
    assert "cannot run, such as camera_encoder.weight" in refusal(shoehorn, request, "transformer", path)
    if family == "song":
        return
    if family == "transfer":
        request = request | {
            "controls": {"edge": {"checkpoint": f"{request['checkpoint']}/../controlnet/general/edge"}}
        }
    folder = rewrite_transformer(request["checkpoint"], tmp_path / "copy", tensors)
    assert any("camera_encoder.weight" in notice for notice in shoehorn.plan(request | {"checkpoint": folder}).notices)
    assert not any("does not use" in notice for notice in shoehorn.plan(request).notices)
