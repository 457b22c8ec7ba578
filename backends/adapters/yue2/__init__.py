"""YuE2: style and lyrics to a score, the score to tokens, and the tokens to a song."""

from collections.abc import Iterator, Mapping
from typing import Any

import presets
from backends.adapters.contract import Adapter
from backends.adapters.offer import Offer
from backends.adapters.reductions import Reduction
from backends.adapters.yue2.components import LICENCE, MODEL_REPO
from backends.adapters.yue2.config import LABEL
from backends.adapters.yue2.follow_ups import FOLLOW_UPS, longest_length
from backends.adapters.yue2.protocol import FRAMES_PER_SECOND
from backends.adapters.yue2.recognition import recognise
from backends.adapters.yue2.request import MODEL, SongRequest
from backends.adapters.yue2.task import prepare


def _shorter_songs(request: Mapping[str, Any]) -> Iterator[Reduction]:
    """In steps of half a minute."""
    minutes = request["config"]["semantic"]["max_tokens"] / FRAMES_PER_SECOND / 60
    for halves in range(round(2 * minutes) - 1, 1, -1):
        yield Reduction({"max_minutes": halves / 2}, f"at most {halves / 2:g} minutes", halves / 2 / minutes)


ADAPTER = Adapter(
    {MODEL: LABEL},
    SongRequest,
    prepare,
    licence="CC BY-NC 4.0 (non-commercial)",
    plainest_request=lambda *_: {"style": "", "lyrics": ""},
    hub_ids=(MODEL_REPO,),
    own_field="lyrics",
    tab="music",
    preset_fields=("recipe", "max_minutes"),
    phase_labels={
        "listen": "Listening to the recording",
        "transcribe": "Writing down its melody",
        "score": "Writing the score",
        "tokens": "Writing the song",
        "condition": "Reading the song",
        "solve": "Rendering",
    },
    lengths=_shorter_songs,
    follow_ups=FOLLOW_UPS,
    recognise=recognise,
    offers=(
        Offer(
            "music",
            MODEL,
            "Songs from a style and lyrics, from a score, or as a cover",
            button="Make a song",
            start={"style": "", "lyrics": ""},
            leaves_out=("config.semantic.max_tokens",),
            needs=("style",),
            examples=tuple(presets.song_examples().values()),
            small_print=LICENCE,
            as_asked=longest_length,
        ),
    ),
)
