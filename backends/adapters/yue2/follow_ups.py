"""The jobs that YuE2 can make of an earlier song."""

from collections.abc import Mapping
from typing import Any

from backends.adapters.contract import FollowUp, Result
from backends.adapters.yue2.protocol import FRAMES_PER_SECOND
from backends.adapters.yue2.request import MODEL
from backends.adapters.yue2.take import TAKE_FILE


def longest_length(request: Mapping[str, Any]) -> dict[str, float]:
    """A filled-in request's `max_tokens`, as the field that people set."""
    tokens = ((request.get("config") or {}).get("semantic") or {}).get("max_tokens")
    return {"max_minutes": round(tokens / FRAMES_PER_SECOND / 60, 4)} if tokens else {}


def _go_on(result: Result) -> dict[str, Any] | None:
    """The take has the score and the sampling, so the new request needs neither. Its seed is drawn anew."""
    folder = result.path.parent
    if result.request.get("model") != MODEL or result.kind != "sound" or not (folder / TAKE_FILE).is_file():
        return None
    left_out = dict.fromkeys(("abc", "cover", "seed", "keep_seconds", "config", "cfg_scale"))
    return {**result.request, **left_out, **longest_length(result.request), "continue_from": str(folder)}


FOLLOW_UPS = (FollowUp("Continue", "music", _go_on),)
