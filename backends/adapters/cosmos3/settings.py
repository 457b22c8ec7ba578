"""Checks a request's mode, and fills its gaps from its recipe."""

from typing import Any

import presets
from backends.adapters.contract import Context
from backends.adapters.cosmos3.actions.clip import ActionClip, check_actions, find_actions
from backends.adapters.cosmos3.components import NEGATIVE_PROMPT, Components, official_negative_prompt
from backends.adapters.cosmos3.config import EDGE, LABELS, NANO
from backends.adapters.cosmos3.prompts import as_caption
from backends.adapters.cosmos3.request import ONLY_WITH_CONTROLS, CosmosRequest
from backends.adapters.cosmos3.sizes import VIDEO_SIZES
from backends.adapters.request import given
from backends.adapters.resolver import Resolver
from backends.adapters.video.clip import fit_notices, prompt_notices, round_clip, size_from_picture, training_notices
from backends.adapters.video.controls.settings import TIME_STRIDE, refuse_first
from backends.engine.sampling.schedule import folder_shift
from backends.errors import BadInput
from backends.media.images import check_proportions, image_size
from backends.media.video_input import end_frames

CONTINUED_FRAMES = 5
TRAINED_SIZES = tuple(sizes[0] for sizes in reversed(VIDEO_SIZES.values()))
TRAINED_FRAMES = 300
TRAINED_RATES = (10, 16, 24, 30)


def recipe_of(model: str, name: str, mode: str = "video") -> dict[str, Any]:
    """A recipe's values for a mode. A model's own table holds its settings for video, and its size for any mode."""
    own = presets.recipe("cosmos3", name, model)
    if mode == "video":
        return own
    return presets.recipe("cosmos3", name, mode) | {"width": own["width"], "height": own["height"]}


def form_defaults(model: str, recipe: str, is_image: bool) -> dict[str, Any]:
    """For `Adapter.defaults`."""
    inputs = () if is_image else ("image", "video", "sound")
    values = recipe_of(model, recipe, "image" if is_image else "video")
    return values | dict.fromkeys(("transformer", "vae", "guardrail", *inputs))


def set_fields(request: CosmosRequest, names: tuple[str, ...]) -> list[str]:
    """Those of `names` that the request does not leave at their defaults."""
    return [name for name in names if getattr(request, name) != CosmosRequest.model_fields[name].default]


def check_mode(request: CosmosRequest) -> None:
    """Refuses fields that contradict each other in a job without controls, before any file is read."""
    for name in set_fields(request, ONLY_WITH_CONTROLS):
        raise BadInput(f'The field "{name}" is for video to video. Add "controls", or leave it out.', field=name)
    for name in set_fields(request, ("shots", "join")) if request.actions else ():
        raise BadInput(f'A job with "actions" is one clip. Leave out "{name}".', field=name)
    if request.join and request.video_keep == "first":
        raise BadInput('A clip that is joined goes on from the end of the "video". Leave out "video_keep".')


def check_clip(request: CosmosRequest) -> None:
    """The same for one clip, which may be a shot."""
    frames = request.frames or recipe_of(request.model, request.recipe)["frames"]
    is_image = frames < TIME_STRIDE and not request.actions
    if not request.prompt.strip():
        raise BadInput('The field "prompt" is empty. Describe what to make.', field="prompt")
    problems = (
        (request.image and request.video, 'The request has both an "image" and a "video". Keep one.'),
        (request.image and is_image,
         f'An "image" is the first frame of a video, and {request.model} does not edit images. Ask for at least 5 '
         '"frames".'),
        (request.video and frames < 2 * TIME_STRIDE and not request.actions,
         'Five frames of the "video" open the new clip. Ask for at least 9 "frames".'),
        (request.sound and is_image, 'An image has no "sound". Leave the field out, or ask for at least 5 "frames".'),
        (request.sound and request.model == EDGE,
         f'{LABELS[EDGE]} makes no "sound". Leave the field out, or set "model" to "{NANO}".'),
    )  # fmt: skip
    refuse_first(problems)
    if request.actions:
        check_actions(request)


