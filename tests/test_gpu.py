"""What only a GPU exercises: streams, pinned memory and the fused kernels in 16 bits."""

from dataclasses import replace

import pytest
import torch

from backends.adapters.video.clip import Clip
from backends.adapters.wan.variants import VARIANTS
from backends.engine.kernels.attention import sdpa
from backends.engine.kernels.launch import Launch
from backends.engine.planning.options import MemoryOptions
from backends.engine.sampling import solver
from backends.jobs.runner import Runner
from backends.store.home import Home
from benchmarks import passes
from benchmarks.cases import SUITES
from benchmarks.weights import write_transformer
from tests.support.cosmos import COSMOS
from tests.support.jobs import FIVE_B, I2V, SMALL, T2V, Recorder, Shoehorn, error
from tests.support.transfer import moving_blocks, save_frames, transfer_request
from tests.support.yue2 import song_request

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
    monkeypatch.setattr(sdpa, "BACKENDS", {})
    job = on_gpu.run(ask(), dtype="float16")
    assert set(job.result["plan"]["attention"].values()) == {"sliced"}
    assert error(job.latents, expected) < 0.02


def test_a_replayed_cosmos_step_equals_a_streamed_one_and_the_cpu(shoehorn, on_gpu, cosmos, pictures):
    request = SMALL | {"model": COSMOS, "checkpoint": str(cosmos), "guardrail": False, "sound": False}
    request |= {"image": pictures["image"], "steps": 5}
    expected = shoehorn.run(request, quantization="none").latents
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 0.1)):
        memory = {"dtype": dtype, "quantization": "none"}
        replayed = on_gpu.run(request, offload="phase", **memory)
        streamed = on_gpu.run(request, offload="stream", tight_phase="denoise", **memory)
        assert [job.result["plan"]["replayed"] for job in (replayed, streamed)] == [["denoise"], []]
        assert max(error(job.latents, expected) for job in (replayed, streamed)) < tolerance


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_a_song_equals_the_cpus_and_repeats_in_16_bits(shoehorn, yue2, tmp_path, monkeypatch, kernels):
    def song(name, device="cuda:0", most=280, dtype="bfloat16", sampling=None, **memory):
        app = Shoehorn(tmp_path / name, device)
        request = song_request(yue2.folder, cfg_scale=1.5, semantic_sampling={"max_tokens": most} | (sampling or {}))
        job = app.run(request, dtype=dtype, quantization="none", **memory)
        app.runner.engine.close()
        return app.plan(request).task.kept("none", dtype).codes.ids, job

    monkeypatch.setenv("SHOEHORN_KERNELS", kernels)
    exact = {"most": 20, "dtype": "float32", "sampling": {"temperature": 0}}
    (found, job), (expected, on_cpu) = song("exact", **exact), song("cpu", "cpu", **exact)
    assert (job.result["plan"]["kernels"], job.result["plan"]["replayed"]) == (kernels, ["score", "tokens"])
    assert found == expected
    assert error(job.latents, on_cpu.latents) < 1e-4
    assert song("longer", most=600)[0][:280] == song("streamed", offload="disk", tight_phase="*")[0]


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_a_song_that_runs_out_of_memory_goes_on_to_the_same_score(yue2, tmp_path, monkeypatch, kernels):
    """Its cache is saved on another stream while recorded steps run."""

    def fail_once(progress):
        if progress.detail == "304 tokens":
            torch.empty(1 << 40, dtype=torch.uint8, device="cuda")

    def score(name, listener=None):
        app = Shoehorn(tmp_path / name, "cuda:0")
        request = song_request(yue2.folder, stage="plan", abc_sampling={"min_tokens": 600, "max_tokens": 600})
        warnings = app.run(request, listener, quantization="none").result["warnings"]
        app.runner.engine.close()
        return app.plan(request).task.kept("none", "bfloat16").score.ids, warnings

    monkeypatch.setenv("SHOEHORN_KERNELS", kernels)
    monkeypatch.setattr(solver, "SAVE_EVERY_SECONDS", 0)
    found, warnings = score("short", Recorder(fail_once))
    assert "Resumed writing the score." in warnings
    assert found == score("whole")[0]


