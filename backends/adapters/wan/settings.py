"""Fills a clip's request from its recipe, and rounds what the model cannot take, saying so."""

from typing import Any

import presets
from backends.adapters.video.clip import fit_notices, round_clip, size_from_picture, training_notices
from backends.adapters.wan.catalogue import lightning_lora
from backends.adapters.wan.config import PATCH
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.variants import VARIANTS, Variant
from backends.engine.sampling.schedule import folder_shift
from backends.errors import BadInput
from backends.media.images import image_size

RESTYLE_MOTION_FRAMES = 5
"""For a model that takes no picture, and so can go on from a clip only while it restyles."""


def recipe_of(request: WanRequest) -> dict[str, Any]:
    """Its recipe's values for its model. The 5B's published few-step LoRA brings its own sampler."""
    values = presets.recipe("wan", request.recipe, request.model)
    has_fastwan = request.is_few_step and request.lightning_loras and VARIANTS[request.model].boundary is None
    if request.sampler == "dmd" or (has_fastwan and request.sampler is None):
        values |= presets.recipe("wan", "fastwan", request.model)
    return values


def solver_of(request: WanRequest) -> str:
    """The kind of its schedule."""
    return str(request.sampler or recipe_of(request)["solver"])


def side_multiple(model: str) -> int:
    """What the width and the height must be multiples of."""
    return PATCH * VARIANTS[model].vae.space_stride


def can_continue(variant: Variant) -> bool:
    """A14B's text model does so through its image model."""
    return variant.takes_image or variant.boundary is not None


def form_defaults(model: str, recipe: str, is_image: bool) -> dict[str, Any]:
    """A value, or None, for each field that applies. They are those of the model's default weights."""
    variant = VARIANTS[model]
    is_published = lightning_lora(variant, "transformer") is not None
    values = recipe_of(WanRequest.model_construct(model=model, recipe=recipe, lightning_loras=is_published))
    values |= dict.fromkeys((*variant.experts, "text_encoder", "vae", "loras"))
    if is_published:
        values["lightning_loras"] = None
    if recipe == "svi":
        values["svi_loras"] = None
    if variant.boundary is not None:
        values = {"guidance_2": values["guidance"], "boundary": variant.boundary} | values
    if variant.needs_image:
        return values | dict.fromkeys(("image", "last_image"))
    return values | ({"image": None} if variant.takes_image and not is_image else {})


def check_mode(request: WanRequest, continues: bool) -> None:
    """Refuses fields that do not go together, or with the model."""
    variant = VARIANTS[request.model]
    name = variant.name
    restyles = request.strength is not None
    has_one_expert = variant.boundary is None
    problems = (
        ("prompt", not request.prompt.strip() and not request.image,
         'The field "prompt" is empty. Describe what to make.'),
        ("image", request.image and not variant.takes_image,
         f'{name} takes no "image". Use wan22-i2v-a14b or wan22-ti2v-5b, or leave the field out.'),
        ("model", continues and not variant.takes_image and not restyles,
         f'{name} cannot go on from a clip. Use wan22-i2v-a14b or wan22-ti2v-5b, or give each later shot a "cut".'),
        ("last_image", request.last_image and not variant.needs_image,
         f'{name} takes no "last_image". Use wan22-i2v-a14b, or leave the field out.'),
        ("last_image", request.last_image and request.recipe == "svi",
         'The recipe "svi" takes no "last_image". Set this clip\'s "recipe" to "lightning".'),
        ("recipe", request.recipe == "svi" and has_one_expert,
         f'The recipe "svi" is for A14B, not {name}. Use "lightning".'),
        ("image", variant.needs_image and not (request.image or continues or restyles),
         f'{name} needs an "image" to start from. Add one, or use wan22-t2v-a14b.'),
        ("frames", request.image and request.frames is not None and request.frames < variant.vae.time_stride,
         f'An "image" is the first frame of a video, but "frames" is {request.frames}. Ask for at least 5.'),
        ("guidance_2", request.guidance_2 is not None and has_one_expert,
         f'{name} has one expert, so "guidance_2" does not apply. Use "guidance".'),
        ("boundary", request.boundary is not None and has_one_expert,
         f'{name} has one expert, so "boundary" does not apply. Leave it out.'),
        ("files.transformer_2", request.files.transformer_2 and has_one_expert,
         f'{name} has one expert, so "files.transformer_2" does not apply. Leave it out.'),
    )  # fmt: skip
    for field, applies, message in problems:
        if applies:
            raise BadInput(message, field=field)


def usual_motion_frames(model: str, recipe: str) -> int:
    """How many frames a clip takes over from the one before."""
    return int(presets.recipe("wan", recipe, model)["motion_frames"])


def with_motion_frames(request: WanRequest, continues: bool) -> tuple[WanRequest, list[str]]:
    """Afterwards the field is set if, and only if, the clip continues."""
    variant = VARIANTS[request.model]
    asked = request.motion_frames
    if not continues:
        return request.model_copy(update={"motion_frames": None}), []
    usual = usual_motion_frames(request.model, request.recipe) if variant.takes_image else RESTYLE_MOTION_FRAMES
    stride = variant.vae.time_stride
    used = usual if asked is None or variant.needs_image else (asked - 1) // stride * stride + 1
    rule = f"{usual} with this recipe" if variant.needs_image else f"{stride}n+1"
    notices = (
        [f'"motion_frames" is {used}, not {asked}: {variant.name} takes {rule}.'] if asked not in (None, used) else []
    )
    return request.model_copy(update={"motion_frames": used}), notices


def fill_in(request: WanRequest, scheduler: dict[str, Any] | None, max_positions: int) -> tuple[WanRequest, list[str]]:
    """`scheduler` is the checkpoint's config, for the recipe that follows it."""
    variant = VARIANTS[request.model]
    recipe = recipe_of(request)
    carried = recipe.pop("motion_frames")
    solver = recipe.pop("solver")
    if solver == "folder" and scheduler:
        recipe["shift"] = folder_shift(scheduler)
    values = recipe | {name: value for name, value in request if value is not None}
    if solver == "dmd":
        values["sampler"] = solver
    if variant.boundary is not None:
        values.setdefault("guidance_2", values["guidance"])

    multiple = side_multiple(request.model)
    stride = variant.vae.time_stride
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
            message = f'The field "{name}" is {values[name]}, but this model has positions for {limit}. Lower it.'
            raise BadInput(message, field=name)
    request = request.model_copy(update=values)
    if request.strength and request.strength * values["steps"] < 1:
        notices.append(
            f'A "strength" of {request.strength:g} is under one of the {request.steps} steps, so one is run.'
        )
    if request.svi_loras and request.recipe != "svi":
        notices.append('"svi_loras" does nothing without the recipe "svi".')
    notices += fit_notices(pictures, request.clip, "stretched" if request.recipe == "diffusers" else "cropped")
    repeated = carried if can_continue(variant) else None
    return request, notices + training_notices(
        request.clip, variant.name, variant.trained_sizes, variant.trained_frames, repeated
    )
