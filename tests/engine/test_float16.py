"""Cards without bfloat16: each model's residual stream may pass float16's largest value, as trained ones do."""

import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from backends.engine.kernels import headroom
from backends.errors import JobFailed
from tests.support import files
from tests.support.jobs import error
from tests.support.samples import FAMILIES

# The last feed-forward that matters writes 100,000s to the stream. In a gated one, its product is already too large.
LOUD = {
    "wan": {r"^blocks\.1\.ffn\.net\.2\.weight": 2e5},
    "cosmos": {r"layers\.1\.mlp\w*\.(gate|up)_proj": 200},
    "transfer": {r"^(transformer|control)_blocks\.1\.ff\.net\.2\.weight": 10},
    "song": {r"layers\.1\.\w*mlp\.(gate|up)_proj": 200},
}


def with_large_activations(request, family, folder):
    source = Path(request["checkpoint"])
    copy = shutil.copytree(source if family in ("wan", "cosmos") else source.parent, folder)
    for path in copy.rglob("*.safetensors"):
        tensors = files.load(path)
        loud = {
            name: factor for name in tensors for pattern, factor in LOUD[family].items() if re.search(pattern, name)
        }
        if loud:
            save_file(
                {name: tensor * loud[name] if name in loud else tensor.clone() for name, tensor in tensors.items()},
                path,
            )
    return request | {"checkpoint": str(copy if family in ("wan", "cosmos") else copy / source.name)}


@pytest.mark.parametrize("family", FAMILIES)
def test_large_activations_do_not_overflow(shoehorn, samples, tmp_path, monkeypatch, family):
    request = with_large_activations(samples[family], family, tmp_path / "loud")
    if family == "song":
        request |= {"semantic_sampling": {"max_tokens": 8, "temperature": 0}, "abc_sampling": {"temperature": 0}}
    else:
        request |= {"steps": 1} | ({"frames": 1, "image": None, "sound": False} if family == "cosmos" else {})
    assert error(shoehorn.run(request, dtype="float16").latents, shoehorn.run(request).latents) < 0.02
    monkeypatch.setattr(headroom, "FLOAT16_SCALE", 1.0)
    with pytest.raises(JobFailed, match="NaN"):  # The weights are loud enough to show it.
        shoehorn.run(request | {"seed": 99}, dtype="float16")
