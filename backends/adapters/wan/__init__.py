"""Wan 2.2: text or images to an image or a video."""

from backends.adapters.contract import Adapter
from backends.adapters.wan.film import prepare
from backends.adapters.wan.follow_ups import FOLLOW_UPS
from backends.adapters.wan.offers import OFFERS
from backends.adapters.wan.recognition import recognise
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.settings import form_defaults
from backends.adapters.wan.variants import VARIANTS

ADAPTER = Adapter(
    {name: variant.label for name, variant in VARIANTS.items()},
    WanRequest,
    prepare,
    licence="Apache-2.0",
    plainest_request=lambda model, picture: {
        "prompt": "-",
        "image": str(picture) if VARIANTS[model].needs_image else None,
    },
    hub_ids=tuple(variant.hub_id for variant in VARIANTS.values() if variant.hub_id),
    recognise=recognise,
    defaults=form_defaults,
    preset_fields=("recipe", "width", "height", "frames", "steps"),
    phase_labels={
        "encode_video": "Reading the video",
        "join": "Joining the shots",
        "denoise_high": "Denoising, high noise",
        "denoise_low": "Denoising, low noise",
    },
    follow_ups=FOLLOW_UPS,
    offers=OFFERS,
)
