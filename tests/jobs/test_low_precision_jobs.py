"""Whole jobs with low-precision matmuls, and the autotuner that decides on them."""

import importlib.machinery
import sys
import threading
import types
from dataclasses import replace
from functools import partial
from typing import get_args

import pytest
import torch.nn.functional as F

from backends.adapters.request import Speed
from backends.engine import autotune
from backends.engine.kernels.attention import sage
from backends.engine.kernels.crashes import CrashLog
from backends.engine.kernels.matmul.plain import Matmul
from backends.engine.planning import low_precision
from backends.engine.planning.attention import BACKENDS
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.jobs.planning import plan_task
from backends.store.timings import Timings
from backends.threads import THREADS
from tests.support.jobs import error
from tests.support.samples import FAMILIES
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fast_job_is_near_the_exact_one_and_says_why(shoehorn, samples, unbroken, monkeypatch, family):
    """The samples have too few steps for any to be skipped. The finest kind shows a wrong wiring best."""
    exact = unbroken(family)
    monkeypatch.setenv("SHOEHORN_PRODUCTS", "fp16")
    fast = shoehorn.run(samples[family] | {"speed": "fast"}, offload="phase", tight_phase="*")
    assert 3e-6 < error(fast.latents, exact.latents) < 0.01
    assert set(fast.result["lossy"]) - set(exact.result["lossy"]) == {"matrix products summed in float16"}
    if family == "song":  # Its stages are cached, and the fast latents must not stand in for the exact ones.
        assert error(shoehorn.run(samples[family]).latents, exact.latents) < 1e-6


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_the_other_kinds_from_nf4_weights_in_float16(shoehorn, ask, monkeypatch, kind):
    memory = {"quantization": "nf4", "dtype": "float16"}
    exact = shoehorn.run(ask(steps=1), **memory)
    monkeypatch.setenv("SHOEHORN_PRODUCTS", kind)
    assert 1e-5 < error(shoehorn.run(ask(steps=1, speed="fast"), **memory).latents, exact.latents) < 0.1


@pytest.mark.parametrize(("family", "stage"), [("transfer", "controls"), ("song", "plan")])
def test_a_job_that_stops_before_its_denoiser_names_no_rounding(shoehorn, samples, monkeypatch, family, stage):
    monkeypatch.setenv("SHOEHORN_PRODUCTS", "int8")
    assert "matrix products in int8" in shoehorn.plan(samples[family] | {"speed": "fast"}).plan.lossy
    assert shoehorn.plan(samples[family] | {"speed": "fast", "stage": stage}).plan.lossy == ()


def test_the_plan_counts_the_gain_and_the_memory(shoehorn):
    options = MemoryOptions(preset="24gb", offload="disk", quantization="none", budget_gib=1e-3)
    request = {"model": "wan22-t2v-a14b", "recipe": "lightning", "prompt": "a fox"}
    tasks = (shoehorn.plan(request | {"speed": speed}, quantization="none").task for speed in ("exact", "fast"))
    exact, fast = (plan_task(task, options, nominal_machine(options)).plan for task in tasks)
    assert fast.phase("denoise_low").seconds < 0.9 * exact.phase("denoise_low").seconds
    assert fast.phase("denoise_low").vram_bytes > exact.phase("denoise_low").vram_bytes + 2 * 5120 * 13824
    assert fast.phase("decode") == exact.phase("decode")
    assert set(fast.lossy) - set(exact.lossy) == {"matrix products in 8 bits, if autotuning keeps that"}


def test_a_job_that_fits_only_at_a_slower_speed_says_so(shoehorn, monkeypatch):
    monkeypatch.setattr("backends.engine.planning.machine.wants_triton", lambda: True)  # It only plans.
    options, request = MemoryOptions(preset="24gb", quantization="none"), {"model": "wan22-t2v-a14b", "prompt": "a fox"}
    tasks = {speed: shoehorn.plan(request | {"speed": speed}, quantization="none").task for speed in get_args(Speed)}

    def planned(speed, budget):
        return plan_task(tasks[speed], limited := replace(options, budget_gib=budget), nominal_machine(limited))

    for speed in ("exact", "fast"):
        least = planned(speed, 1e-3).plan.vram_bytes / 2**30 + 1e-6
        assert planned("fastest", least).problem.endswith(f'To run it, set "speed" to "{speed}".')
    assert "speed" not in planned("fastest", 1e-3).problem


def test_an_unknown_kind_is_refused_by_any_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SHOEHORN_PRODUCTS", "int4")
    assert main(parse_arguments(["models", "list", "--home", str(tmp_path)])) == 2
    assert "SHOEHORN_PRODUCTS is 'int4'. Use int8, fp8, fp16 or none" in capsys.readouterr().err


@pytest.fixture
def try_with(shoehorn, monkeypatch):
    """A trial whose clock gives these seconds in turn: the usual product's, each kind's, then attention's."""

    def run(*seconds):
        clock = iter(seconds)
        monkeypatch.setattr(autotune, "seconds_each", lambda _, work, __: (work(), next(clock))[1])
        return autotune.autotune_kernels(shoehorn.runner.engine, "float32", side=128)

    return run


@pytest.fixture
def install_sage(monkeypatch):
    """A stand-in for the package, whose results are so many times the true ones."""

    def install(factor):
        def sageattn(q, k, v, tensor_layout):
            assert tensor_layout == "NHD"
            heads_first = (each.transpose(1, 2) for each in (q, k, v))
            return F.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(1, 2) * factor

        package = types.ModuleType("sageattention")
        package.sageattn, package.__spec__ = sageattn, importlib.machinery.ModuleSpec("sageattention", None)
        monkeypatch.setitem(sys.modules, "sageattention", package)

    return install


