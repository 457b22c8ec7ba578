"""What only a GPU exercises: streams, pinned memory and the fused kernels in 16 bits."""

import pytest
import torch

from backends.engine.kernels import attention
from tests.support.jobs import FIVE_B, I2V, Shoehorn, error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def on_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    app = Shoehorn(tmp_path / "gpu", "cuda:0")
    yield app
    app.runner.engine.close()


@pytest.mark.parametrize("model", [FIVE_B, I2V])
def test_every_offload_mode_equals_the_cpu(shoehorn, on_gpu, ask, pictures, model):
    request = ask(model, image=pictures["image"])
    expected = shoehorn.run(request)
    assert on_gpu.runner.engine.kernels.name == "triton"
    for offload in ("none", "phase", "stream", "disk"):
        budget = on_gpu.smallest_budget(request, "", offload=offload, dtype="float32")
        job = on_gpu.run(request, offload=offload, dtype="float32", budget_gib=budget, quantization="none")
        assert error(job.latents, expected.latents) < 1e-4
        assert abs(job.frames.astype(int) - expected.frames).max() <= 1


@pytest.mark.parametrize("method", ["fp8", "int8", "nf4"])
def test_quantizing_on_the_gpu_equals_the_cpu(shoehorn, on_gpu, ask, method):
    found, expected = (app.run(ask(), quantization=method, dtype="float32").latents for app in (on_gpu, shoehorn))
    assert error(found, expected) < 5e-3  # A value on the edge between two codes may fall either way.


def test_float16_with_sliced_attention(shoehorn, on_gpu, ask, monkeypatch):
    expected = shoehorn.run(ask()).latents
    monkeypatch.setattr(attention, "BACKENDS", {})
    job = on_gpu.run(ask(), dtype="float16")
    assert set(job.result["plan"]["attention"].values()) == {"sliced"}
    assert error(job.latents, expected) < 0.02
