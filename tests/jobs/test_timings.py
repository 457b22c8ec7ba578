"""A plan's time follows the machine's calibration and its past jobs, and its choices do not follow what is warm."""

import json
import math
import os
import random
from dataclasses import asdict, replace

import pytest

from backends.adapters import parse_request
from backends.engine.calibration import measure_speeds
from backends.engine.planning.compiling import FIRST_WAIT
from backends.engine.planning.demand import PhaseDemand, Setup, Source
from backends.engine.planning.duration import NEW_PROCESS_SECONDS, corrected
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.planner import GPU_OVERHEAD_BYTES, make_plan
from backends.engine.planning.speeds import Speeds
from backends.engine.planning.work import Work
from backends.engine.weights.page_cache import cached_share
from backends.jobs.planning import machine_to_plan_for, plan_task, prepare
from backends.store.timings import Timings
from backends.units import GIB, duration_range
from ui.wording import plan_text

CARD = nominal_machine(MemoryOptions(preset="24gb"))


def test_a_calibration_measures_every_rate_is_kept_and_leaves_no_file(shoehorn, monkeypatch):
    engine, timings = shoehorn.runner.engine, Timings(shoehorn.home)
    monkeypatch.setattr("backends.engine.calibration.measure_speeds", lambda *both: measure_speeds(*both, side=256))
    assert timings.wants_calibration(CARD)
    timings.calibrate(engine, replace(CARD, dtype="float32"))
    assert timings.wants_calibration(CARD)  # Another number format has other speeds.
    found = Timings(shoehorn.home).applied_to(replace(CARD, dtype="float32"))
    unmeasured = {name for name, rate in asdict(found.speeds).items() if rate == getattr(CARD.speeds, name)}
    assert found.is_calibrated
    assert unmeasured == (set() if hasattr(os, "posix_fadvise") else {"disk_reading"})
    assert timings.newest_applied_to(replace(CARD, name="Arc")).speeds == found.speeds
    assert {path.name for path in shoehorn.home.cache.iterdir()} == {"attention", "timings"}


def test_a_faster_card_is_predicted_faster(shoehorn):
    request = parse_request({"model": "wan22-t2v-a14b", "prompt": "a fox"}, shoehorn.folder)
    task, faster = (
        prepare(request, MemoryOptions(), shoehorn.home),
        Speeds(*(2 * rate for rate in vars(CARD.speeds).values())),
    )
    slow, fast = (plan_task(task, MemoryOptions(), each).plan.seconds for each in (CARD, replace(CARD, speeds=faster)))
    assert fast == pytest.approx(slow / 2, rel=0.01)


