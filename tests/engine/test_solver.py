"""The solver against diffusers' schedulers, over seeded random schedules."""

import random

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

from backends.engine.sampling.schedule import folder_shift, make_schedule
from backends.engine.sampling.solver import Solver
from backends.errors import BadInput
from tests.support.jobs import error

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
KARRAS = {"use_karras_sigmas": True, "sigma_min": 0.01, "sigma_max": 200.0}


def config_of(scheduler):
    return dict(scheduler.config) | {"_class_name": type(scheduler).__name__}


@pytest.mark.parametrize("case", ["unipc", "euler", "folder unipc", "folder karras", "folder euler"])
def test_steps_equal_diffusers(case):
    chance, kind = random.Random(case), case.split()[0]
    for steps in (1, 2, 3, *(chance.randint(4, 60) for _ in range(12))):
        shift = chance.choice([1.0, 3.0, 5.0, 12.0, chance.uniform(0.5, 20)])
        if "euler" in case:
            reference = FlowMatchEulerDiscreteScheduler(shift=shift)
        else:
            reference = UniPCMultistepScheduler(flow_shift=shift, **FLOW | (KARRAS if "karras" in case else {}))
        if kind == "folder":
            assert folder_shift(config_of(reference)) == shift
            reference.set_timesteps(steps)
        else:
            reference.set_timesteps(sigmas=np.linspace(0.999 if kind == "unipc" else 1, 0, steps + 1)[:-1])
        reference.set_begin_index(0)
        schedule = make_schedule(kind, steps, shift, config_of(reference) if kind == "folder" else None)
        assert schedule.timesteps == pytest.approx(reference.timesteps.tolist(), rel=1e-6)

        expected = torch.randn(1, 4, 9, generator=torch.Generator().manual_seed(steps))
        solver = Solver(schedule, expected)
        for timestep in reference.timesteps:
            solver.step((2 * solver.latents + timestep / 300).sin())
            expected = reference.step((2 * expected + timestep / 300).sin(), timestep, expected).prev_sample
            assert error(solver.latents, expected) < 1e-5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("solver_order", 3), ("use_flow_sigmas", False), ("disable_corrector", [0]), ("flow_shift", -1),
        ("sigma_min", None), ("sigma_min", 300), ("_class_name", "DDIMScheduler"), ("num_train_timesteps", 100),
    ],
)  # fmt: skip
def test_a_setting_that_would_be_ignored_is_refused(key, value):
    with pytest.raises(BadInput, match=f'"{key}".*recipe "official"'):
        folder_shift(config_of(UniPCMultistepScheduler(**FLOW | KARRAS)) | {key: value})
