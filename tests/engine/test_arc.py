"""Every family through `Accelerator` on a stand-in for an Arc under Windows: no float64, no fused attention."""

from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from backends.adapters import adapter_for, parse_request
from backends.engine import autotune, calibration
from backends.engine.devices.card import MARGIN_BYTES
from backends.engine.devices.device import BLIND_RESERVE_BYTES, open_device
from backends.engine.kernels.attention import sdpa
from backends.engine.planning.demand import RING_SLABS
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.streaming.uploader import Uploader
from backends.jobs import runner
from backends.jobs.planning import plan_task, prepare
from backends.jobs.replanning import PLACING_SETTINGS
from backends.store.home import Home
from backends.store.timings import Timings
from backends.units import GIB, MIB
from tests.support import files
from tests.support.arc import CPU, Arc
from tests.support.checkpoints import tiny_transformer
from tests.support.cosmos import COSMOS
from tests.support.jobs import FIVE_B, I2V, Recorder, Shoehorn, error
from tests.support.samples import FAMILIES
from tests.support.transfer import TRANSFER
from tests.support.yue2 import YUE2


@pytest.fixture
def arc():
    with Arc().installed() as card:
        yield card


@pytest.fixture
def on_arc(arc, tmp_path, monkeypatch):
    # Both are made for a GPU's speed. They have a test of their own.
    monkeypatch.setattr(Timings, "wants_calibration", lambda *_: False)
    monkeypatch.setattr("backends.engine.runtime.fastest_backend", lambda *_: sdpa.SLICED)
    app = Shoehorn(tmp_path / "arc", None)
    yield app
    app.runner.engine.close()


def test_the_stand_in_enforces_an_arcs_limits(arc):
    x = torch.ones(4, device=open_device().torch)
    for wrong, words in (
        (x.double, "fp64"), (lambda: x + torch.ones(4), "same device"), (x.numpy, "numpy"),
        (lambda: x.new_empty(GIB), "out of memory"), (torch.cuda.is_available, "torch.cuda"),
    ):  # fmt: skip
        with pytest.raises(Exception, match=words):
            wrong()
    assert (str(x.device), arc.reserved_bytes) == ("xpu:0", 16)


@pytest.fixture
def expected(unbroken, family):
    """Ask for it before the stand-in."""
    return unbroken(family).latents


@pytest.mark.parametrize(("family", "may_pin"), list(zip(FAMILIES, (True, False, True, False), strict=True)))
def test_a_job_equals_the_cpus(samples, expected, arc, on_arc, family, may_pin):
    arc.may_pin = may_pin
    job = on_arc.run(samples[family], dtype="float32", offload="stream", tight_phase="*")
    assert "Arc" in job.result["plan"]["device"]
    assert error(job.latents, expected) < 1e-3
    assert (arc.reserved_bytes, arc.limit_bytes) == (0, arc.total_bytes)


def test_the_estimators_and_quantizing_in_the_cards_own_number_format(samples, estimators, arc, on_arc):
    controls = {"depth": {}, "seg": {"prompt": "car"}}
    request = samples["transfer"] | {"controls": controls, "estimators": estimators, "style_frame": 0}
    job = on_arc.run(request | {"max_frames": 2, "steps": 1, "guidance": 0}, quantization="nf4")
    assert {"depth", "detect", "track", "style", "quantize"} < job.result["seconds"].keys()
    assert job.result["plan"]["dtype"] == "bfloat16"


def test_calibrating_and_choosing_an_attention_backend(arc, tmp_path, monkeypatch):
    app, generator = Shoehorn(tmp_path, None), torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator(CPU))  # No mode sees its constructor.
    monkeypatch.setattr(calibration.measure_speeds, "__defaults__", (128,))
    assert app.runner.machine(MemoryOptions()).is_calibrated
    assert app.runner.engine.attention_backend(torch.bfloat16, 128) == sdpa.SLICED
    app.runner.engine.close()


def test_the_trial_and_int8_products(samples, unbroken, request, monkeypatch):
    expected, generator = unbroken("wan").latents, torch.Generator
    monkeypatch.setenv("SHOEHORN_PRODUCTS", "int8")
    monkeypatch.setattr(autotune.autotune_kernels, "__defaults__", (64,))
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator(CPU))
    job = request.getfixturevalue("on_arc").run(samples["wan"] | {"speed": "fastest"}, dtype="float32")
    assert job.result["lossy"] == ["matrix products in int8"]
    assert 1e-5 < error(job.latents, expected) < 0.05