def sampling_values(request: CosmosRequest, found: Components, mode: str) -> dict[str, Any]:
    """The recipe's values, with the shift of the folder's scheduler where that is followed."""
    recipe = recipe_of(request.model, request.recipe, mode)
    del recipe["solver"]
    return recipe | ({"shift": folder_shift(found.scheduler)} if found.scheduler else {})


def fill_in(request: CosmosRequest, found: Components) -> tuple[CosmosRequest, list[str]]:
    """An image's or a video's request with every default but the negative prompt, and notices."""
    is_image = request.frames is not None and request.frames < TIME_STRIDE
    is_reference = request.recipe == "diffusers"
    recipe = sampling_values(request, found, "image" if is_image else "video")
    values = recipe | {name: value for name, value in request if value is not None}
    vae = found.vae.config
    pictures = {}
    if request.image:
        pictures["image"] = image_size(request.image, "image")
    if request.video:
        pictures["video"] = end_frames(request.video, CONTINUED_FRAMES, values["video_keep"], "video")[0].size
        check_proportions(request.video, pictures["video"])
    for size in pictures.values() if not is_reference else ():
        values |= size_from_picture(request, size, recipe["width"] * recipe["height"], vae.space_stride)
    notices = round_clip(values, vae.space_stride, vae.time_stride)
    if not is_image and round(values["fps"], 1) not in TRAINED_RATES:
        notices.append(f"{request.model} was trained at 10, 16, 24 and 30 frames a second, not {values['fps']:g}.")
    request = request.model_copy(update=values)
    notices += fit_notices(pictures, request.clip, "stretched" if is_reference and request.video else "cropped")
    return request, notices + training_notices(request.clip, request.model, TRAINED_SIZES, TRAINED_FRAMES)


def fill_in_actions(request: CosmosRequest, found: Components) -> tuple[CosmosRequest, ActionClip, list[str]]:
    """The same for a request with `actions`."""
    recipe = sampling_values(request, found, "actions")
    del recipe["video_keep"]
    clip, settled, notices = find_actions(request, recipe["fps"])
    config = found.transformer.config
    if clip.width > config.action_dim or clip.domain.number >= config.num_embodiment_domains:
        domain = given(request.actions).domain
        raise BadInput(
            f'The checkpoint has no action head for {domain}. Change "actions.domain".', field="actions.domain"
        )
    values = recipe | {name: value for name, value in request if value is not None} | settled
    return request.model_copy(update=values), clip, notices


def with_negative_prompt(
    request: CosmosRequest, is_guided: bool, found: Components, context: Context, resolver: Resolver
) -> tuple[CosmosRequest, list[str]]:
    """Fills the last gap of a request. Also returns the notices about its prompts and its sampling."""
    notices = prompt_notices(request, is_guided)
    if request.prompt.lstrip().startswith("{") and as_caption(request.prompt) is None:
        notices.append("The prompt starts like JSON but is not a valid JSON object, so it is read as plain text.")
    if found.scheduler and found.scheduler.get("use_karras_sigmas") and request.shift != folder_shift(found.scheduler):
        notices.append('The folder\'s scheduler ignores "shift". Use the recipe "official" to set it.')
    if request.negative_prompt is not None:
        return request, notices
    negative = ""
    if request.recipe == "official" and is_guided and request.frames != 1 and not request.actions:
        negative = official_negative_prompt(request, found, context, resolver) or ""
        if not negative:
            notices.append(
                f"The negative prompt is empty. NVIDIA uses {NEGATIVE_PROMPT.name} of {NEGATIVE_PROMPT.repo}: put "
                'that file in the checkpoint\'s folder, or its content in "negative_prompt".'
            )
    return request.model_copy(update={"negative_prompt": negative}), notices
