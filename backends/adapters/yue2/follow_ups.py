"""The jobs that YuE2 can make of an earlier song."""

from typing import Any

from backends.adapters.contract import FollowUp, Result
from backends.adapters.yue2.request import MODEL
from backends.adapters.yue2.take import TAKE_FILE


def _go_on(result: Result) -> dict[str, Any] | None:
    """The take has the score, so the new request needs neither that nor the recording. Its seed is drawn anew."""
    folder = result.path.parent
    if result.request.get("model") != MODEL or result.kind != "sound" or not (folder / TAKE_FILE).is_file():
        return None
    left_out = dict.fromkeys(("abc", "cover", "seed", "keep_seconds"))
    return {**result.request, **left_out, "continue_from": str(folder)}


FOLLOW_UPS = (FollowUp("Continue", "music", _go_on),)
