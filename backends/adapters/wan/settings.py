"""Fills a request's gaps from its recipe, and rounds what the model cannot take, saying so."""

from typing import Any

import presets
from backends.adapters.video.clip import fit_notices, round_clip, size_from_picture, training_notices
from backends.adapters.wan.config import PATCH
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.variants import VARIANTS
from backends.engine.sampling.schedule import folder_shift
from backends.errors import BadInput
from backends.media.images import image_size


def solver_of(request: WanRequest) -> str:
    return str(presets.recipe("wan", request.recipe, request.model)["solver"])


def form_defaults(model: str, recipe: str, is_image: bool) -> dict[str, Any]:
    variant, values = VARIANTS[model], presets.recipe("wan", recipe, model)
    values |= dict.fromkeys((*variant.experts, "text_encoder", "vae", "loras"))
    if variant.boundary is not None:
        values = {"guidance_2": values["guidance"], "lightning_loras": None} | values
    if variant.needs_image:
        return values | dict.fromkeys(("image", "last_image"))
    return values | ({"image": None} if variant.takes_image and not is_image else {})


def check_mode(request: WanRequest) -> None:
    variant = VARIANTS[request.model]
    problems = (
        (not request.prompt.strip() and not request.image, 'The field "prompt" is empty. Describe what to make.'),
        (request.image and not variant.takes_image,
         f'{variant.name} takes no "image". Use wan22-i2v-a14b or wan22-ti2v-5b, or leave the field out.'),
        (request.last_image and not variant.needs_image,
         f'{variant.name} takes no "last_image". Use wan22-i2v-a14b, or leave the field out.'),
        (variant.needs_image and not request.image,
         f'{variant.name} needs an "image" to start from. Add one, or use wan22-t2v-a14b.'),
        (request.image and request.frames is not None and request.frames < variant.vae.time_stride,
         f'An "image" is the first frame of a video, but "frames" is {request.frames}. Ask for at least 5.'),
        (request.guidance_2 is not None and variant.boundary is None,
         f'{variant.name} has one expert, so "guidance_2" does not apply. Use "guidance".'),
        (request.files.transformer_2 and variant.boundary is None,
         f'{variant.name} has one expert, so "files.transformer_2" does not apply. Leave it out.'),
    )  # fmt: skip
    for applies, message in problems:
        if applies:
            raise BadInput(message)


def fill_in(request: WanRequest, scheduler: dict[str, Any] | None, max_positions: int) -> tuple[WanRequest, list[str]]:
    variant = VARIANTS[request.model]
    recipe = presets.recipe("wan", request.recipe, request.model)
    if recipe.pop("solver") == "folder" and scheduler:
        recipe["shift"] = folder_shift(scheduler)
    values = recipe | {name: value for name, value in request if value is not None}
    if variant.boundary is not None:
        values.setdefault("guidance_2", values["guidance"])

    multiple, stride = PATCH * variant.vae.space_stride, variant.vae.time_stride
    pictures: dict[str, tuple[int, int]] = {
        name: image_size(values[name], name) for name in ("image", "last_image") if name in values
    }
    if request.image and request.recipe != "diffusers":
        values |= size_from_picture(request, pictures["image"], recipe["width"] * recipe["height"], multiple)
    notices = round_clip(values, multiple, stride)

    limits = {
        "width": max_positions * multiple,
        "height": max_positions * multiple,
        "frames": max_positions * stride - 3,
    }
    for name, limit in limits.items():
        if values[name] > limit:
            raise BadInput(f'The field "{name}" is {values[name]}, but this model has positions for {limit}. Lower it.')
    request = request.model_copy(update=values)
    notices += fit_notices(pictures, request.clip, "stretched" if request.recipe == "diffusers" else "cropped")
    return request, notices + training_notices(
        request.clip, variant.name, variant.trained_sizes, variant.trained_frames
    )
