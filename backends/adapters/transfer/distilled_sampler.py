"""NVIDIA's sampler for the distilled model.

Its source works in angles t, with samples of cos(t) clean + sin(t) noise, and divides them by cos(t) + sin(t) for the
network. Here samples stay divided, which makes them those of flow matching at sigma = tan(t) / (1 + tan(t)).
"""

import torch
from torch import Tensor

from backends.engine.sampling.passes import Passes
from backends.engine.sampling.schedule import Schedule
from backends.engine.sampling.solver import Solver

GIVEN_SIGMA = 1e-4 / (1 + 1e-4)


def distilled_times(schedule: Schedule) -> list[tuple[float, float]]:
    """For the given frames and the others. The network was trained on them as bfloat16 rounds them."""
    *times, given = torch.tensor([*schedule.sigmas[:-1], GIVEN_SIGMA]).bfloat16().tolist()
    return [(given, time) for time in times]


class DistilledSolver(Solver):
    """Each step goes all the way to clean latents, and mixes them with the first noise again."""

    def __init__(self, schedule: Schedule, noise: Tensor, passes: Passes) -> None:
        super().__init__(schedule, noise, passes)
        self._noise = noise

    def step(self, velocity: Tensor) -> Tensor:
        """Moves `latents` in place, and returns the estimate of the clean ones."""
        sigma, next_sigma = self.schedule.sigmas[self.done : self.done + 2]
        estimate = torch.add(self.latents, velocity, alpha=-sigma, out=self._spare)
        torch.lerp(estimate, self._noise, next_sigma, out=self.latents)
        self.done += 1
        return estimate
