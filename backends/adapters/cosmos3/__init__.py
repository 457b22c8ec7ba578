"""Cosmos 3 Nano: text, an image or a video to an image or a video, with or without sound."""

from backends.adapters.contract import Adapter
from backends.adapters.cosmos3.components import NF4, OFFICIAL
from backends.adapters.cosmos3.config import LABEL
from backends.adapters.cosmos3.recognition import recognise
from backends.adapters.cosmos3.request import MODEL, CosmosRequest
from backends.adapters.cosmos3.settings import form_defaults
from backends.adapters.cosmos3.task import prepare

ADAPTER = Adapter(
    {MODEL: LABEL},
    CosmosRequest,
    prepare,
    licence="OpenMDW-1.1",
    recognise=recognise,
    plainest_request=lambda *_: {"prompt": "-"},
    hub_ids=(OFFICIAL, NF4),
    defaults=form_defaults,
)
