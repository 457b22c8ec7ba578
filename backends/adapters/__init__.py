"""The model families. A new one is a package here and a row in `ADAPTERS`."""

from pathlib import Path
from typing import Any

from backends.adapters import cosmos3, wan, yue2
from backends.adapters.contract import Adapter
from backends.adapters.request import Request, nearest
from backends.errors import BadInput

ADAPTERS = (wan.ADAPTER, cosmos3.ADAPTER, yue2.ADAPTER)
MODELS = {model: label for adapter in ADAPTERS for model, label in adapter.models.items()}


def adapter_for(model: str) -> Adapter:
    for adapter in ADAPTERS:
        if model in adapter.models:
            return adapter
    raise BadInput(f'The field "model" is {model[:80]!r}, which is unknown. {nearest(model, MODELS)}')


def parse_request(data: dict[str, Any], base: Path) -> Request:
    named = {key.strip().lower(): value for key, value in data.items()}
    model = named.get("model")
    if "model" not in named and "lyrics" in named:  # YuE2's own request files name no model.
        model, data = yue2.MODEL, data | {"model": yue2.MODEL}
    if not isinstance(model, str):
        raise BadInput(f'The request needs the field "model". Use one of: {", ".join(MODELS)}.')
    return adapter_for(model.strip().lower()).request_type.parse(data, base)
