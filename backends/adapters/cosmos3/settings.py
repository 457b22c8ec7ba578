"""Checks a request's mode, and fills its gaps from its recipe."""

from typing import Any

import presets
from backends.adapters.contract import Context
from backends.adapters.cosmos3.components import NEGATIVE_PROMPT, Components, official_negative_prompt
from backends.adapters.cosmos3.prompts import as_caption
from backends.adapters.cosmos3.request import MODEL, CosmosRequest
from backends.adapters.video.clip import fit_notices, round_clip, size_from_picture, training_notices
from backends.engine.sampling.schedule import folder_shift
from backends.errors import BadInput
from backends.media.images import check_proportions, image_size
from backends.media.video_input import end_frames

CONTINUED_FRAMES = 5
TRAINED_SIZES = ((320, 192), (832, 480), (1280, 720))
TRAINED_FRAMES = 300
TRAINED_RATES = (10, 16, 24, 30)


def _recipe(name: str, is_image: bool) -> dict[str, Any]:
    return presets.recipe("cosmos3", name, "image" if is_image else "video")


def solver_of(request: CosmosRequest, found: Components) -> str:
    if found.index.get("use_native_flow_schedule"):  # The stock pipeline's switch for NVIDIA's own schedule.
        return "unipc"
    return str(_recipe(request.recipe, request.frames == 1)["solver"])


def form_defaults(_model: str, recipe: str, is_image: bool) -> dict[str, Any]:
    inputs = () if is_image else ("image", "video", "sound")
    return _recipe(recipe, is_image) | dict.fromkeys(("transformer", "vae", "guardrail", *inputs))


def check_mode(request: CosmosRequest) -> None:
    frames = request.frames or _recipe(request.recipe, is_image=False)["frames"]
    problems = (
        (not request.prompt.strip(), 'The field "prompt" is empty. Describe what to make.'),
        (request.image and request.video, 'The request has both an "image" and a "video". Keep one.'),
        (request.image and frames < 4,
         f'An "image" is the first frame of a video, and {MODEL} does not edit images. Ask for at least 5 "frames".'),
        (request.video and frames < 8, 'Five frames of the "video" open the new clip. Ask for at least 9 "frames".'),
        (request.sound and frames < 4, 'An image has no "sound". Leave the field out, or ask for at least 5 "frames".'),
    )  # fmt: skip
    for applies, message in problems:
        if applies:
            raise BadInput(message)


def fill_in(request: CosmosRequest, found: Components, context: Context) -> tuple[CosmosRequest, list[str]]:
    is_image, is_reference = request.frames is not None and request.frames < 4, request.recipe == "diffusers"
    recipe = _recipe(request.recipe, is_image)
    del recipe["solver"]
    if found.scheduler:
        recipe["shift"] = folder_shift(found.scheduler)
    values = recipe | {name: value for name, value in request if value is not None}

    vae, pictures = found.vae.config, {}
    if request.image:
        pictures["image"] = image_size(request.image, "image")
    if request.video:
        pictures["video"] = end_frames(request.video, CONTINUED_FRAMES, values["video_keep"], "video")[0].size
        check_proportions(request.video, pictures["video"])
    for size in pictures.values() if not is_reference else ():
        values |= size_from_picture(request, size, recipe["width"] * recipe["height"], vae.space_stride)
    notices = round_clip(values, vae.space_stride, vae.time_stride)

    if request.negative_prompt is None:
        values["negative_prompt"] = ""
        if not is_reference and not is_image and values["guidance"] != 1:
            values["negative_prompt"] = official_negative_prompt(request, found, context) or ""
            if not values["negative_prompt"]:
                notices.append(
                    f"The negative prompt is empty. NVIDIA uses {NEGATIVE_PROMPT.name} of {NEGATIVE_PROMPT.repo}: put "
                    'that file in the checkpoint\'s folder, or its content in "negative_prompt".'
                )
    if request.prompt.lstrip().startswith("{") and as_caption(request.prompt) is None:
        notices.append("The prompt starts like JSON but is not a valid JSON object, so it is read as plain text.")
    if not is_image and values["fps"] not in TRAINED_RATES:
        notices.append(f"{MODEL} was trained at 10, 16, 24 and 30 frames a second, not {values['fps']:g}.")
    if found.scheduler and found.scheduler.get("use_karras_sigmas") and values["shift"] != recipe["shift"]:
        notices.append('The folder\'s scheduler ignores "shift". Use the recipe "official" to set it.')
    request = request.model_copy(update=values)
    notices += fit_notices(pictures, request.clip, "stretched" if is_reference and request.video else "cropped")
    return request, notices + training_notices(request.clip, MODEL, TRAINED_SIZES, TRAINED_FRAMES)
