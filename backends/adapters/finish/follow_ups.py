"""What finishing can make of a result: a better picture or video, and a soundtrack of a song."""

from typing import Any

from backends.adapters.contract import FollowUp, Result
from backends.adapters.finish.request import MODEL
from backends.adapters.video.finishing.assembly import STARTER
from backends.adapters.video.finishing.request import MAX_HEIGHT

TAB = "transfer"
FULL_HD = 1080
SMOOTH_FPS = 30
LARGEST_FACTOR = 4


def _finish(result: Result) -> dict[str, Any] | None:
    """Proposes twice the rate of a clip that is not smooth yet, and Full HD if the upscaler reaches that."""
    if result.kind == "sound":
        return None
    made = {**result.request, **{name: value for name, value in (result.request.get("finish") or {}).items() if value}}
    finish: dict[str, Any] = {}
    if result.kind == "video" and (made.get("fps") or SMOOTH_FPS) < SMOOTH_FPS:
        finish["fps"] = 2 * made["fps"]
    height = made.get("height") or 0
    if result.kind == "image" and height:
        finish["height"] = min(2 * height, MAX_HEIGHT)
    elif height:
        width = result.request.get("width") or 0
        is_upright = 0 < width < (result.request.get("height") or 0)
        target = 2 * round(FULL_HD * result.request["height"] / width / 2) if is_upright else FULL_HD
        if height < target:
            finish["height"] = min(target, LARGEST_FACTOR * height, MAX_HEIGHT)
    if result.request.get("model") == STARTER:
        finish |= {"interpolator": "flow"} if "fps" in finish else {}
        finish |= {"upscaler": "lanczos"} if "height" in finish else {}
    return {"model": MODEL, "video": str(result.path), "finish": finish}


def _soundtrack(result: Result) -> dict[str, Any] | None:
    return {"finish": {"audio": str(result.path)}} if result.kind == "sound" else None


FOLLOW_UPS = (FollowUp("Finish", TAB, _finish), FollowUp("Use as soundtrack", "video", _soundtrack))
