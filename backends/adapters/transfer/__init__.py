"""Cosmos Transfer 2.5: a video's edges, depth, segments or blur, and a prompt, to a new video."""

from functools import partial
from typing import Any

from backends.adapters.contract import Adapter, FollowUp, Result
from backends.adapters.offer import Offer
from backends.adapters.transfer.components import REPO
from backends.adapters.transfer.config import LABEL
from backends.adapters.transfer.recognition import recognise
from backends.adapters.transfer.request import MODEL, TransferRequest
from backends.adapters.transfer.settings import SIZES
from backends.adapters.transfer.task import prepare
from backends.adapters.video.controls.request import Estimators
from backends.adapters.video.controls.task import PHASE_LABELS, lower_resolutions, shorter_chunks, work_ahead
from backends.media.tags import result_fps

EXAMPLE_PROMPTS = (
    "The same street on a rainy night. Wet asphalt mirrors the traffic lights and the shop windows.",
    "A winter morning after heavy snow, under a low sun that throws long blue shadows.",
    "A bright workshop with steel benches, white walls and even light from the ceiling.",
)


def _restyle(result: Result) -> dict[str, Any] | None:
    if result.kind != "video":
        return None
    fields: dict[str, Any] = {"model": MODEL, "video": str(result.path), "prompt": result.prompt}
    rate = result_fps(result.request)
    if rate and result.path.is_dir():  # Frames are taken to be at the job's rate.
        fields["fps"] = round(rate)
    return fields


ADAPTER = Adapter(
    {MODEL: LABEL},
    TransferRequest,
    prepare,
    licence="NVIDIA Open Model License (gated: accept it on huggingface.co, and set HF_TOKEN)",
    recognise=recognise,
    plainest_request=lambda _, picture: {"prompt": "-", "video": str(picture)},
    hub_ids=(REPO, *Estimators().model_dump().values()),
    editions=("distilled",),
    own_field="video_path",
    work_ahead=work_ahead,
    tab="transfer",
    preset_fields=("recipe", "resolution", "chunk_frames", "steps"),
    phase_labels=PHASE_LABELS | {"style": "Reading the style picture"},
    offers=(
        Offer(
            "transfer",
            MODEL,
            "New light, weather or style, with the same shapes",
            button="Restyle",
            start={"controls": {"edge": {}}, "compare_source": True},
            examples=[{"prompt": prompt} for prompt in EXAMPLE_PROMPTS],
            needs=("video", "prompt"),
            small_print="Built on NVIDIA Cosmos. Its licence requires NVIDIA's guardrail, which also pixelates faces.",
        ),
    ),
    sizes=partial(lower_resolutions, sizes=SIZES),
    lengths=shorter_chunks,
    follow_ups=(FollowUp("Restyle", "transfer", _restyle),),
)
