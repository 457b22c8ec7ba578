"""The noise levels of each kind of solver ("euler", "unipc", "dmd", or a checkpoint "folder"'s), as plain numbers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backends.errors import BadInput

TRAIN_STEPS = 1000
UNIPC = "UniPCMultistepScheduler"
EULER = "FlowMatchEulerDiscreteScheduler"
SHIFT_NAMES = {UNIPC: "flow_shift", EULER: "shift"}
KARRAS_RHO = 7.0
DMD_LEVELS = (1.0, 0.28, 0.12, 0.0)
"""At a shift of 8 they give 1000, 757 and 522: the timesteps that FastVideo distils Wan to."""
RESUMED = "Resumed after step"
_OFF = ("use_dynamic_shifting", "use_exponential_sigmas", "use_beta_sigmas", "shift_terminal")
# What a folder's config must say for the solver to follow it. These are also diffusers' defaults, but for `_STATED`.
_STATED = {UNIPC: {"prediction_type": "flow_prediction", "use_flow_sigmas": True}, EULER: {}}
_FOLLOWED: dict[str, dict[str, object]] = {
    UNIPC: {
        "solver_order": 2, "solver_type": "bh2", "predict_x0": True, "lower_order_final": True,
        "final_sigmas_type": "zero", **dict.fromkeys((*_OFF, "thresholding", "disable_corrector", "solver_p")),
    },
    EULER: dict.fromkeys((*_OFF, "use_karras_sigmas", "invert_sigmas", "stochastic_sampling")),
}  # fmt: skip


@dataclass(frozen=True)
class Schedule:
    """The noise level before each step, and the timestep that the model is told."""

    sigmas: list[float]
    """One for each step, and then zero."""
    timesteps: list[float]
    is_multistep: bool
    adds_noise: bool = False
    """Each step jumps to the clean estimate and noises it afresh, as distribution matching trains a model to."""
    left_out: int = 0
    """The steps before its first, where it starts from a picture with some noise rather than from noise alone."""

    def last(self, steps: int) -> "Schedule":
        """Its last steps alone."""
        first = len(self.timesteps) - steps
        return replace(self, sigmas=self.sigmas[first:], timesteps=self.timesteps[first:], left_out=first)

    def steps_of_experts(self, boundary: float | None) -> list[range]:
        """The high-noise expert's steps and the low-noise one's, or with no boundary all as one."""
        count = len(self.timesteps)
        if boundary is None:
            return [range(count)]
        high = sum(timestep >= boundary * TRAIN_STEPS for timestep in self.timesteps)
        return [range(high), range(high, count)]


def make_schedule(kind: str, steps: int, shift: float, folder: dict[str, Any] | None = None) -> Schedule:
    """`folder` is a checkpoint's own scheduler config, for a recipe that follows it. Rounding follows diffusers'."""

    def shifted(sigmas: Any) -> Any:
        return shift * sigmas / (1 + (shift - 1) * sigmas)

    if kind == "dmd":
        places = np.linspace(0, len(DMD_LEVELS) - 1, steps + 1)
        sigmas = shifted(np.interp(places, range(len(DMD_LEVELS)), DMD_LEVELS))
        return Schedule(sigmas.tolist(), np.round(sigmas[:-1] * TRAIN_STEPS).tolist(), False, adds_noise=True)
    # The model makers' UniPC starts just under 1; diffusers' starts at 1 and ends just over 0.
    first, end = {"euler": (1.0, 0.0), "unipc": (1 - 1 / TRAIN_STEPS, 0.0), "folder": (1.0, 1 / TRAIN_STEPS)}[kind]
    levels: Any = np.linspace(first, end, steps + 1)[:-1]
    if (folder["_class_name"] == EULER) if folder else kind == "euler":
        if kind == "folder":  # diffusers shifts the lowest level twice.
            levels = np.linspace(1.0, float(shifted(np.float32(end))), steps)
        sigmas = shifted(levels).astype(np.float32)
        return Schedule([*sigmas.tolist(), 0.0], (sigmas * TRAIN_STEPS).tolist(), is_multistep=False)
    if folder and folder.get("use_karras_sigmas"):
        high, low = (folder[name] ** (1 / KARRAS_RHO) for name in ("sigma_max", "sigma_min"))
        ratios = (high + np.linspace(0, 1, steps) * (low - high)) ** KARRAS_RHO
        sigmas = ratios / (ratios + 1)
    else:
        sigmas = shifted(levels)
        if abs(sigmas[0] - 1) < 1e-6:  # At 1 the log of the signal-to-noise ratio has no value.
            sigmas[0] -= 1e-6
    timesteps = np.floor(sigmas * TRAIN_STEPS).tolist()
    return Schedule([*sigmas.astype(np.float32).tolist(), 0.0], timesteps, is_multistep=True)


def folder_shift(scheduler: dict[str, Any]) -> float:
    """The shift of a checkpoint's scheduler config, after checking that the solver can follow all of it."""

    def refusal(key: str) -> BadInput:
        return BadInput(
            f'The checkpoint\'s scheduler_config.json has a "{key}" that Shoehorn cannot follow. It takes the '
            f'published models\' {UNIPC} and a plain {EULER}. Use the recipe "official".'
        )

    name = scheduler.get("_class_name")
    if not isinstance(name, str) or name not in SHIFT_NAMES:
        raise refusal("_class_name")
    defaults = _FOLLOWED[name] | {"num_train_timesteps": TRAIN_STEPS}
    values: dict[str, Any] = defaults | {SHIFT_NAMES[name]: 1.0} | scheduler
    for key, needed in (defaults | _STATED[name]).items():
        if (values.get(key) or None) != needed:
            raise refusal(key)
    bounds = ("sigma_min", "sigma_max") if values.get("use_karras_sigmas") else ()
    for key in (SHIFT_NAMES[name], *bounds):
        if not isinstance(values.get(key), int | float) or not 0 < values[key] < 1e6:
            raise refusal(key)
    if values.get("use_karras_sigmas") and values["sigma_min"] >= values["sigma_max"]:
        raise refusal("sigma_min")
    return float(values[SHIFT_NAMES[name]])
