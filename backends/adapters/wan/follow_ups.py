"""The jobs that Wan can make of an earlier result."""

from typing import Any

from backends.adapters.contract import FollowUp, Result


def _animate(result: Result) -> dict[str, Any] | None:
    if result.kind != "image":
        return None
    is_quick = result.preset.get("recipe") == "lightning"
    fields = {"model": "wan22-i2v-a14b", "recipe": "lightning"} if is_quick else {"model": "wan22-ti2v-5b"}
    return fields | {"image": str(result.path), "prompt": result.prompt}


FOLLOW_UPS = (FollowUp("Send to Image / Video", "video", _animate),)
