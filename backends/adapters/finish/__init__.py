"""Finishing by itself: any clip on disk to a higher rate, a larger size, a loop or a soundtrack."""

from backends.adapters.contract import Adapter
from backends.adapters.finish.follow_ups import FOLLOW_UPS, TAB
from backends.adapters.finish.recognition import recognise
from backends.adapters.finish.request import MODEL, FinishRequest
from backends.adapters.finish.task import prepare
from backends.adapters.offer import Offer

ADAPTER = Adapter(
    {MODEL: "Finish"},
    FinishRequest,
    prepare,
    licence="MIT (RIFE) and BSD-3-Clause (Real-ESRGAN)",
    recognise=recognise,
    plainest_request=lambda _, picture: {
        "video": str(picture),
        "finish": {"fps": 32, "interpolator": "rife", "height": 1080, "upscaler": "realesrgan"},
    },
    tab=TAB,
    phase_labels={
        "interpolate": "Adding frames",
        "upscale": "Upscaling",
        "loop": "Making the loop",
        "export": "Saving",
    },
    follow_ups=FOLLOW_UPS,
    offers=(Offer(TAB, MODEL, "Smoother, larger, looped or with music", button="Finish", needs=("video", "finish")),),
)
