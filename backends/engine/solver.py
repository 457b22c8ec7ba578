"""A flow-matching scheduler that steps on the host, and the loop that drives it and saves its state."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from torch import Tensor

from backends.engine.runtime import Phase
from backends.engine.savepoint import load_tensors, save_tensors
from backends.engine.schedule import FLOW_EULER, FLOW_UNIPC, FOLDER_SCHEDULERS, TRAIN_STEPS, unshifted_sigmas
from backends.errors import JobFailed

SAVE_EVERY_SECONDS = 5.0

Predict = Callable[[Tensor, int, Callable[[float], None], bool], Sequence[Tensor]]
"""From latents, the step's number in its phase, a progress callback and whether it is the phase's last step,
to the velocity for the prompt and, with guidance, for the negative prompt."""


class Solver:
    def __init__(self, kind: str, steps: int, shift: float, folder: dict[str, Any] | None, noise: Tensor) -> None:
        """`folder` is a checkpoint's own scheduler config, for a recipe that follows it."""
        config = folder or (FLOW_EULER if kind == "euler" else FLOW_UNIPC)
        name = config["_class_name"]
        self._is_multistep = name == FLOW_UNIPC["_class_name"]
        scheduler: Any = UniPCMultistepScheduler if self._is_multistep else FlowMatchEulerDiscreteScheduler
        self._scheduler = scheduler.from_config(config | {FOLDER_SCHEDULERS[name]: shift})
        if kind == "folder":
            self._scheduler.set_timesteps(steps)
        else:
            self._scheduler.set_timesteps(sigmas=np.array(unshifted_sigmas(kind, steps)))
        self._scheduler.set_begin_index(0)
        self.timesteps: list[float] = [float(timestep) for timestep in self._scheduler.timesteps]
        self.latents, self.done = noise, 0
        self._savepoint: Path | None = None

    def steps_of_experts(self, boundary: float | None) -> list[range]:
        count = len(self.timesteps)
        if boundary is None:
            return [range(count)]
        high = sum(timestep >= boundary * TRAIN_STEPS for timestep in self.timesteps)
        return [range(high), range(high, count)]

    def keep_in(self, scratch: Path) -> list[str]:
        """Saves there from now on. If an earlier run did, goes on from its state and returns a notice."""
        self._savepoint = scratch / "solver.safetensors"
        state = load_tensors(self._savepoint)
        if state is None:
            return []
        self._restore(state)
        return [f"Resumed after step {self.done} of {len(self.timesteps)}."]

    def advance(
        self, phase: Phase, steps: range, predict: Predict, guidance: float, show: Callable[[Tensor], object]
    ) -> None:
        """Takes what is left of `steps`. `show` gets each step's estimate of the clean latents."""

        def report(fraction: float) -> None:
            detail = f"step {self.done + 1} of {len(self.timesteps)}"
            phase.report((self.done - steps.start + fraction) / len(steps), detail)

        scheduler, saved_at = self._scheduler, time.monotonic()
        while self.done < steps.stop:
            is_last = self.done == steps.stop - 1
            velocity, *negative = predict(self.latents, self.done - steps.start, report, is_last)
            if negative:
                velocity = negative[0] + guidance * (velocity - negative[0])
            if not velocity.isfinite().all():
                raise JobFailed(
                    f"Step {self.done + 1} gave NaN. The usual causes are an overflow in float16 (try --dtype "
                    "bfloat16), a LoRA that is too strong, and a damaged weight file."
                )
            show(self.latents - float(scheduler.sigmas[self.done]) * velocity)
            timestep = scheduler.timesteps[self.done]
            self.latents = scheduler.step(velocity[None], timestep, self.latents[None], return_dict=False)[0][0]
            self.done += 1
            if self._savepoint and (is_last or time.monotonic() - saved_at >= SAVE_EVERY_SECONDS):
                save_tensors(self._savepoint, self._state())
                saved_at = time.monotonic()

    def _state(self) -> dict[str, Tensor]:
        state = {"latents": self.latents, "done": torch.tensor(self.done)}
        if self._is_multistep:
            scheduler = self._scheduler
            state |= {f"output.{age}": out for age, out in enumerate(scheduler.model_outputs) if out is not None}
            state |= {
                "sample": scheduler.last_sample,
                "orders": torch.tensor([scheduler.this_order, scheduler.lower_order_nums]),
            }
        return state

    def _restore(self, state: dict[str, Tensor]) -> None:
        scheduler = self._scheduler
        self.latents, self.done = state["latents"], int(state["done"])
        scheduler.set_begin_index(self.done)
        if self._is_multistep:
            scheduler.model_outputs = [state.get(f"output.{age}") for age in range(len(scheduler.model_outputs))]
            scheduler.last_sample = state["sample"]
            scheduler.this_order, scheduler.lower_order_nums = state["orders"].tolist()
