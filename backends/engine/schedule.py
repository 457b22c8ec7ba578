"""The noise levels of each kind of solver ("euler", "unipc", or a checkpoint "folder"'s), as plain numbers."""

from typing import Any

from backends.errors import BadInput

TRAIN_STEPS = 1000
FLOW_UNIPC: dict[str, Any] = {
    "_class_name": "UniPCMultistepScheduler",
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
}
FLOW_EULER: dict[str, Any] = {"_class_name": "FlowMatchEulerDiscreteScheduler"}
FOLDER_SCHEDULERS = {"UniPCMultistepScheduler": "flow_shift", "FlowMatchEulerDiscreteScheduler": "shift"}
"""The schedulers that a checkpoint folder may name, with each one's name for the shift."""


def unshifted_sigmas(solver: str, steps: int) -> list[float]:
    # The model makers' UniPC starts just under 1; diffusers' starts at 1 and ends just over 0.
    first, end = {"euler": (1.0, 0.0), "unipc": (1 - 1 / TRAIN_STEPS, 0.0), "folder": (1.0, 1 / TRAIN_STEPS)}[solver]
    return [first + (end - first) * step / steps for step in range(steps)]


def high_noise_steps(solver: str, steps: int, shift: float, boundary: float) -> int:
    """For planning. The run splits the steps by its scheduler's own timesteps."""
    return sum(shift * sigma / (1 + (shift - 1) * sigma) >= boundary for sigma in unshifted_sigmas(solver, steps))


def folder_shift(scheduler: dict[str, Any]) -> float:
    name = scheduler.get("_class_name")
    shift = scheduler.get(FOLDER_SCHEDULERS[name], 1.0) if isinstance(name, str) and name in FOLDER_SCHEDULERS else None
    if not isinstance(shift, int | float) or shift <= 0:
        raise BadInput(
            f"The checkpoint's scheduler_config.json is not a valid {' or '.join(FOLDER_SCHEDULERS)}. "
            'Use the recipe "official".'
        )
    return float(shift)
