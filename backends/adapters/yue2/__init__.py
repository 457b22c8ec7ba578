"""YuE2: style and lyrics to a score, the score to tokens, and the tokens to a song."""

from backends.adapters.contract import Adapter
from backends.adapters.yue2.geometry import LABEL
from backends.adapters.yue2.request import MODEL, SongRequest
from backends.adapters.yue2.task import prepare

ADAPTER = Adapter({MODEL: LABEL}, SongRequest, prepare, own_field="lyrics")
