"""A film of many shots is planned, and planned again after a shortage, with the work of a few."""

from dataclasses import replace
from unittest import mock

import pytest

from backends.adapters import parse_request
from backends.adapters.reductions import fewer_frames
from backends.adapters.wan import estimates
from backends.engine.planning import planner
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.jobs import replanning
from backends.jobs.nearest_fit import nearest_fit
from backends.jobs.planning import plan_task, prepare
from backends.jobs.replanning import Shortage, plan_again
from backends.jobs.resume import Choices
from backends.store.home import Home
from tests.support.jobs import FIVE_B

OPTIONS = MemoryOptions(preset="8gb", offload="stream")
CARD = nominal_machine(OPTIONS)


@pytest.fixture
def plan(tmp_path):
    def make(fields, options=OPTIONS):
        task = prepare(parse_request(fields, tmp_path), options, Home(tmp_path))
        return plan_task(task, options, nominal_machine(options))

    return make


def film(*lengths, **fields):
    shots = [{"prompt": f"scene {number:02d}", "frames": frames} for number, frames in enumerate(lengths)]
    return {"model": FIVE_B, "shots": shots} | fields


def test_shots_that_are_alike_are_estimated_and_placed_once(plan):
    counts = []
    for shots in (4, 12):
        with (
            mock.patch.object(estimates, "denoise_estimate", wraps=estimates.denoise_estimate) as estimating,
            mock.patch.object(planner, "_best_setup", wraps=planner._best_setup) as placing,
        ):
            plan(film(*[49] * shots))
        counts.append((estimating.call_count, placing.call_count))
    assert counts[0] == counts[1]


def test_shots_that_differ_are_planned_as_they_would_be_alone(plan):
    lengths = (49, 121, 49, 25)
    phases = plan(film(*lengths, shots=[{"prompt": "a", "frames": each, "cut": True} for each in lengths])).plan
    for number, frames in enumerate(lengths, 1):
        alone = plan({"model": FIVE_B, "prompt": "a", "frames": frames}).plan.phase("denoise")
        own = phases.phase(f"shot {number}/denoise")
        assert (own.vram_bytes, own.settings, own.placement) == (alone.vram_bytes, alone.settings, alone.placement)


def test_what_one_shot_ran_out_in_is_smaller_in_all_of_them(plan):
    job = plan(film(*[49] * 6))
    settings = {phase.name: dict(phase.settings) for phase in job.plan.phases}
    choices = Choices(asked=("auto", CARD.dtype), quantization=job.plan.quantization, settings=settings)
    shortage = Shortage("card", job.plan.phase("shot 2/denoise"))
    with mock.patch.object(replanning, "plan_task", wraps=plan_task) as planning:
        again = plan_again(job.task, OPTIONS, CARD, choices, [shortage]).plan
    assert planning.call_count == 2
    assert again.phase("shot 6/denoise").vram_bytes <= 0.75 * shortage.phase.vram_bytes
    assert again.phase("shot 6/decode").settings == job.plan.phase("shot 6/decode").settings


def test_a_film_that_does_not_fit_is_offered_one_that_does(plan):
    options = replace(OPTIONS, offload="auto", budget_gib=4)
    fields = film(49, 1001, finish={"fps": 48, "interpolator": "flow"})
    lengths = [[shot["frames"] for shot in rung.fields["shots"]] for rung in fewer_frames(fields)]
    assert (lengths[0], lengths[-1]) == ([49, 997], [17, 17])
    fix = nearest_fit(plan(fields, options), fields, options, lambda *asked: plan(*asked).plan)
    assert plan(fields | fix.fields, replace(options, **fix.memory)).plan.fits
