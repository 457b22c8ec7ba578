"""Weights in the other 16-bit type are converted on the device, exactly once. With a GPU this runs on it."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support import files
from tests.support.jobs import Shoehorn

FOLDERS_BESIDE = ("controlnet", "YuE2-Vae")


def retyped(checkpoint, folder, rounded_to, saved_as):
    """A copy of the checkpoint, and of the folders that its model finds beside it."""
    for name in (checkpoint.name, *FOLDERS_BESIDE):
        if checkpoint.with_name(name).exists():
            shutil.copytree(checkpoint.with_name(name), folder / name)
    for path in folder.rglob("*.safetensors"):
        files.save(path, {name: each.to(rounded_to).to(saved_as) for name, each in files.load(path).items()})
    return str(folder / checkpoint.name)


@pytest.mark.parametrize(
    ("family", "stored", "dtype"),
    [
        ("wan", torch.float16, "bfloat16"),
        ("wan", torch.bfloat16, "float16"),
        ("cosmos", torch.float16, "bfloat16"),
        ("transfer", torch.float16, "bfloat16"),
        ("song", torch.float16, "bfloat16"),
    ],
)
def test_a_job_equals_one_whose_weights_the_host_converted(samples, tmp_path, family, stored, dtype):
    checkpoint, app = Path(samples[family]["checkpoint"]), Shoehorn(tmp_path / "app", device=None)
    narrow = retyped(checkpoint, tmp_path / "narrow", stored, stored)
    wide = retyped(checkpoint, tmp_path / "wide", stored, torch.float32)

    def latents(folder, seed, **memory):
        request = samples[family] | {"checkpoint": folder, "seed": seed}
        return app.run(request, dtype=dtype, quantization="none", **memory).latents

    # The second job of the last mode finds the weights still on the device.
    jobs = [(1, {"offload": "stream", "tight_phase": "*"}), (2, {"offload": "none"}), (3, {"offload": "none"})]
    found, expected = ([latents(folder, seed, **memory) for seed, memory in jobs] for folder in (narrow, wide))
    app.runner.engine.close()
    assert list(map(torch.equal, found, expected)) == [True] * len(jobs)
