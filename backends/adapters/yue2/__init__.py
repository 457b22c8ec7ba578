"""YuE2: style and lyrics to a score, the score to tokens, and the tokens to a song."""

from backends.adapters.contract import Adapter
from backends.adapters.yue2.components import MODEL_REPO
from backends.adapters.yue2.config import LABEL
from backends.adapters.yue2.request import MODEL, SongRequest
from backends.adapters.yue2.task import prepare

ADAPTER = Adapter(
    {MODEL: LABEL},
    SongRequest,
    prepare,
    licence="CC BY-NC 4.0 (non-commercial)",
    plainest_request=lambda *_: {"style": "", "lyrics": ""},
    hub_ids=(MODEL_REPO,),
    own_field="lyrics",
)
