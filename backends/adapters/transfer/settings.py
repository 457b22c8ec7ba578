"""Checks a request, and fills its gaps from its recipe and its video."""

from typing import Any

import presets
from backends.adapters.request import given
from backends.adapters.transfer.request import TransferRequest
from backends.adapters.video.clip import weighted_word_notices
from backends.adapters.video.controls.settings import check_fields, filled_values, refuse_first
from backends.engine.sampling.schedule import Schedule, folder_shift, make_schedule
from backends.errors import BadInput
from backends.media.footage import FOLDER_FPS, Footage

SIZES = {
    "720": ((1280, 704), (960, 704), (960, 960)),
    "512": ((640, 384), (640, 512), (512, 512)),
    "480": ((768, 432), (640, 480), (480, 480)),
    "256": ((320, 192), (320, 256), (256, 256)),
}
TRAINED_CHUNK = 93


def recipe_of(name: str) -> dict[str, Any]:
    """A recipe's values."""
    return presets.recipe("transfer", name, "")


def schedule_of(request: TransferRequest, scheduler: dict[str, Any] | None) -> Schedule:
    """One chunk's noise levels."""
    recipe = recipe_of(request.recipe)
    steps = given(request.steps)
    if not request.is_distilled:
        return make_schedule(recipe["solver"], steps, given(request.shift), scheduler)
    # Fewer steps than it was trained for are the first of those.
    whole = make_schedule(recipe["solver"], max(steps, recipe["steps"]), recipe["shift"])
    return Schedule([*whole.sigmas[:steps], 0.0], whole.timesteps[:steps], is_multistep=False)


def check_mode(request: TransferRequest) -> None:
    """Refuses fields that contradict each other or the recipe, before any file is read."""
    if request.controls.wsm:
        raise BadInput('Only Cosmos 3 follows a driving map. Leave "controls.wsm" out, or change the "model".')
    check_fields(request)
    if request.has_style and "vis" in request.used_controls:
        raise BadInput("A style image and the vis control both set the colours. Keep one.")
    if request.is_distilled and request.stage == "video":
        _check_distilled(request)


def _check_distilled(request: TransferRequest) -> None:
    controls = request.used_controls
    others = " and ".join(name for name in controls if name != "edge")
    problems = (
        (others, f"follows edges only. Leave {others} out"),
        (request.has_style, "takes no style image. Leave it out"),
        (request.guidance, 'has its guidance built in. Leave "guidance" out'),
        ((request.negative_prompt or "").strip(), 'reads no negative prompt. Leave "negative_prompt" out'),
        (request.shift not in (None, recipe_of("distilled")["shift"]), 'has fixed noise levels. Leave "shift" out'),
        (any(control.checkpoint for control in controls.values()),
         'has its controlnet in its own file. Leave "controls.edge.checkpoint" out'),
    )  # fmt: skip
    refuse_first([(applies, f'The distilled model {why}, or use the recipe "official".') for applies, why in problems])


def is_guided(request: TransferRequest) -> bool:
    """diffusers switches guidance off up to 1, and NVIDIA's code only at 0."""
    return given(request.guidance) > (1 if request.recipe == "diffusers" else 0)


def fill_in(
    request: TransferRequest, source: Footage, scheduler: dict[str, Any] | None
) -> tuple[TransferRequest, list[str]]:
    """The request with every default, and notices."""
    recipe = recipe_of(request.recipe) | {"fps": FOLDER_FPS}
    del recipe["solver"]
    if scheduler:
        recipe["shift"] = folder_shift(scheduler)
    if request.style_frame is not None and request.style_frame >= len(source):
        raise BadInput(
            f'The "style_frame" is {request.style_frame}, and {source.path} has {len(source)} frames. Lower it.'
        )
    values, notices = filled_values(request, source, recipe, SIZES[request.resolution])
    filled = request.model_copy(update=values)
    if request.stage == "video":
        notices += _sampling_notices(filled, recipe) + weighted_word_notices(filled, is_guided(filled))
    return filled, notices + request.ignored_notices


def _sampling_notices(request: TransferRequest, recipe: dict[str, Any]) -> list[str]:
    is_small = given(request.width) * given(request.height) < 960 * 704
    has_own_negative = (request.negative_prompt or "").strip() not in ("", recipe["negative_prompt"].strip())
    notices = (
        (is_small or 1 < given(request.chunk_frames) < TRAINED_CHUNK,
         f"The model was trained at 720p on chunks of {TRAINED_CHUNK} frames; less may look worse."),
        (request.is_distilled and request.steps != recipe["steps"],
         f"The distilled model was trained for {recipe['steps']} steps; {request.steps} may look worse."),
        (has_own_negative and not is_guided(request),
         f'The "negative_prompt" has no effect, because a "guidance" of {request.guidance:g} is off here.'),
        (request.has_style and len(request.used_controls) > 1,
         "NVIDIA's network for several controls takes no style image. Here the one for a single control reads it."),
    )  # fmt: skip
    return [notice for applies, notice in notices if applies]
