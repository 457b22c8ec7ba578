"""Checks a request with `controls`, and fills its gaps from its recipe and its footage."""

from backends.adapters.cosmos3.components import Components
from backends.adapters.cosmos3.config import EDGE
from backends.adapters.cosmos3.request import NEVER_WITH_CONTROLS, CosmosRequest
from backends.adapters.cosmos3.settings import sampling_values, set_fields
from backends.adapters.cosmos3.sizes import SIZES
from backends.adapters.request import given
from backends.adapters.video.controls.settings import check_fields, filled_values
from backends.errors import BadInput
from backends.media.footage import Footage

TRANSFER_ONLY = ("mask", "mask_prompt", "checkpoint")


def check_controls(request: CosmosRequest) -> None:
    """Refuses fields that contradict each other, before any file is read."""
    for name in set_fields(request, NEVER_WITH_CONTROLS):
        raise BadInput(f'Video to video takes no "{name}". Leave it out, or leave out "controls".', field=name)
    for name, control in request.used_controls.items():
        for field in (f"controls.{name}.{each}" for each in TRANSFER_ONLY if getattr(control, each)):
            raise BadInput(
                f'Only Cosmos Transfer 2.5 takes "{field}". Leave it out, or change the "model".', field=field
            )
    check_fields(request)


def is_guided(request: CosmosRequest) -> bool:
    """diffusers switches guidance off up to 1, and NVIDIA's code only at 1."""
    return given(request.guidance) > 1 if request.recipe == "diffusers" else request.guidance != 1


def fill_in(request: CosmosRequest, source: Footage, found: Components) -> tuple[CosmosRequest, list[str]]:
    """The request with every default but the negative prompt, and notices. `frames` is a name for `max_frames`."""
    names = list(request.used_controls)
    recipe = sampling_values(request, found, "controls")
    if len(names) == 1:
        recipe |= sampling_values(request, found, f"only-{names[0]}")
    for name in ("width", "height", "frames", "video_keep"):
        del recipe[name]
    recipe["resolution"] = request.resolution or ("480" if request.model == EDGE else "720")
    max_frames = min(filter(None, (request.frames, request.max_frames)), default=None)
    if 1 in (len(source), max_frames) and not request.chunk_frames:
        recipe["chunk_frames"] = 1
    values, notices = filled_values(request, source, recipe, SIZES[recipe["resolution"]])
    filled = request.model_copy(update=values | {"frames": None, "max_frames": max_frames, "fps": float(values["fps"])})
    return filled, notices + (_weight_notices(request) if request.stage == "video" else [])


def _weight_notices(request: CosmosRequest) -> list[str]:
    weights = [control.weight for control in request.used_controls.values()]
    if len(weights) == 1 and weights[0] != 1:
        return ['A weight only sets one control against another. To loosen this one, lower "control_guidance".']
    if request.recipe == "diffusers" and len(set(weights)) > 1:
        return ['diffusers gives all controls one weight. Use the recipe "official" to weigh them.']
    return []
