"""The recipe's scheduler, stepping on the host, with a state that can be saved and restored."""

from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from torch import Tensor

from backends.adapters.wan.schedule import FOLDER_SCHEDULERS, TRAIN_STEPS, unshifted_sigmas

FLOW_UNIPC: dict[str, Any] = {
    "_class_name": "UniPCMultistepScheduler",
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
}
FLOW_EULER: dict[str, Any] = {"_class_name": "FlowMatchEulerDiscreteScheduler"}


class Solver:
    def __init__(self, kind: str, steps: int, shift: float, folder: dict[str, Any] | None, noise: Tensor) -> None:
        config = {"euler": FLOW_EULER, "unipc": FLOW_UNIPC, "folder": folder or FLOW_UNIPC}[kind]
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

    def steps_of_experts(self, boundary: float | None) -> list[range]:
        count = len(self.timesteps)
        if boundary is None:
            return [range(count)]
        high = sum(timestep >= boundary * TRAIN_STEPS for timestep in self.timesteps)
        return [range(high), range(high, count)]

    def clean_estimate(self, velocity: Tensor) -> Tensor:
        return self.latents - float(self._scheduler.sigmas[self.done]) * velocity

    def step(self, velocity: Tensor) -> None:
        timestep = self._scheduler.timesteps[self.done]
        self.latents = self._scheduler.step(velocity[None], timestep, self.latents[None], return_dict=False)[0][0]
        self.done += 1

    def state(self) -> dict[str, Tensor]:
        state = {"latents": self.latents, "done": torch.tensor(self.done)}
        if self._is_multistep:
            scheduler = self._scheduler
            state |= {f"output.{age}": out for age, out in enumerate(scheduler.model_outputs) if out is not None}
            state |= {
                "sample": scheduler.last_sample,
                "orders": torch.tensor([scheduler.this_order, scheduler.lower_order_nums]),
            }
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        scheduler = self._scheduler
        self.latents, self.done = state["latents"], int(state["done"])
        scheduler.set_begin_index(self.done)
        if self._is_multistep:
            scheduler.model_outputs = [state.get(f"output.{age}") for age in range(len(scheduler.model_outputs))]
            scheduler.last_sample = state["sample"]
            scheduler.this_order, scheduler.lower_order_nums = state["orders"].tolist()
