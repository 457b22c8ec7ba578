"""The planner's promises, on random demands and on the real models' sizes."""

import itertools
import random
from dataclasses import replace

import pytest

import presets
from backends.adapters import MODELS, adapter_for, parse_request
from backends.adapters.wan.variants import VARIANTS
from backends.engine.devices.card import Card
from backends.engine.planning.demand import PhaseDemand, Setup, Source, streamed_blocks
from backends.engine.planning.duration import NEW_PROCESS_SECONDS
from backends.engine.planning.machine import Machine, nominal_machine, this_machine
from backends.engine.planning.options import OFFLOAD_MODES, MemoryOptions
from backends.engine.planning.planner import make_plan
from backends.engine.planning.speeds import Speeds
from backends.engine.planning.work import Work
from backends.engine.progress import Tracker
from backends.engine.vae.estimates import decode_estimate
from backends.jobs.planning import plan_task, plan_with, prepare
from backends.store.home import Home
from backends.units import GIB, MIB
from tests.support.jobs import FIVE_B, I2V, T2V
from tests.support.rehearsals import full_size_task


def random_case(seed):
    rng = random.Random(seed)

    def phase(name):
        size, sweeps = rng.randint(1, 700) * MIB, rng.choice([1, 2, 80])
        blocks = tuple(size + rng.choice([0, size // 7]) for _ in range(rng.choice([0, 1, 2, 3, 40])))
        work = Work(products=10 ** rng.uniform(11, 17))
        setups = tuple(
            Setup(rng.randint(1, 4000) * MIB, {"way": way}, sweeps=sweeps, slowdown=1 + rng.random(), work=work)
            for way in range(3)
        )
        return PhaseDemand(name, setups, blocks, rng.choice([0, 300 * MIB]), Source(sum(blocks)))

    budget, ram = int(rng.uniform(0.5, 40) * GIB), int(rng.uniform(2, 64) * GIB)
    speeds = Speeds.of_class(presets.card_classes()["8gb"])
    machine = Machine("card", rng.random() < 0.8, "bfloat16", budget, ram, ram // 2, speeds, True)
    return [phase(f"phase {number}") for number in range(rng.randint(1, 4))], machine


@pytest.mark.parametrize("seed", range(150))
def test_properties(seed):
    phases, machine = random_case(seed)
    plans = {mode: make_plan(lambda _: phases, machine, mode, "none") for mode in OFFLOAD_MODES}
    auto = plans["auto"]
    assert auto == make_plan(lambda _: phases, machine, "auto", "none")
    assert auto.fits == any(plans[mode].fits for mode in OFFLOAD_MODES[1:])
    roomier = replace(machine, budget_bytes=2 * machine.budget_bytes, ram_bytes=2 * machine.ram_bytes)
    for mode, plan in plans.items():
        if plan.fits:
            assert auto.seconds <= 1.12 * plan.seconds
            assert make_plan(lambda _: phases, roomier, mode, "none").fits
        for demand, phase in zip(phases, plan.phases, strict=True):
            place, sizes = phase.placement, demand.block_bytes
            assert place.resident + place.streamed == len(sizes)
            assert 0 <= place.pinned <= place.in_ram <= place.streamed
            assert place.pinned * min(sizes, default=0) <= machine.pinnable_bytes
            on_card = (place.resident + min(2, place.streamed)) * min(sizes, default=0) + demand.fixed_bytes
            assert phase.vram_bytes >= on_card + min(setup.vram_bytes for setup in demand.setups)
            assert place.streamed == 0 or plan.offload in ("stream", "disk")
            assert place.in_ram == 0 or plan.offload == "stream"
            if plan.fits and machine.is_gpu and place.streamed and demand.setups[0].sweeps > 1:
                assert phase.vram_bytes + 3 * max(sizes) > machine.budget_bytes  # It kept as many blocks as fit.


def test_streamed_blocks_are_spread_evenly():
    for count in range(1, 45):
        for resident in range(count):
            streamed = streamed_blocks(count, resident)
            gaps = {after - before for before, after in itertools.pairwise(streamed)}
            assert len(streamed) == count - resident
            assert max(gaps, default=0) - min(gaps, default=0) <= 1


@pytest.fixture
def plan_for(tmp_path, pictures):
    def plan(model, fields=None, **memory):
        options = MemoryOptions(**{"preset": "8gb"} | memory)
        data = {"model": model} | adapter_for(model).plainest_request(model, pictures["image"])
        task = prepare(parse_request(data | (fields or {}), tmp_path), options, Home(tmp_path))
        return plan_task(task, options, nominal_machine(options)).plan

    return plan


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("preset", presets.card_classes())
def test_every_preset_fits_every_models_default_job(plan_for, preset, model):
    plan = plan_for(model, preset=preset)
    assert plan.fits
    assert plan.quantization == "none"
    assert plan.budget_bytes == presets.card_classes()[preset].budget_gib * GIB


@pytest.mark.parametrize(
    ("model", "size", "quantization", "budget"),
    [
        (T2V, (832, 480, 81), "none", 3),
        (T2V, (1280, 720, 81), "none", 5),
        (FIVE_B, (1280, 704, 121), "none", 2),
        (T2V, (1024, 1024, 1), "auto", 1.5),
    ],
)
def test_the_documented_smallest_budgets(plan_for, model, size, quantization, budget):
    plan = plan_for(
        model, dict(zip(("width", "height", "frames"), size, strict=True)), quantization=quantization, budget_gib=budget
    )
    assert all(phase.vram_bytes <= budget * GIB for phase in plan.phases if phase.name.startswith("denoise"))


def decode_plan(model, width, height, budget_gib, is_fused):
    machine = replace(nominal_machine(MemoryOptions(preset="8gb", budget_gib=budget_gib)), has_fused_kernels=is_fused)
    demand = decode_estimate(VARIANTS[model].vae, {}, 81, height, width, "BF16")
    return make_plan(lambda _: [demand], machine, "stream", "none")


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize(("model", "width", "height"), [(T2V, 832, 480), (T2V, 1280, 720), (FIVE_B, 1280, 704)])
def test_720p_decodes_in_6_gib_with_no_frames_in_ram(model, width, height, is_fused):
    plan = decode_plan(model, width, height, 6, is_fused)
    assert plan.fits
    assert plan.phase("decode").settings["spill_bytes"] == 0


def test_a_phase_that_relies_on_the_cap_is_predicted_to_reach_it():
    machine = nominal_machine(MemoryOptions(preset="8gb", budget_gib=6))
    demand = PhaseDemand("decode", (Setup(6 * GIB, yielding_bytes=GIB),))
    assert make_plan(lambda _: [demand], machine, "stream", "none").vram_bytes == 6 * GIB


def test_a_new_process_shares_its_start_among_the_models_and_makes_the_same_choices(tmp_path):
    task = full_size_task({"model": T2V, "prompt": "-"}, tmp_path, "auto")
    machine = nominal_machine(MemoryOptions(preset="8gb"))
    later, first = (plan_with(task, replace(machine, is_new_process=new), "auto", "auto") for new in (False, True))
    assert len(first.phases) == 4
    for new, old in zip(first.phases, later.phases, strict=True):
        assert new.seconds - old.seconds == pytest.approx(NEW_PROCESS_SECONDS / 4)
        assert replace(new, seconds=old.seconds) == old


def test_a_model_that_comes_back_does_not_start_again():
    phases = [PhaseDemand(name, (Setup(0),), fixed_bytes=GIB, shares=name[0]) for name in ("a1", "b1", "a2")]
    phases.append(PhaseDemand.of_nothing("saving"))
    machine = nominal_machine(MemoryOptions(preset="8gb"))
    later, first = (
        make_plan(lambda _: phases, replace(machine, is_new_process=new), "phase", "none") for new in (False, True)
    )
    added = [new.seconds - old.seconds for new, old in zip(first.phases, later.phases, strict=True)]
    assert added == pytest.approx([NEW_PROCESS_SECONDS / 2] * 2 + [0, 0])


def test_a_picture_waits_for_its_whole_compression():
    machine = nominal_machine(MemoryOptions(preset="24gb"))

    def seconds(is_saved):
        demand = decode_estimate(VARIANTS[FIVE_B].vae, {}, 1, 1024, 1024, "BF16", is_saved)
        return make_plan(lambda _: [demand], machine, "phase", "none").seconds

    assert seconds(True) - seconds(False) == pytest.approx(1024**2 / machine.speeds.pixels)


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize(
    ("model", "height", "budget_gib", "strips"),
    [(T2V, 720, 5.5, 2), (T2V, 720, 4.5, 2), (T2V, 720, 3, 3), (FIVE_B, 704, 4.5, 2), (FIVE_B, 704, 3, 5)],
)
def test_a_720p_decode_takes_strips_before_it_spills(model, height, budget_gib, strips, is_fused):
    settings = decode_plan(model, 1280, height, budget_gib, is_fused).phase("decode").settings
    assert (settings["strips"], settings["spill_bytes"]) == (strips, 0)


def test_strips_do_not_hasten_a_decode_that_waits_for_its_frames_to_be_compressed():
    card = nominal_machine(MemoryOptions(preset="24gb"))
    slow_host = replace(card, speeds=replace(card.speeds, pixels=1e4))
    demand = decode_estimate(VARIANTS[FIVE_B].vae, {}, 81, 704, 1280, "BF16")
    assert "strips" not in make_plan(lambda _: [demand], slow_host, "stream", "none").phase("decode").settings


def test_16_bit_experts_stream_from_disk_in_16_gb_of_ram_and_from_ram_in_64(plan_for):
    assert plan_for(T2V, quantization="none").offload == "disk"
    assert plan_for(T2V, quantization="none", ram_budget_gib=50).offload == "stream"


@pytest.mark.parametrize("shots", [1, 6, 20])
def test_more_shots_are_no_reason_to_copy_weights_into_ram(tmp_path, shots):
    """On a card so fast that pinning is a noticeable share of one shot, and gains nothing."""
    fields = {"model": I2V, "recipe": "lightning", "image": True, "shots": [{"prompt": "-"}] * shots}
    task = full_size_task(fields | {"width": 832, "height": 480}, tmp_path, "auto")
    machine = nominal_machine(MemoryOptions(preset="8gb", ram_budget_gib=80))
    speeds = Speeds(7e14, 6e14, 4e14, 5e13, 3e12, 5e10, cached_reading=2e10, pinning=6e9)
    machine = replace(machine, speeds=speeds, pinnable_bytes=50 * GIB)
    assert plan_with(task, machine, "auto", "none").offload == "disk"


def test_auto_quantizes_only_what_would_crawl_or_not_fit(plan_for):
    folder, image = {"checkpoint": "Wan-AI/Wan2.2-T2V-A14B-Diffusers"}, {"width": 512, "height": 512, "frames": 1}
    assert plan_for(T2V, folder).quantization == "none"
    assert plan_for(T2V, folder | image, ram_budget_gib=60).quantization == "none"
    assert plan_for(T2V, folder | image).quantization != "none"
    assert plan_for(T2V, folder | image, ram_budget_gib=60, budget_gib=1.5).lossy[0] == "transformer weights in int8"


def test_the_budget_starts_from_what_is_free():
    machine = this_machine(Card("cuda:0", "a busy card", 8 * GIB, int(5.5 * GIB), False), MemoryOptions(preset="8gb"))
    assert machine.budget_bytes == 5.5 * GIB
    assert machine.dtype == "float16"
    assert "5.5 GiB, not 7" in machine.notices[0]


def test_time_left_follows_the_pace_seen():
    now = [0.0]
    tracker = Tracker({"denoise": 100.0, "decode": 20.0}, clock=lambda: now[0])
    assert tracker.at("denoise", 0).seconds_left == 120
    now[0] = 500.0  # A slow load, then a resume at half way: neither is the pace.
    assert tracker.at("denoise", 0.5).seconds_left == 70
    now[0] += 30
    assert tracker.at("denoise", 0.6).seconds_left == pytest.approx(180, rel=0.02)


@pytest.mark.parametrize(("denoise", "seconds_left"), [(400.0, 400), (8.0, 2)], ids=["long job", "short job"])
def test_a_brief_phase_sets_the_pace_of_a_short_job_alone(denoise, seconds_left):
    now = [0.0]
    tracker = Tracker({"text": 4.0, "denoise": denoise}, clock=lambda: now[0])
    tracker.at("text", 0.2)
    now[0] += 0.8
    assert tracker.at("text", 1).seconds_left == pytest.approx(seconds_left, rel=0.05)


def test_a_song_without_triton_counts_plain_torchs_launches_for_each_branch(tmp_path):
    """On a card whose memory is so fast that only the launches count."""
    machine = nominal_machine(MemoryOptions(preset="24gb"))
    machine = replace(machine, speeds=replace(machine.speeds, memory=1e15))

    def seconds(is_fused, cfg_scale):
        task = full_size_task({"style": "folk", "lyrics": "la", "cfg_scale": cfg_scale}, tmp_path)
        return plan_with(task, replace(machine, has_fused_kernels=is_fused), "phase", "none").phase("tokens").seconds

    assert seconds(True, 1.5) == pytest.approx(seconds(True, 1), rel=0.1)
    assert 3 * seconds(True, 1) < seconds(False, 1) < 0.75 * seconds(False, 1.5)
