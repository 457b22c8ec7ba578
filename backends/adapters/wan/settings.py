"""Fills a request's gaps from its recipe, and rounds what the model cannot take, saying so."""

import math
from dataclasses import dataclass
from typing import Any

import presets
from backends.adapters.wan.geometry import PATCH
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.schedule import folder_shift
from backends.adapters.wan.variants import VARIANTS, Variant
from backends.errors import BadInput
from backends.media.images import image_size


@dataclass(frozen=True)
class Clip:
    width: int
    height: int
    frames: int

    def latent_shape(self, variant: Variant) -> tuple[int, int, int, int]:
        vae = variant.vae
        frames = (self.frames - 1) // vae.time_stride + 1
        return vae.latent_channels, frames, self.height // vae.space_stride, self.width // vae.space_stride

    def tokens(self, variant: Variant) -> int:
        return math.prod(self.latent_shape(variant)[1:]) // PATCH**2


def given(value: Any) -> Any:
    """A field of a request that has been filled in."""
    assert value is not None
    return value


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
    variant, notices = VARIANTS[request.model], []
    recipe = presets.recipe("wan", request.recipe, request.model)
    if recipe.pop("solver") == "folder" and scheduler:
        recipe["shift"] = folder_shift(scheduler)
    values = recipe | {name: value for name, value in request if value is not None}
    if variant.boundary is not None:
        values.setdefault("guidance_2", values["guidance"])

    multiple, stride = PATCH * variant.vae.space_stride, variant.vae.time_stride
    pictures = {name: image_size(values[name], name) for name in ("image", "last_image") if name in values}
    if request.image and request.recipe != "diffusers":
        values |= _size_from_picture(request, pictures["image"], recipe["width"] * recipe["height"], multiple)
    for side in ("width", "height"):
        asked, values[side] = values[side], max(multiple, values[side] // multiple * multiple)
        if values[side] != asked:
            notices.append(f"The {side} is {values[side]}, not {asked}: {variant.name} needs a multiple of {multiple}.")
    asked, values["frames"] = values["frames"], values["frames"] // stride * stride + 1
    if values["frames"] != asked:
        notices.append(f"The length is {values['frames']} frames, not {asked}: Wan makes {stride}n+1 frames.")

    clip = Clip(values["width"], values["height"], values["frames"])
    limits = {
        "width": max_positions * multiple,
        "height": max_positions * multiple,
        "frames": max_positions * stride - 3,
    }
    for name, limit in limits.items():
        if values[name] > limit:
            raise BadInput(f'The field "{name}" is {values[name]}, but this model has positions for {limit}. Lower it.')
    for name, (width, height) in pictures.items():
        if abs(math.log(width * clip.height / (height * clip.width))) > 0.05:
            how = "stretched" if request.recipe == "diffusers" else "cropped"
            notices.append(f'The "{name}" is {width}x{height} and is {how} to {clip.width}x{clip.height}.')
    return request.model_copy(update=values), notices + _training_notices(clip, variant)


def _size_from_picture(request: WanRequest, picture: tuple[int, int], area: int, multiple: int) -> dict[str, int]:
    """The sides that the request leaves out follow the picture's proportions."""
    aspect = picture[0] / picture[1]
    height = request.height or (request.width / aspect if request.width else math.sqrt(area / aspect))
    sides = {"width": height * aspect, "height": height}
    return {
        name: max(multiple, int(side + 1e-6) // multiple * multiple)
        for name, side in sides.items()
        if getattr(request, name) is None
    }


def _training_notices(clip: Clip, variant: Variant) -> list[str]:
    notices = []
    areas = [width * height for width, height in variant.trained_sizes]
    if not 0.8 * min(areas) <= clip.width * clip.height <= 1.2 * max(areas):
        sizes = " and ".join(f"{width}x{height}" for width, height in variant.trained_sizes)
        notices.append(f"{variant.name} was trained on {sizes}; {clip.width}x{clip.height} may look worse.")
    if clip.frames > variant.trained_frames:
        notices.append(
            f"{variant.name} was trained on {variant.trained_frames} frames; {clip.frames} may loop or drift."
        )
    return notices