def test_a_transfer_job_equals_the_cpus(shoehorn, on_gpu, transfer, estimators, pictures, tmp_path):
    video = save_frames(tmp_path / "frames", moving_blocks(14))
    request = transfer_request(transfer, video, controls={"edge": {"mask": video}, "depth": {"video": video}})
    request |= {"estimators": estimators, "style_image": pictures["image"]}
    expected = shoehorn.run(request).latents
    assert error(on_gpu.run(request, dtype="float32", offload="disk", tight_phase="denoise").latents, expected) < 1e-3
    assert error(on_gpu.run(request).latents, expected) < 0.15


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("kind", ["int8", "fp8", "fp16"])
def test_each_kind_of_product_passes_its_trial_and_is_replayed(shoehorn, samples, tmp_path, monkeypatch, kind, kernels):
    request = samples["cosmos"] | {"steps": 2, "guidance": 1}
    expected = shoehorn.run(request).latents
    monkeypatch.setenv("SHOEHORN_KERNELS", kernels)
    monkeypatch.setenv("SHOEHORN_PRODUCTS", kind)
    app = Shoehorn(tmp_path / "gpu", "cuda:0")
    job = app.run(request | {"speed": "fast"}, offload="phase", quantization="none")
    app.runner.engine.close()
    assert (job.result["plan"]["products"], job.result["plan"]["replayed"]) == (kind, ["denoise"])
    assert error(job.latents, expected) < 0.1


def test_the_fastest_speed_stays_near_the_cpus(shoehorn, on_gpu, samples, monkeypatch):
    """Both skip the same passes. Cosmos 3 records its step again where guidance ends."""
    greedy = {"semantic_sampling": {"max_tokens": 8, "temperature": 0}, "abc_sampling": {"temperature": 0}}
    monkeypatch.setenv("SHOEHORN_PRODUCTS", "int8")
    for family, sample in samples.items():
        request = sample | {"speed": "fastest"} | (greedy if family == "song" else {"steps": 12, "guidance": 1.5})
        job = on_gpu.run(request, quantization="none", dtype="float32", offload="phase")
        assert "matrix products in int8" in job.result["lossy"]
        assert error(job.latents, shoehorn.run(request).latents) < 0.1, family


@pytest.fixture(scope="module")
def two_full_blocks(tmp_path_factory):
    """A little narrower than A14B's, or the file would be taken for one that lacks 38 blocks."""
    variant = VARIANTS[T2V]
    shortened = replace(variant, transformer=replace(variant.transformer, hidden_size=4096, layers=2))
    return write_transformer(tmp_path_factory.mktemp("full") / "transformer.safetensors", shortened)


@pytest.mark.parametrize("speed", ["exact", "fastest", "draft"])
def test_a_720p_pass_peaks_just_below_its_plan(two_full_blocks, speed):
    """One more activation would be 0.58 GiB."""
    runner = Runner(Home(two_full_blocks.parent))
    options = MemoryOptions(offload="phase", quantization="none", budget_gib=9)
    row = {}
    with passes.loaded(runner, SUITES["a14b"], two_full_blocks, Clip(1280, 720, 81), speed, options, row) as forward:
        assert forward().isfinite().all()
    runner.engine.close()
    assert row["torch_gib"] <= row["planned_gib"] < row["torch_gib"] + 0.55


def test_a_first_draft_job_compiles_ahead_and_repeats(on_gpu, monkeypatch):
    ahead = []
    compile_ahead = Launch.compile
    monkeypatch.setattr(Launch, "compile", lambda launch: ahead.append(compile_ahead(launch)) or ahead[-1])
    monkeypatch.setenv("SHOEHORN_DRAFT_SHARE", "0.25")
    monkeypatch.setattr("backends.engine.autotune.LEAST_GAIN", 0)  # Another program may be using the card.
    request = {"model": "starter", "prompt": "a red circle", "width": 512, "height": 512, "frames": 33, "steps": 2}
    request |= {"speed": "draft", "format": "png", "seed": 1}
    first = on_gpu.run(request)
    assert "attend_sparsely" in {kernel.name for kernel in ahead}
    assert first.result["plan"]["attention"]["denoise"] == "sparse"
    ahead.clear()
    assert torch.equal(on_gpu.run(request, offload="disk").latents, first.latents)
    assert not ahead