def test_a_calibration_goes_on_where_no_process_can_be_started(shoehorn, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.executable", str(tmp_path / "gone"))
    speeds = measure_speeds(shoehorn.runner.engine, "float32", side=256)
    assert speeds.cold_slowdown == 1
    assert speeds.launches != CARD.speeds.launches


def test_a_released_calibration_opens_with_the_usual_host(shoehorn):
    timings = Timings(shoehorn.home)
    timings.learn(CARD, parse_request({"model": "starter", "prompt": "a"}, shoehorn.folder), {}, {})
    [path] = (shoehorn.home.cache / "timings").iterdir()
    released = {name: 3 * rate for name, rate in vars(CARD.speeds).items() if name != "process_starts"}
    path.write_text(json.dumps({"version": 1, "speeds": released}))
    found = timings.applied_to(CARD)
    assert (found.is_calibrated, found.speeds, found.speeds.cold_slowdown) == (True, Speeds(**released), 1)


@pytest.mark.parametrize(("slower", "counted"), [(1.4, 1.4), (0.8, 0.8), (20, 2), (0.05, 0.5)])
def test_starting_and_compiling_follow_how_fast_the_host_starts_a_process(slower, counted):
    phases = [PhaseDemand("a", (Setup(0),), fixed_bytes=GIB, rehearse=print, start_seconds=0.3)]

    def seconds(process_starts):
        speeds = replace(CARD.speeds, process_starts=process_starts)
        machine = replace(CARD, speeds=speeds, has_fused_kernels=True, compiled=frozenset(), is_new_process=True)
        return make_plan(lambda _: phases, machine, "phase", "none").seconds

    usual = 0.3 + NEW_PROCESS_SECONDS + sum(FIRST_WAIT)
    assert seconds(CARD.speeds.process_starts) == pytest.approx(usual)
    assert seconds(CARD.speeds.process_starts / slower) == pytest.approx(usual * counted)


def test_past_jobs_correct_the_next_plan_unless_their_record_is_damaged(shoehorn, ask):
    options = MemoryOptions(device="cpu")
    result = shoehorn.run(ask()).result
    [path] = (shoehorn.home.cache / "timings").iterdir()
    record = json.loads(path.read_text())
    [[counted, took]] = record["past"]["wan22-ti2v-5b denoise"]
    assert (record["version"], took) == (1, pytest.approx(result["seconds"]["denoise"], abs=1e-3))

    def predicted():
        task = prepare(parse_request(ask(), shoehorn.folder), options, shoehorn.home)
        return plan_task(task, options, machine_to_plan_for(options, shoehorn.home)).plan.phase("denoise").seconds

    path.write_text(json.dumps(record | {"past": {"wan22-ti2v-5b denoise": [[counted, 3 * counted]] * 6}}))
    assert predicted() == pytest.approx(3 * counted, rel=0.05)
    for damaged in ("{", json.dumps(record | {"version": 2}), json.dumps(record | {"past": {"a": [[0, 1]]}})):
        path.write_text(damaged)
        assert predicted() == pytest.approx(counted)


@pytest.mark.parametrize(
    ("is_fused", "seconds", "learnt"), [(True, 20, [0, 1]), (True, 600, [1, 2]), (False, 20, [1, 2])]
)
def test_a_first_run_teaches_nothing_if_compiling_may_be_much_of_it(shoehorn, ask, is_fused, seconds, learnt):
    timings, card = Timings(shoehorn.home), replace(CARD, has_fused_kernels=is_fused)
    for speed, name in (("exact", "wan22-ti2v-5b denoise"), ("fast", "wan22-ti2v-5b denoise fast")):
        job = shoehorn.plan(ask(speed=speed))
        for count in learnt:
            timings.learn(card, job.task.request, job.counted_seconds, {"denoise": seconds})
            assert len(timings.applied_to(card).past[name]) == count


def test_a_correction_stays_within_what_was_seen_and_a_short_job_hardly_moves_a_long_one():
    assert corrected(3600, [(2, 6)]) == pytest.approx(3600, rel=0.01)
    rng = random.Random(0)
    for _ in range(200):
        ratios = [math.exp(rng.uniform(-2, 2)) for _ in range(rng.randrange(6))]
        past = [(counted := 10 ** rng.uniform(-1, 4), counted * ratio) for ratio in ratios]
        seconds = 10 ** rng.uniform(-1, 4)
        assert min([1, *ratios]) <= corrected(seconds, past) / seconds <= max([1, *ratios])


def test_with_no_offloading_a_phase_counts_the_weights_that_it_will_find():
    setups = (Setup(0, sweeps=2, work=Work(products=1e12)),)
    phases = [PhaseDemand(name, setups, (GIB, GIB), source=Source(2 * GIB)) for name in "abc"]

    def plan(held, demands=phases):
        return make_plan(lambda _: demands, replace(CARD, held=held), "none", "none")

    def weights_gib(*arguments):
        return [(phase.vram_bytes - GPU_OVERHEAD_BYTES[CARD.is_lean]) / GIB for phase in plan(*arguments).phases]

    assert weights_gib(frozenset()) == [2, 4, 6]
    assert weights_gib(frozenset({("c", "none")})) == [4, 6, 6]
    assert weights_gib(frozenset({("c", "int8")})) == [2, 4, 6]
    assert weights_gib(None) == [6, 6, 6]
    assert weights_gib(frozenset(), [phases[0], *(replace(phase, rounds=2) for phase in phases[1:])]) == [2, 6, 6]
    cold, warm = plan(frozenset()), plan(frozenset((name, "none") for name in "abc"))
    assert cold.seconds - warm.seconds == pytest.approx(6 * GIB / CARD.speeds.disk_reading, rel=0.02)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="only Linux says what it has cached")
