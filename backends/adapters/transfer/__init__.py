"""Cosmos Transfer 2.5: a video's edges, depth, segments or blur, and a prompt, to a new video."""

from backends.adapters.contract import Adapter
from backends.adapters.transfer.components import REPO
from backends.adapters.transfer.config import LABEL
from backends.adapters.transfer.request import MODEL, Estimators, TransferRequest
from backends.adapters.transfer.task import prepare, work_ahead

ADAPTER = Adapter(
    {MODEL: LABEL},
    TransferRequest,
    prepare,
    licence="NVIDIA Open Model License (gated: accept it on huggingface.co, and set HF_TOKEN)",
    plainest_request=lambda _, picture: {"prompt": "-", "video": str(picture)},
    hub_ids=(REPO, *Estimators().model_dump().values()),
    editions=("distilled",),
    own_field="video_path",
    work_ahead=work_ahead,
)
