"""How many passes over the model each step takes. It is settled before a job starts, so a plan counts them exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from backends.engine.sampling.schedule import Schedule

KEPT_VELOCITIES = 2
STEPS_FOR_EACH_IN_A_ROW = 10
"""A short schedule's steps are too far apart to guess one from its neighbours. Under this many, nothing is skipped."""


@dataclass(frozen=True)
class Skipping:
    """One model's settings at one speed. The defaults skip nothing."""

    most_in_a_row: int = 0
    """Of steps with no pass."""
    warm_up: Sequence[float] = (0.0,)
    """The share of each expert's steps that runs before any is skipped."""
    cool_down: float = 0.0
    """The share of the steps at the end that all run. The last one always does."""
    magnitude_ratios: Sequence[float] = (1.0,)
    tolerance: float = math.inf
    """MagCache's rule: a run of skipped steps ends before the drift of the model's magnitude adds up to this."""
    guided_down_to: float = 0.0
    """The noise level under which the negative prompt's pass is left out."""


@dataclass(frozen=True)
class Passes:
    """The passes of each of a job's steps."""

    of_steps: tuple[int, ...]
    """2 with guidance, 1 for the prompt alone, 0 where the solver extrapolates."""
    in_full: tuple[int, ...]
    """The same with nothing skipped."""

    @property
    def total(self) -> int:
        return sum(self.of_steps)

    @property
    def skips_steps(self) -> bool:
        return 0 in self.of_steps

    def lossy(self) -> list[str]:
        """What the plan and the result say of it."""
        steps = len(self.of_steps)
        full = sum(self.in_full)
        unguided = sum(0 < count < usual for count, usual in zip(self.of_steps, self.in_full, strict=True))
        ways = {"extrapolated": self.of_steps.count(0), "run without guidance": unguided}
        how = ", ".join(f"{count} {way}" for way, count in ways.items() if count)
        return [f"passes: {full - self.total} of {full} skipped (of {steps} steps, {how})"] if how else []

    def facts(self, rounds: int = 1) -> dict[str, dict[str, int]]:
        """For `result.json`, of a job that goes through the schedule so many times."""
        return {"passes": {"run": rounds * self.total, "skipped": rounds * (sum(self.in_full) - self.total)}}


def plan_passes(schedule: Schedule, branches: Sequence[int], skipping: Skipping, boundary: float | None) -> Passes:
    """`branches` are each expert's."""
    steps = len(schedule.timesteps)
    experts = schedule.steps_of_experts(boundary)
    in_full = tuple(count for count, own in zip(branches, experts, strict=True) for _ in own)
    if steps < STEPS_FOR_EACH_IN_A_ROW or schedule.adds_noise:  # Fresh noise leaves the velocity no trend.
        return Passes(in_full, in_full)
    counts = [count if schedule.sigmas[step] >= skipping.guided_down_to else 1 for step, count in enumerate(in_full)]
    magnitudes = _magnitudes(skipping.magnitude_ratios, schedule.left_out + steps)[schedule.left_out :]
    most = min(skipping.most_in_a_row, steps // STEPS_FOR_EACH_IN_A_ROW)
    cool = steps - max(1, round(skipping.cool_down * steps))
    for number, own in enumerate(experts):
        warm = own.start + round(skipping.warm_up[min(number, len(skipping.warm_up) - 1)] * len(own))
        # The velocity jumps where the expert or the guidance changes, so its trend has to be found anew.
        for alike in [list(group) for _, group in groupby(own, counts.__getitem__)]:
            first = max(warm, alike[0] + KEPT_VELOCITIES)
            drift = 0.0
            last_run = first - 1
            for step in range(first, min(alike[-1] + 1, cool)):
                drift += abs(1 - magnitudes[step] / magnitudes[last_run])
                if drift < skipping.tolerance and step - last_run <= most:
                    counts[step] = 0
                else:
                    last_run = step
                    drift = 0.0
    return Passes(tuple(counts), in_full)


def _magnitudes(ratios: Sequence[float], steps: int) -> list[float]:
    """The calibrated curve at another number of steps, so that fewer steps drift further each."""
    places = np.arange(len(ratios)) / len(ratios)
    return list(np.interp(np.arange(steps) / steps, places, np.cumprod(ratios)))


def reuse_bytes(values: int, skips_steps: bool) -> int:
    """The RAM in which the solver keeps what a step with no pass is made from."""
    return KEPT_VELOCITIES * 4 * values * skips_steps
