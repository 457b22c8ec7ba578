"""Euler, second-order UniPC and DMD for flow matching, stepped on the host, and the loop that drives and saves them.

The tests hold the first two equal to diffusers' schedulers. Those are not used here because importing diffusers
doubles a job's start-up, and because they allocate a clip's worth of fresh memory some twenty times a step.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from backends.engine.runtime import Phase
from backends.engine.sampling.passes import KEPT_VELOCITIES, Passes
from backends.engine.sampling.saver import Saver
from backends.engine.sampling.schedule import RESUMED, Schedule
from backends.engine.savepoint import load_tensors, save_state
from backends.errors import DeadEnd
from backends.files import digest

SAVE_EVERY_SECONDS = 5.0
HISTORY = ("corrected", "estimate", "earlier_estimate")

Predict = Callable[[Tensor, int, Callable[[float], None], bool, bool], Sequence[Tensor]]
"""From latents, the step's number in its phase, a progress callback, whether it is the phase's last call and whether
the step is guided, to the velocity for the prompt and, if so, for the negative prompt. The solver overwrites them."""


class Solver:
    """Takes latents from noise to a sample, and can go on from a saved step."""

    def __init__(self, schedule: Schedule, noise: Tensor, passes: Passes | None = None, seed: int = 0) -> None:
        """`seed` is for a schedule that adds noise as it goes."""
        self.schedule = schedule
        self.latents = noise.clone()
        self.done = 0
        self._seed = seed
        self._history = {name: torch.zeros_like(noise) for name in HISTORY if schedule.is_multistep}
        self._passes = passes.of_steps if passes else (2,) * len(schedule.timesteps)
        self._velocities = noise.new_zeros(KEPT_VELOCITIES if 0 in self._passes else 0, *noise.shape)
        """Of the last steps that ran the model, which take turns in its rows."""
        self._spare = torch.empty_like(noise)
        self._savepoint: Path | None = None

    def keep_in(self, scratch: Path) -> list[str]:
        """Saves there from now on. If an earlier run did, goes on from its state and returns a notice."""
        self._savepoint = scratch / "solver.safetensors"
        state = load_tensors(self._savepoint)
        if state is None:
            return []
        self.latents = state["latents"].clone()
        self.done = int(state["done"])
        self._history = {name: state[name].clone() for name in self._history if name in state}
        self._velocities = state.get("velocities", self._velocities).clone()
        return [f"{RESUMED} {self.done} of {len(self.schedule.timesteps)}."]

    def forget(self) -> None:
        """Frees the disk of a state whose result has been stored."""
        if self._savepoint:
            self._savepoint.unlink(missing_ok=True)

    def advance(
        self, phase: Phase, steps: range, predict: Predict, guidance: float, show: Callable[[Tensor], object]
    ) -> None:
        """Takes what is left of `steps`. `show` gets each step's estimate of the clean latents."""
        passes = self._passes

        def report(fraction: float) -> None:
            made = sum(passes[steps.start : self.done]) + fraction * passes[self.done]
            detail = f"step {self.done + 1} of {len(self.schedule.timesteps)}"
            phase.report(made / sum(passes[steps.start : steps.stop]), detail)

        def predicted() -> Tensor:
            is_last = not any(passes[self.done + 1 : steps.stop])
            velocity, *negative = predict(self.latents, self.done - steps.start, report, is_last, passes[self.done] > 1)
            return negative[0].lerp_(velocity, guidance) if negative else velocity

        with Saver(SAVE_EVERY_SECONDS) as saver:  # The state is only read while the model runs.
            while self.done < steps.stop:
                velocity = predicted() if passes[self.done] else self._extrapolated()
                if not velocity.sum().isfinite():
                    raise DeadEnd(
                        f"Step {self.done + 1} gave NaN. The usual causes are an overflow in float16 (try --dtype "
                        "bfloat16), a LoRA that is too strong, and a damaged weight file."
                    )
                saver.withdraw()
                if passes[self.done] and len(self._velocities):
                    self._velocities[len(self._steps_run()) % KEPT_VELOCITIES] = velocity
                estimate = self.step(velocity)
                if self._savepoint:
                    saver.offer(partial(save_state, self._savepoint, self._state()))
                show(estimate)

    def _state(self) -> dict[str, Tensor]:
        state = {"latents": self.latents, "done": torch.tensor(self.done)}
        if self.done == len(self.schedule.timesteps):
            return state
        return state | self._history | ({"velocities": self._velocities} if len(self._velocities) else {})

    def _steps_run(self) -> list[int]:
        return [step for step in range(self.done) if self._passes[step]]

    def _extrapolated(self) -> Tensor:
        """On the line through the last two velocities. Given frames have a constant one, and so keep it exactly."""
        run = self._steps_run()
        earlier, last = (self._velocities[(len(run) - back) % KEPT_VELOCITIES] for back in (2, 1))
        return torch.lerp(earlier, last, (self.done - run[-2]) / (run[-1] - run[-2]))

    def step(self, velocity: Tensor) -> Tensor:
        """Moves `latents` in place. Returns the estimate of the clean latents, which a later step overwrites."""
        sigmas = self.schedule.sigmas
        step = self.done
        estimate = torch.add(self.latents, velocity, alpha=-sigmas[step], out=self._spare)
        if self.schedule.is_multistep:
            self._unipc(estimate)
        elif self.schedule.adds_noise:
            generator = torch.Generator("cpu").manual_seed(step_seed(self._seed, step))
            self.latents.normal_(generator=generator).lerp_(estimate, 1 - sigmas[step + 1])
        else:
            self.latents.add_(velocity, alpha=sigmas[step + 1] - sigmas[step])
        self.done += 1
        return estimate

    def _unipc(self, estimate: Tensor) -> None:
        """Redoes the last step now that the estimate at its end is known, and predicts the next from there."""
        sigmas = self.schedule.sigmas
        step = self.done
        corrected, last, earlier = (self._history[name] for name in HISTORY)
        if step == 0:
            corrected.copy_(self.latents)
        else:
            kept, moved, size, back = _interval(sigmas, step - 1)
            weights = _corrector_weights(size, back)
            corrected.mul_(kept).add_(last, alpha=moved * (1 - sum(weights)))
            corrected.add_(earlier, alpha=moved * weights[0]).add_(estimate, alpha=moved * weights[1])
        if sigmas[step + 1] == 0:
            self.latents.copy_(estimate)
        else:
            kept, moved, _, back = _interval(sigmas, step)
            slope = 0.5 / back if back else 0.0
            torch.mul(corrected, kept, out=self.latents).add_(estimate, alpha=moved * (1 - slope))
            self.latents.add_(last, alpha=moved * slope)
        self._history = dict(zip(HISTORY, (corrected, estimate, last), strict=True))
        self._spare = earlier


def step_seed(seed: int, step: int) -> int:
    """One for each step's fresh noise, so that a resumed job draws the same."""
    return int(digest(seed, step)[:15], 16)


def _interval(sigmas: Sequence[float], step: int) -> tuple[float, float, float, float]:
    """A step's factors for its sample and for the estimate, its size in log SNR, and the step before in such sizes."""

    def log_snr(index: int) -> float:
        return math.log((1 - sigmas[index]) / sigmas[index])

    size = log_snr(step + 1) - log_snr(step)
    back = (log_snr(step - 1) - log_snr(step)) / size if step else 0.0
    return sigmas[step + 1] / sigmas[step], (sigmas[step + 1] - 1) * math.expm1(-size), size, back


def _corrector_weights(size: float, back: float) -> tuple[float, float]:
    """For the estimates before the step and at its end, each less the one at its start."""
    if not back:
        return 0.0, 0.5
    growth = math.expm1(-size)
    first = growth / -size - 1
    total = first / growth
    moment = 2 * (first / -size - 0.5) / growth
    before = (moment - total) / (back - 1)
    return before / back, total - before