def test_sparse_attention_equals_the_cpus(shoehorn, request, monkeypatch):
    monkeypatch.setenv("SHOEHORN_DRAFT_BLOCK", "8")
    monkeypatch.setenv("SHOEHORN_DRAFT_SHARE", "0.5")
    monkeypatch.setenv("SHOEHORN_PRODUCTS", "none")
    fields = {"model": "starter", "prompt": "a red circle", "steps": 1, "guidance": 1, "seed": 1, "speed": "draft"}
    expected, generator = shoehorn.run(fields).latents, torch.Generator
    monkeypatch.setattr(autotune.autotune_kernels, "__defaults__", (64,))
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator(CPU))
    job = request.getfixturevalue("on_arc").run(fields, dtype="float32")
    assert job.result["plan"]["attention"]["denoise"] == "plain sparse"
    assert error(job.latents, expected) < 1e-3


@pytest.mark.parametrize("answer", [RuntimeError("The device doesn't support querying the free memory."), 10 * GIB, 0])
def test_a_free_memory_figure_that_fails_or_lies_gives_a_cautious_budget(arc, answer):
    arc.others_bytes = 4 * GIB + 1
    assert open_device().card().usable_bytes == pytest.approx(6 * GIB - MARGIN_BYTES)
    arc.free_bytes = mock.Mock(side_effect=[answer])
    assert open_device().card().usable_bytes == 10 * GIB - BLIND_RESERVE_BYTES - MARGIN_BYTES


def test_another_program_takes_the_card_and_gives_some_back(arc, on_arc, ask, monkeypatch):
    def take(progress):
        if progress.detail == "step 2 of 3":
            arc.others_bytes = arc.total_bytes
        elif progress.detail.startswith("waiting"):
            arc.others_bytes = arc.total_bytes - GIB

    monkeypatch.setattr(runner.time, "sleep", lambda _: None)
    arc.free_bytes = lambda: max(MIB, arc.total_bytes - arc.others_bytes - arc.reserved_bytes - 1)
    request, listener = ask(steps=3, frames=1, guidance=1), Recorder(take)
    job = on_arc.run(request, listener, dtype="float32", offload="none", budget_gib=7)
    assert (job.result["plan"]["offload"], job.result["plan"]["budget_gib"]) == ("stream", 0.75)
    assert "Resumed after step 1 of 3." in job.result["warnings"]
    assert len(listener.previews) == 3
    assert torch.equal(job.latents, on_arc.run(request, dtype="float32").latents)


def test_gguf_weights_reach_the_card_only_through_the_ring(arc, on_arc, ask, tmp_path):
    def look(progress):
        if progress.detail == "step 2 of 2" and not mapped:
            mapped.update(each.path for each in psutil.Process().memory_maps())

    path, engine, mapped = tmp_path / "model.gguf", on_arc.runner.engine, set()
    files.write_quantized_gguf(path, tiny_transformer(FIVE_B, 1).state_dict(), ["Q4_K", "Q6_K", "Q8_0"])
    engine.uploader = Uploader(engine.device, slab_bytes=1 << 16)
    request = ask(files={"transformer": str(path)}, steps=2, frames=1, guidance=1)
    on_arc.run(request, Recorder(look), offload="disk")
    assert 0 < sum(nbytes for _, nbytes in arc.weight_sources) <= RING_SLABS << 16 < path.stat().st_size / 3
    assert mapped
    assert str(path) not in mapped


@pytest.mark.parametrize("model", [FIVE_B, I2V, COSMOS, TRANSFER, YUE2])
def test_no_tensor_of_a_full_size_job_reaches_4_gib(tmp_path, pictures, model):
    """On a 16 GB card. A tensor either is in a phase's smallest setup, or is part of what a larger chunk adds."""
    fields = adapter_for(model).plainest_request(model, Path(pictures["image"])) | {"model": model}
    fields |= (
        {} if model == YUE2 else {"width": 1280, "height": 704, "chunk_frames" if model == TRANSFER else "frames": 121}
    )
    options = MemoryOptions(preset="arc", budget_gib=15, quantization="none")
    task = prepare(parse_request(fields, tmp_path), options, Home(tmp_path))
    plan = plan_task(task, options, nominal_machine(options)).plan
    for demand in task.demands("none", plan.dtype):
        sizes = {name: size for name, size in plan.phase(demand.name).settings.items() if name not in PLACING_SETTINGS}
        chosen = min(setup.vram_bytes for setup in demand.setups if sizes.items() <= setup.settings.items())
        least = min(setup.vram_bytes for setup in demand.setups)
        others = (
            demand.fixed_bytes,
            demand.prelude_bytes,
            *demand.block_bytes,
            *(setup.exact_bytes for setup in demand.setups),
        )
        assert max(least, 1.1 * (chosen - least), *others) < 4 * GIB, demand.name