def test_the_trial_keeps_the_fastest_kind_that_is_right(try_with, monkeypatch):
    assert try_with(4, 2, 1, 3) == low_precision.LowPrecision(
        low_precision.KernelConfig("fp8", None, 4.0), tried_with="torch"
    )
    sums = Matmul._sums
    monkeypatch.setattr(Matmul, "_sums", lambda self, *both: sums(self, *both) * (1.3 if self.kind == "fp8" else 1))
    found = try_with(4, 2, 1, 3)
    assert found.products.kind == "int8"
    assert found.notices[0].startswith("Not used for matrix products: fp8 gives wrong results here")


def test_kinds_that_are_slow_or_fail_are_dropped_with_a_notice(try_with, monkeypatch):
    def refuse_fp16(self, x, weight):
        if self.kind == "fp16":
            raise RuntimeError("no such kernel\nand much more")
        return x.float() @ weight.float().T

    monkeypatch.setattr(Matmul, "_sums", refuse_fp16)
    found = try_with(4, 4, 8)
    assert found.products is None
    assert found.notices == [
        "Not used for matrix products: int8 gains too little here (1.00 times the usual time); fp8 gains too "
        "little here (2.00 times the usual time); fp16 does not run here (no such kernel)."
    ]
    assert found.at("exact").notices == []


@pytest.mark.parametrize(
    ("factor", "seconds", "notice"), [(1, 1, None), (1, 3, "gains too little"), (0.8, 1, "gives wrong results")]
)
def test_sage_is_kept_only_if_it_is_right_and_faster(try_with, install_sage, monkeypatch, factor, seconds, notice):
    install_sage(factor)
    monkeypatch.setattr(sage, "SAGE_HEADS", 3)  # Several calls, the last one short.
    found = try_with(4, 2, 2, 2, 2, seconds)
    wide, narrow = (low_precision.Roundable(1, 0, width, 1, (1, 1)) for width in (128, 32))
    for speed, phase, is_used in (("fastest", wide, not notice), ("fastest", narrow, False), ("fast", wide, False)):
        assert bool(found.at(speed).within(phase).attention) == is_used
        assert ("attention in 8 bits, by SageAttention" in found.at(speed).lossy([phase])) == is_used
    assert [notice in each for each in found.notices] == [True] * bool(notice)


def test_a_job_attends_through_sage_and_records_no_step(shoehorn, samples, unbroken, install_sage, monkeypatch):
    expected, verdict = (
        unbroken("cosmos").latents,
        low_precision.LowPrecision(attention=low_precision.KernelConfig("sage", gain=2)),
    )
    install_sage(factor=1.001)
    monkeypatch.setattr(low_precision.LowPrecision, "assumed", lambda *_: verdict)
    monkeypatch.setitem(BACKENDS, "sage", replace(BACKENDS["sage"], head_dims=range(129)))
    monkeypatch.setattr(shoehorn.runner.engine.device, "record", lambda work: work)
    job = shoehorn.run(samples["cosmos"] | {"speed": "fastest"}, offload="phase")
    assert (job.result["plan"]["attention"]["denoise"], job.result["plan"]["replayed"]) == ("sage", [])
    assert 1e-4 < error(job.latents, expected) < 0.02


def test_our_kernels_are_compiled_together_and_one_may_fail(shoehorn):
    barrier, compiled = threading.Barrier(min(THREADS, 2), timeout=30), []

    def first_call(pick):
        barrier.wait()
        compiled.append(pick)
        raise RuntimeError("too little shared memory")

    ours = [low_precision.KernelConfig("int8", 0), low_precision.KernelConfig("fp8", 1)]
    contest = types.SimpleNamespace(work=lambda pick: partial(first_call, pick))
    engine = shoehorn.runner.engine
    kinds = {"int8": ours[:1], "fp8": [ours[1], low_precision.KernelConfig("fp8")]}
    with CrashLog(engine.cache, engine.device) as crashes:
        autotune._compile_together(engine.device, contest, kinds, crashes)
    assert set(compiled) == set(ours)


def test_a_verdict_from_when_triton_worked_is_made_anew(shoehorn, monkeypatch):
    runner, options = shoehorn.runner, MemoryOptions()
    fused, plain = (
        low_precision.LowPrecision(low_precision.KernelConfig("int8", 1), tried_with="triton"),
        low_precision.LowPrecision(tried_with="torch"),
    )
    verdicts = iter([fused, plain])
    monkeypatch.setattr(autotune, "autotune_kernels", lambda *_: next(verdicts))
    Timings(shoehorn.home).autotune_kernels(runner.engine, runner.machine(options))
    assert [runner.machine(options, "fast").low_precision for _ in range(2)] == [plain, plain]


def test_a_verdict_is_kept_until_its_conditions_change(shoehorn, monkeypatch):
    card, verdict = (
        nominal_machine(MemoryOptions(preset="12gb")),
        low_precision.LowPrecision(low_precision.KernelConfig("fp8", 2, 1.8), None, "Hm."),
    )
    monkeypatch.setattr(autotune, "autotune_kernels", lambda *_: verdict)
    Timings(shoehorn.home).autotune_kernels(shoehorn.runner.engine, card)
    assert Timings(shoehorn.home).applied_to(card).low_precision == verdict
    assert not Timings(shoehorn.home).applied_to(replace(card, name="another")).low_precision.is_tried
    monkeypatch.setenv("SHOEHORN_PRODUCTS", "int8")
    assert not Timings(shoehorn.home).applied_to(card).low_precision.is_tried
