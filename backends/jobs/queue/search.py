"""What a job is filed and found under: its tab and its words."""

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from backends.adapters import ADAPTERS, MODELS

SEARCHED_TEXTS = ("prompt", "style", "tags", "lyrics", "name")
MAX_SEARCH_WORDS = 20


@dataclass(frozen=True)
class Filter:
    """Narrows the jobs that have ended. What is left empty narrows nothing."""

    search: str = ""
    tab: str = ""
    status: str = ""
    model: str = ""
    is_favourite: bool = False

    @property
    def words(self) -> list[str]:
        """As they are compared."""
        return plain(self.search).split()[:MAX_SEARCH_WORDS]


def plain(text: str) -> str:
    """Without letter case or accents."""
    letters = unicodedata.normalize("NFKD", text.encode(errors="replace").decode().casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def tab_of(request: Mapping[str, Any]) -> str:
    """The tab that makes such a job. Of several that offer its model, the one whose own fields it has."""
    offers = [offer for adapter in ADAPTERS for offer in adapter.offers if offer.model == request.get("model")]
    fitting = [offer for offer in offers if all(request.get(name) for name in offer.start)]
    return max(fitting or offers, key=lambda offer: len(offer.start)).tab if offers else "video"


def words_of(request: Mapping[str, Any]) -> str:
    """What the user wrote or chose. Negative prompts and numbers would match nearly every job."""
    model = str(request.get("model", ""))
    return plain("\n".join([model, MODELS.get(model, ""), *_texts(request)]))


def _texts(request: Mapping[str, Any]) -> Iterator[str]:
    yield from (request[name] for name in SEARCHED_TEXTS if isinstance(request.get(name), str))
    yield from (PureWindowsPath(lora["path"]).stem for lora in request.get("loras") or ())
    for shot in request.get("shots") or ():
        yield from _texts(shot)
