"""Cosmos 3 Nano and Edge: images, video and sound, video to video, and a world model that follows or finds actions."""

from backends.adapters.contract import Adapter
from backends.adapters.cosmos3.components import NF4, OFFICIAL, OFFICIAL_EDGE
from backends.adapters.cosmos3.config import LABELS
from backends.adapters.cosmos3.modes import lower_lengths, lower_sizes, prepare
from backends.adapters.cosmos3.offers import FOLLOW_UPS, OFFERS
from backends.adapters.cosmos3.recognition import recognise
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.cosmos3.settings import form_defaults
from backends.adapters.video.controls.request import Estimators
from backends.adapters.video.controls.task import PHASE_LABELS, work_ahead

ADAPTER = Adapter(
    LABELS,
    CosmosRequest,
    prepare,
    licence="OpenMDW-1.1",
    plainest_request=lambda *_: {"prompt": "-", "guardrail": False},
    hub_ids=(OFFICIAL, NF4, OFFICIAL_EDGE, *Estimators().model_dump().values()),
    defaults=form_defaults,
    own_field="model_mode",
    work_ahead=work_ahead,
    preset_fields=("recipe", "width", "height", "frames", "steps"),
    phase_labels=PHASE_LABELS,
    sizes=lower_sizes,
    lengths=lower_lengths,
    follow_ups=FOLLOW_UPS,
    offers=OFFERS,
    recognise=recognise,
)
