"""Cosmos 3 on the page: its forms, and what it can make of its own results."""

from collections.abc import Mapping
from typing import Any

from backends.adapters.contract import FollowUp, Result
from backends.adapters.cosmos3.actions.clip import usual_rate
from backends.adapters.cosmos3.actions.domains import DOMAINS
from backends.adapters.cosmos3.actions.request import Actions
from backends.adapters.cosmos3.config import EDGE, LABELS, NANO
from backends.adapters.cosmos3.request import NEVER_WITH_CONTROLS, ONLY_WITH_CONTROLS
from backends.adapters.cosmos3.settings import TRAINED_FRAMES
from backends.adapters.cosmos3.sizes import VIDEO_SIZES
from backends.adapters.offer import Offer
from backends.adapters.video.source_clip import rate_for
from backends.media.footage import Footage

PURPOSES = {NANO: "The real world, with sound, camera paths and robots", EDGE: "A small, quick world model"}
USUAL_FPS = 24
KEPT = ("model", "recipe", "checkpoint", "files", "speed", "width", "height", "fps", "sound", "guardrail", "finish")
SAMPLING = ("steps", "guidance", "shift")


def _rate(fields: Mapping[str, Any], video: Footage | None, usual: float) -> float:
    if isinstance(actions := fields.get("actions"), dict):
        domain = DOMAINS.get(str(actions.get("domain")), DOMAINS[Actions().domain])
        return usual_rate(domain, video if actions.get("mode") == "inverse_dynamics" else None, usual)
    return rate_for(video, usual) if video and (fields.get("join") or fields.get("shots")) else usual


def _settled(fields: Mapping[str, Any]) -> tuple[str, ...]:
    if not isinstance(actions := fields.get("actions"), dict):
        return ()
    return ("width", "height", "frames") if actions.get("file") else ("width", "height")


OFFERS = (
    *(
        Offer(
            "video",
            model,
            purpose,
            leaves_out=ONLY_WITH_CONTROLS,
            sizes={f"{name}p": sizes[0] for name, sizes in reversed(VIDEO_SIZES.items())},
            rate=_rate,
            settled=_settled,
            longest_seconds=TRAINED_FRAMES / USUAL_FPS,
            makes_images=True,
        )
        for model, purpose in PURPOSES.items()
    ),
    Offer(
        "transfer",
        NANO,
        "New light, weather or style, by NVIDIA's newer model",
        start={"controls": {"edge": {}}},
        leaves_out=(*NEVER_WITH_CONTROLS, "frames"),
        needs=("video", "prompt"),
    ),
)


def _continue(result: Result) -> dict[str, Any] | None:
    made = result.request
    if result.kind != "video" or made.get("model") not in LABELS:
        return None
    names = KEPT if made.get("controls") or made.get("actions") else (*KEPT, *SAMPLING)
    fields = {name: made[name] for name in names if made.get(name) is not None}
    last_shot = (made.get("shots") or [{}])[-1]
    return fields | {"video": str(result.path), "join": True, "prompt": last_shot.get("prompt") or result.prompt}


FOLLOW_UPS = (FollowUp("Continue", "video", _continue),)
