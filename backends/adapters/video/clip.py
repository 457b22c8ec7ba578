"""A clip's size, its rounding to what a model takes, and the passes that make it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import presets
from backends.adapters.request import Request
from backends.engine.sampling.passes import Passes, Skipping, plan_passes
from backends.engine.sampling.schedule import Schedule
from backends.engine.vae.config import VaeConfig


@dataclass(frozen=True)
class Clip:
    width: int
    height: int
    frames: int

    def latent_shape(self, vae: VaeConfig) -> tuple[int, int, int, int]:
        frames = (self.frames - 1) // vae.time_stride + 1
        return vae.latent_channels, frames, self.height // vae.space_stride, self.width // vae.space_stride

    def token_grid(self, vae: VaeConfig, patch: int) -> tuple[int, int, int]:
        _, frames, rows, columns = self.latent_shape(vae)
        return frames, -(-rows // patch), -(-columns // patch)


def passes_of(request: Request, schedule: Schedule, branches: Sequence[int], boundary: float | None = None) -> Passes:
    """At the request's speed. `branches` are each expert's: 2 with guidance, else 1."""
    return plan_passes(schedule, branches, Skipping(**presets.recipe("speed", request.model, request.speed)), boundary)


def round_sides(values: dict[str, Any], multiple: int) -> list[str]:
    """Rounds the size in `values` to what the model takes, and says so."""
    notices, model = [], values["model"]
    for side in ("width", "height"):
        asked, values[side] = values[side], max(multiple, values[side] // multiple * multiple)
        if values[side] != asked:
            notices.append(f"The {side} is {values[side]}, not {asked}: {model} needs a multiple of {multiple}.")
    return notices


def round_clip(values: dict[str, Any], multiple: int, stride: int) -> list[str]:
    """The same with the length."""
    notices, model = round_sides(values, multiple), values["model"]
    asked, values["frames"] = values["frames"], values["frames"] // stride * stride + 1
    if values["frames"] != asked:
        notices.append(f"The length is {values['frames']} frames, not {asked}: {model} makes {stride}n+1 frames.")
    return notices


def size_from_picture(request: Any, picture: tuple[int, int], area: int, multiple: int) -> dict[str, int]:
    """The sides that the request leaves out follow the picture's proportions."""
    aspect = picture[0] / picture[1]
    height = request.height or (request.width / aspect if request.width else math.sqrt(area / aspect))
    sides = {"width": height * aspect, "height": height}
    return {
        name: max(multiple, int(side + 1e-6) // multiple * multiple)
        for name, side in sides.items()
        if getattr(request, name) is None
    }


def fit_notices(pictures: dict[str, tuple[int, int]], clip: Clip, how: str) -> list[str]:
    return [
        f'The "{name}" is {width}x{height} and is {how} to {clip.width}x{clip.height}.'
        for name, (width, height) in pictures.items()
        if abs(math.log(width * clip.height / (height * clip.width))) > 0.05
    ]


def training_notices(clip: Clip, model: str, sizes: Sequence[tuple[int, int]], frames: int) -> list[str]:
    notices = []
    areas = [width * height for width, height in sizes]
    if not 0.8 * min(areas) <= clip.width * clip.height <= 1.2 * max(areas):
        trained = " and ".join(f"{width}x{height}" for width, height in sizes)
        notices.append(f"{model} was trained on {trained}; {clip.width}x{clip.height} may look worse.")
    if clip.frames > frames:
        notices.append(f"{model} was trained on {frames} frames; {clip.frames} may loop or drift.")
    return notices
