"""A clip's size, its rounding to what a model takes, and the passes that make it."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import presets
from backends.adapters.request import Request
from backends.engine.sampling.passes import Passes, Skipping, plan_passes
from backends.engine.sampling.schedule import Schedule
from backends.engine.vae.config import VaeConfig

WEIGHTED_WORDS = re.compile(r"\([^():\n]{0,200}[^():\n\d]: ?-?(?:\d?\.\d+|[0-2])\)")
"""Such as "(blue:1.4)", but not a time of day or a ratio."""


@dataclass(frozen=True)
class Clip:
    width: int
    height: int
    frames: int

    def latent_shape(self, vae: VaeConfig) -> tuple[int, int, int, int]:
        """Channels, frames, rows and columns."""
        frames = (self.frames - 1) // vae.time_stride + 1
        return vae.latent_channels, frames, self.height // vae.space_stride, self.width // vae.space_stride

    def token_grid(self, vae: VaeConfig, patch: int) -> tuple[int, int, int]:
        """Frames, rows and columns."""
        _, frames, rows, columns = self.latent_shape(vae)
        return frames, -(-rows // patch), -(-columns // patch)


def passes_of(request: Request, schedule: Schedule, branches: Sequence[int], boundary: float | None = None) -> Passes:
    """At the request's speed. `branches` are each expert's: 2 with guidance, else 1."""
    return plan_passes(schedule, branches, Skipping(**presets.recipe("speed", request.model, request.speed)), boundary)


def round_sides(values: dict[str, Any], multiple: int) -> list[str]:
    """Rounds the size in `values` to what the model takes, and says so."""
    notices = []
    model = values["model"]
    for side in ("width", "height"):
        asked = values[side]
        values[side] = max(multiple, asked // multiple * multiple)
        if values[side] != asked:
            notices.append(f"The {side} is {values[side]}, not {asked}: {model} needs a multiple of {multiple}.")
    return notices


def round_clip(values: dict[str, Any], multiple: int, stride: int) -> list[str]:
    """The same with the length."""
    notices = round_sides(values, multiple)
    model = values["model"]
    asked = values["frames"]
    values["frames"] = asked // stride * stride + 1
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
    """For each picture, by its field, whose proportions are not the clip's."""
    return [
        f'The "{name}" is {width}x{height} and is {how} to {clip.width}x{clip.height}.'
        for name, (width, height) in pictures.items()
        if abs(math.log(width * clip.height / (height * clip.width))) > 0.05
    ]


def prompt_notices(request: Any, is_guided: bool, default_negative: str = "") -> list[str]:
    """For what is written in the prompts to no effect."""
    notices = []
    negative = request.negative_prompt or ""
    if not is_guided and negative.strip() and negative != default_negative:
        notices.append('The "negative_prompt" has no effect at a guidance of 1. Raise "guidance" to use it.')
    return notices + weighted_word_notices(request, is_guided)


def weighted_word_notices(request: Any, is_guided: bool) -> list[str]:
    """For a weight on a word, as other programs take one, in a prompt that the model reads."""
    texts = f"{request.prompt}\n{request.negative_prompt or ''}" if is_guided else request.prompt
    if not (weighted := WEIGHTED_WORDS.search(texts)):
        return []
    return [
        f"{request.model} reads {weighted[0][-60:]} as plain text: weights on words have no effect. "
        "Describe what matters in more words."
    ]


def as_shots(frames: int, longest: int, carried: int, stride: int = 4) -> dict[str, Any]:
    """The fields that make at least `frames` from equal shots, each of which repeats `carried` of the one before."""
    count = -(-(frames - carried) // (longest - carried))
    each = carried + -(-(frames - carried) // count)
    return {"frames": each + -(each - 1) % stride, "shots": [{} for _ in range(count)]}


def training_notices(
    clip: Clip, model: str, sizes: Sequence[tuple[int, int]], frames: int, carried: int | None = 5
) -> list[str]:
    """For a size or length that the model has not seen. `carried` is None if it cannot go on from a clip."""
    notices = []
    areas = [width * height for width, height in sizes]
    if not 0.8 * min(areas) <= clip.width * clip.height <= 1.2 * max(areas):
        trained = " and ".join(f"{width}x{height}" for width, height in sizes)
        notices.append(f"{model} was trained on {trained}; {clip.width}x{clip.height} may look worse.")
    if clip.frames > frames:
        notices.append(f"{model} was trained on {frames} frames; {clip.frames} may loop or drift.")
        if carried is not None:
            fields = as_shots(clip.frames, frames, carried)
            shots = json.dumps(fields["shots"]) if len(fields["shots"]) <= 8 else f"{len(fields['shots'])} times {{}}"
            notices[-1] += f' For a film of that length, set "frames" to {fields["frames"]} and "shots" to {shots}.'
    return notices
