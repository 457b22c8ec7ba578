"""Which passes are skipped, and that the solver runs just those that the plan counts."""

import random
from types import SimpleNamespace

import pytest
import torch

import presets
from backends.adapters import MODELS
from backends.adapters.request import Request
from backends.adapters.video import passes_of
from backends.adapters.wan.variants import VARIANTS
from backends.adapters.yue2.request import MODEL as SONG
from backends.engine.sampling.passes import Skipping, plan_passes
from backends.engine.sampling.schedule import make_schedule
from backends.engine.sampling.solver import Solver
from backends.errors import Cancelled
from tests.support.jobs import FIVE_B, I2V, T2V

SHIFTS = {T2V: 12.0, "cosmos3-nano": 10.0}


def random_job(chance, most_steps):
    schedule = make_schedule(chance.choice(["euler", "unipc"]), chance.randint(1, most_steps), chance.uniform(0.5, 12))
    boundary = chance.choice([None, chance.random(), 0.999])
    branches = [chance.choice([1, 2, 2]) for _ in schedule.steps_of_experts(boundary)]
    warm_up = [chance.choice([0, chance.random()]) for _ in range(chance.randint(1, 2))]
    ratios = [chance.uniform(0.95, 1.01) for _ in range(chance.randint(1, 50))]
    skipping = Skipping(
        chance.randint(0, 5), warm_up, chance.choice([0, chance.uniform(0, 0.3)]), ratios, chance.uniform(0, 0.5),
        chance.choice([0, chance.random()]),
    )  # fmt: skip
    return schedule, boundary, skipping, plan_passes(schedule, branches, skipping, boundary)


def published(model, speed, steps):
    boundary = VARIANTS[model].boundary if model in VARIANTS else None
    schedule = make_schedule("unipc", steps, SHIFTS.get(model, 5.0))
    return passes_of(Request(model=model, speed=speed), schedule, [2] * (1 + bool(boundary)), boundary)


def test_every_plan_keeps_to_its_settings():
    chance, skipped = random.Random(0), 0
    for _ in range(500):
        schedule, boundary, skipping, passes = random_job(chance, 80)
        counts, steps = passes.of_steps, len(schedule.timesteps)
        assert len(counts) == steps
        assert counts[-1]
        assert bool(passes.lossy()) == (counts != passes.in_full)
        assert bytes(min(skipping.most_in_a_row, steps // 10) + 1) not in bytes(counts)
        for warm_up, own in zip([*skipping.warm_up] * 2, schedule.steps_of_experts(boundary), strict=False):
            for step in own:
                usual = passes.in_full[step] if steps < 10 or schedule.sigmas[step] >= skipping.guided_down_to else 1
                if counts[step]:
                    assert counts[step] == usual
                    continue
                skipped += 1
                assert steps - step > skipping.cool_down * steps - 0.5
                assert step - own.start >= warm_up * len(own) - 0.5
                assert [count for count in counts[own.start : step] if count][-2:] == [usual, usual]
    assert skipped > 2000


@pytest.mark.parametrize("model", [model for model in MODELS if model not in (SONG, "finish")])
def test_each_speed_skips_more_and_none_touches_a_short_schedule(model):
    for steps in (35, 40, 50):
        exact, fast, fastest = (published(model, speed, steps).total for speed in ("exact", "fast", "fastest"))
        assert fastest < fast <= 0.7 * exact
        assert exact == 2 * steps
    assert [published(model, "fastest", steps).total for steps in (1, 4, 8)] == [2, 8, 16]


@pytest.mark.parametrize(("model", "steps"), [(T2V, 40), (I2V, 40), (FIVE_B, 50)])
def test_wan_skips_the_steps_that_magcaches_rule_does(model, steps):
    """The rule as its paper states it, with a product of the ratios, on the schedule that they were measured on."""
    settings, counts = presets.recipe("speed", model, "fast"), published(model, "fast", steps).of_steps
    starts = {T2V: [10, 32], I2V: [17], FIVE_B: [10]}[model]  # After each expert's warm-up.
    expected = []
    for start in starts:
        ratio, error, in_a_row = 1.0, 0.0, 0
        for step in range(start, 26 if (model, start) == (T2V, 10) else steps - 1):
            ratio *= settings["magnitude_ratios"][step]
            error, in_a_row = error + abs(1 - ratio), in_a_row + 1
            if error < 0.06 and in_a_row <= 2:
                expected.append(step)
            else:
                ratio, error, in_a_row = 1.0, 0.0, 0
    assert [step for step, count in enumerate(counts) if not count] == expected


def solve(schedule, boundary, passes, velocity, scratch=None, stop_at=None):
    """Returns the latents, each call's (step, passes, is_last), and each phase's reports."""
    solver, calls, reports = Solver(schedule, torch.linspace(-2, 2, 12), passes), [], []
    if scratch:
        solver.keep_in(scratch)

    def show(_):
        if solver.done == stop_at:
            raise Cancelled

    for steps in schedule.steps_of_experts(boundary):

        def predict(latents, number, report, is_last, is_guided=True, steps=steps):
            calls.append((steps.start + number, 1 + is_guided, is_last))
            report(1.0)
            return [velocity(latents, steps.start + number, branch) for branch in range(1 + is_guided)]

        reports.append([])
        solver.advance(SimpleNamespace(report=lambda done, _: reports[-1].append(done)), steps, predict, 3.0, show)
    return solver.latents, calls, reports


def test_the_solver_runs_what_is_counted_and_resumes_anywhere_to_the_same_bytes(tmp_path):
    def velocity(latents, step, branch):
        return (latents + step / 7 + branch).sin()

    chance = random.Random(1)
    for number in range(40):
        schedule, boundary, _, passes = random_job(chance, 45)
        latents, calls, reports = solve(schedule, boundary, passes, velocity)
        assert [call[:2] for call in calls] == [(step, count) for step, count in enumerate(passes.of_steps) if count]
        assert sum(count for _, count, _ in calls) == passes.facts()["passes"]["run"]
        for steps, done in zip(schedule.steps_of_experts(boundary), reports, strict=True):
            lasts = [is_last for step, _, is_last in calls if step in steps]
            assert not steps or (lasts == [False] * (len(lasts) - 1) + [True] and done == [*sorted(done)[:-1], 1])

        (scratch := tmp_path / str(number)).mkdir()
        stop_at = chance.randint(1, len(passes.of_steps))
        with pytest.raises(Cancelled):
            solve(schedule, boundary, passes, velocity, scratch, stop_at)
        resumed, later, _ = solve(schedule, boundary, passes, velocity, scratch)
        assert torch.equal(resumed, latents)
        assert later == [call for call in calls if call[0] >= stop_at]


def test_a_velocity_on_a_line_is_guessed_right_and_a_constant_one_exactly():
    def velocity(latents, step, _):
        return torch.tensor([0.3, step / 7 - 2]).repeat(6)

    schedule = make_schedule("unipc", 40, 5.0)
    passes = plan_passes(schedule, [2], Skipping(most_in_a_row=3), None)
    skipping, exact = (solve(schedule, None, each, velocity)[0] for each in (passes, None))
    assert passes.total == 24
    assert torch.equal(skipping[::2], exact[::2])
    torch.testing.assert_close(skipping, exact)
