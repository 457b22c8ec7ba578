"""From a Wan request to its task: one clip, or a film in which A14B's text and image models take turns."""

from dataclasses import replace
from typing import Any

from backends.adapters.contract import Context, Task
from backends.adapters.request import Request, nearest
from backends.adapters.video.film import Family, prepare_film
from backends.adapters.video.finishing.assembly import finished
from backends.adapters.wan.request import Files, WanRequest, WanShot
from backends.adapters.wan.settings import recipe_of, side_multiple
from backends.adapters.wan.task import prepare_clip
from backends.adapters.wan.variants import VARIANTS
from backends.errors import BadInput

TEXT_A14B = "wan22-t2v-a14b"
IMAGE_A14B = "wan22-i2v-a14b"


def prepare(request: Request, context: Context) -> Task:
    """Checks a request, finds its files and fills in its defaults."""
    assert isinstance(request, WanRequest)
    if request.strength is not None and not request.video:
        raise BadInput('The field "strength" needs a "video" to restyle. Add one, or leave it out.', field="strength")
    if not (request.shots or request.video or request.join):
        clip = prepare_clip(request, context)
        return finished(replace(clip, notices=(*clip.notices, *_unused_notices(request))), context)
    recipe = recipe_of(request)
    family = Family[WanRequest](
        lambda clip, continues: prepare_clip(clip, context, continues),
        fps=recipe["fps"],
        area=recipe["width"] * recipe["height"],
        multiple=side_multiple(request.model),
        base=_for_the_shots_model,
    )
    return finished(prepare_film(request, context, family), context)


def _unused_notices(request: WanRequest) -> list[str]:
    return [
        f'"{name}" does nothing without "shots" or a "video" to go on from.'
        for name in ("motion_frames", "hold_colour")
        if getattr(request, name) is not None
    ]


def _for_the_shots_model(request: WanRequest, shot: WanShot, continues: bool) -> WanRequest:
    """Another model leaves the request's weights behind, but for those that the two share."""
    model = shot.model or _model_for(request, shot, continues)
    if model not in VARIANTS:
        raise BadInput(
            f'The field "model" is {model[:80]!r}, which is not Wan. {nearest(model, VARIANTS)}', field="model"
        )
    if model == request.model:
        return request
    own = request.files
    has_same_vae = VARIANTS[model].vae_name == VARIANTS[request.model].vae_name
    files = Files.model_construct(text_encoder=own.text_encoder, vae=own.vae if has_same_vae else None)
    changes: dict[str, Any] = {"model": model, "checkpoint": None, "files": files}
    if request.checkpoint or own.transformer or own.transformer_2:
        changes["lightning_loras"] = None  # Those weights may have them merged in, and the default ones do not.
        changes["boundary"] = None if request.boundary in (0, 1) else request.boundary
    return request.model_copy(update=changes)


def _model_for(request: WanRequest, shot: WanShot, continues: bool) -> str:
    """Footage that is restyled gives either model all that it needs."""
    has_picture = bool(shot.image or request.image)
    restyles = request.strength is not None
    if request.model == TEXT_A14B and (has_picture or (continues and not restyles)):
        return IMAGE_A14B
    if request.model == IMAGE_A14B and shot.cut and not (has_picture or restyles):
        return TEXT_A14B
    return request.model