def test_cached_files_shorten_the_time_and_change_no_choice(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(1 << 20))
    assert (cached_share([path]), cached_share([tmp_path / "gone"])) == (1, 0)
    setups = tuple(
        Setup(size * GIB, {"way": size}, sweeps=4, slowdown=1 + 1 / size, work=Work(1e14)) for size in (1, 9)
    )
    cold, warm = (
        make_plan(
            lambda _, file=file: [PhaseDemand("a", setups, (GIB,) * 30, source=Source(30 * GIB, 0, frozenset([file])))],
            replace(CARD, is_calibrated=True),
            "auto",
            "none",
        )
        for file in (tmp_path / "gone", path)
    )
    assert warm.seconds < 0.8 * cold.seconds
    assert replace(warm.phases[0], seconds=0) == replace(cold.phases[0], seconds=0)


def test_past_jobs_do_not_skew_how_much_slower_streaming_is_said_to_be(shoehorn):
    options = MemoryOptions(preset="6gb", quantization="none", offload="stream", budget_gib=3)
    task, machine = (
        prepare(parse_request({"style": "folk", "lyrics": "la"}, shoehorn.folder), options, shoehorn.home),
        nominal_machine(options),
    )
    first = plan_task(task, options, machine)
    past = {f"yue2-3b {name}": [(seconds, 3 * seconds)] for name, seconds in first.counted_seconds.items()}
    later = plan_task(task, options, replace(machine, past=past))
    assert later.plan.seconds > 2 * first.plan.seconds
    assert "times as long" in first.notices[-1]
    assert later.notices == first.notices


def test_a_fast_card_offloads_a_song_rather_than_stop_for_each_tokens_row(shoehorn):
    """Under 7 GiB the score's token table does not fit beside both halves of the model."""
    options, lengths = MemoryOptions(preset="8gb", budget_gib=7), {"abc": 1500, "semantic": 4500}
    config = {stage: {"max_tokens": count} for stage, count in lengths.items()}
    task = shoehorn.plan({"model": "yue2-3b", "style": "folk", "lyrics": "la", "config": config}).task
    card = nominal_machine(options)
    fast = replace(card, speeds=Speeds(**{name: 30 * rate for name, rate in vars(card.speeds).items()}))
    plans = [plan_task(task, replace(options, offload=mode), fast).plan for mode in ("none", "auto")]
    assert [plan.phase("score").settings["table_on_card"] for plan in plans] == [0, 1]
    assert plans[0].phase("score").seconds - plans[1].phase("score").seconds == pytest.approx(1500 * 7.5e-4, rel=0.02)


def test_a_draft_has_a_range_until_this_machine_has_timed_that_model(shoehorn):
    timings = Timings(shoehorn.home)

    def planned(model, speed="draft"):
        request = parse_request({"model": model, "prompt": "a fox", "speed": speed}, shoehorn.folder)
        return plan_task(prepare(request, MemoryOptions(), shoehorn.home), MemoryOptions(), timings.applied_to(CARD))

    first = planned("wan22-t2v-a14b")
    least, most = first.to_json()["seconds_range"]
    assert least < 0.9 * most
    assert duration_range(least, most) in plan_text(first)
    assert planned("wan22-t2v-a14b", "fastest").plan.seconds_range is None
    took = {name: 0.7 * seconds for name, seconds in first.counted_seconds.items()}
    timings.learn(CARD, first.task.request, first.counted_seconds, took)
    second = planned("wan22-t2v-a14b").plan
    assert (second.seconds_range, second.seconds) == (None, pytest.approx(0.7 * most, rel=0.1))
    assert planned("wan22-ti2v-5b").plan.seconds_range
