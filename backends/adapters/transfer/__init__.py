"""Cosmos Transfer 2.5: a video's edges, depth, segments or blur, and a prompt, to a new video."""

from backends.adapters.contract import Adapter
from backends.adapters.transfer.geometry import LABEL
from backends.adapters.transfer.request import MODEL, TransferRequest
from backends.adapters.transfer.task import prepare, work_ahead

ADAPTER = Adapter({MODEL: LABEL}, TransferRequest, prepare, own_field="video_path", work_ahead=work_ahead)
