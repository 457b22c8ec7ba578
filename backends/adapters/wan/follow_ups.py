"""The jobs that Wan can make of an earlier result."""

import math
from collections.abc import Mapping
from typing import Any

from backends.adapters.contract import FollowUp, Result
from backends.adapters.wan.film import IMAGE_A14B, TEXT_A14B
from backends.adapters.wan.offers import RESTYLING
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.settings import can_continue, recipe_of, side_multiple, usual_motion_frames
from backends.adapters.wan.variants import VARIANTS

FIVE_B = "wan22-ti2v-5b"
CONTINUES_ITSELF = "cosmos3"
"""The models whose names start so have their own "Continue"."""
WEIGHTS = ("model", "recipe", "checkpoint", "files", "loras", "svi_loras", "boundary")
SAMPLING = ("negative_prompt", "steps", "guidance", "guidance_2", "shift", "sampler", "motion_frames")
REFINING = 0.25
FEW_STEP_REFINING = 0.35
"""The last of three or four steps."""
STARTER_GROWTH = 1.25


def _animate(result: Result) -> dict[str, Any] | None:
    """With the result's own model if that takes a picture, so that nothing more is downloaded."""
    if result.kind != "image":
        return None
    variant = VARIANTS.get(result.request.get("model", ""))
    own = _settings(result.request, "speed", "width", "height") if variant and variant.takes_image else None
    return (own or _presets_model(result)) | {"image": str(result.path), "prompt": result.prompt}


def _continue(result: Result) -> dict[str, Any] | None:
    """With the result's own model if that can, and finished as the result was."""
    made = result.request
    if result.kind != "video" or made.get("model", "").startswith(CONTINUES_ITSELF):
        return None
    variant = VARIANTS.get(made.get("model", ""))
    fields = _presets_model(result)
    if variant and can_continue(variant):
        fields = _settings(made, "speed", "width", "height", "fps", "finish")
    last_shot = (made.get("shots") or [{}])[-1]
    return fields | {"video": str(result.path), "join": True, "prompt": last_shot.get("prompt") or result.prompt}


def _refine(result: Result) -> dict[str, Any] | None:
    """The last steps again, at the largest size that the model was trained on and at the exact speed."""
    made = result.request
    if result.kind == "sound":
        return None
    fields: dict[str, Any] = {"model": FIVE_B, "prompt": result.prompt}
    if made.get("model") in VARIANTS:
        fields |= _settings(made, "fps", "finish")
        loops = (made.get("finish") or {}).get("loop")
        if loops:  # Closing it again would shorten or double it.
            fields["finish"] = made["finish"] | {"loop": None, "loop_style": None}
        # A result that starts with other footage, or loops, no longer lines up with its shots and pictures.
        if not (made.get("video") and made.get("strength") is None) and not loops:
            fields |= _taken(made, "prompt", "image", "last_image", "frames", "shots")
        if "shots" in fields and made["model"] == TEXT_A14B and made.get("strength") is None:
            fields["motion_frames"] = usual_motion_frames(IMAGE_A14B, made.get("recipe", "official"))
    strength = FEW_STEP_REFINING if fields.get("recipe") in ("lightning", "svi") else REFINING
    return fields | _larger(made, fields["model"]) | {"video": str(result.path), "strength": strength}


def _restyle(result: Result) -> dict[str, Any] | None:
    """Wan's own clips, with the weights that made them, so that nothing more is downloaded."""
    if result.kind != "video" or result.request.get("model") not in VARIANTS:
        return None
    return _settings(result.request) | {"video": str(result.path), "prompt": result.prompt, "strength": RESTYLING}


def _presets_model(result: Result) -> dict[str, Any]:
    variant = VARIANTS.get(result.preset.get("model", ""))
    if variant and variant.takes_image:
        return _taken(result.preset, "model", "recipe")
    is_quick = result.preset.get("recipe") == "lightning"
    return {"model": IMAGE_A14B, "recipe": "lightning"} if is_quick else {"model": FIVE_B}


def _settings(made: Mapping[str, Any], *more: str) -> dict[str, Any]:
    """A Wan result's weights and sampling. What its recipe filled in is left to it, since it may yet be changed."""
    request = WanRequest.model_construct(**_taken(made, "model", "recipe", "sampler", "lightning_loras"))
    files = made.get("files") or {}
    has_own = made.get("checkpoint") or files.get("transformer") or files.get("transformer_2")
    usual = {"guidance_2": made.get("guidance")} | recipe_of(request)
    if not (request.is_few_step and made.get("loras")):  # With LoRAs it follows their names.
        usual["lightning_loras"] = request.is_few_step and not has_own
    changed = [name for name in (*SAMPLING, "lightning_loras") if made.get(name) != usual.get(name)]
    return _taken(made, *WEIGHTS, *changed, *more)


def _taken(request: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: request[name] for name in names if request.get(name) not in (None, [], ())}


def _larger(request: Mapping[str, Any], model: str) -> dict[str, int]:
    if not (request.get("width") and request.get("height")):
        return {}
    variant = VARIANTS[model]
    area = max(width * height for width, height in variant.trained_sizes)
    if variant.folder:  # The starter knows one size, and bears a little more.
        area = round(area * STARTER_GROWTH**2)
    scale = max(1.0, math.sqrt(area / (request["width"] * request["height"])))
    multiple = side_multiple(variant.name)
    return {side: max(1, round(request[side] * scale / multiple)) * multiple for side in ("width", "height")}


FOLLOW_UPS = (
    FollowUp("Animate", "video", _animate),
    FollowUp("Continue", "video", _continue),
    FollowUp("Refine", "transfer", _refine),
    FollowUp("Restyle", "transfer", _restyle),
)
