"""The families without a stock reader for an encoding give from it what they give from its values in float32."""

from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import files
from tests.support.jobs import error


def unrotated_quanto(weight):
    parts, values = files.encode_quanto(weight)
    return parts | {"comfy_quant": files.json_tensor({"format": "int8_tensorwise", "convrot": False})}, values


@pytest.mark.parametrize("family", ["cosmos", "transfer", "song"])
def test_convrot_block_fp8_and_quanto_in_one_file(shoehorn, samples, tmp_path, family):
    request = samples[family] | ({} if family == "song" else {"steps": 1})
    folder = Path(request["checkpoint"], "" if family == "song" else "transformer")
    tensors = {name: each.float() for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    encoders = partial(files.encode_convrot, group=16), partial(files.encode_block_fp8, block=16), unrotated_quanto
    stored, values = files.encoded(tensors, *encoders, multiple=16)
    assert {torch.int8, torch.float8_e4m3fn} <= {tensor.dtype for tensor in stored.values()}
    found, expected = (
        shoehorn.run(request | {"files": {"transformer": files.save(tmp_path / name, each)}}, offload="disk").latents
        for name, each in (("encoded.safetensors", stored), ("values.safetensors", values))
    )
    assert error(found, expected) < 1e-4
