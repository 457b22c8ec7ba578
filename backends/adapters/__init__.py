"""The model families. A new one is a package here and a row in `ADAPTERS`."""

from pathlib import Path
from typing import Any

from backends.adapters import cosmos3, finish, transfer, wan, yue2
from backends.adapters.contract import Adapter
from backends.adapters.request import Request, nearest
from backends.errors import BadInput

ADAPTERS = (wan.ADAPTER, cosmos3.ADAPTER, yue2.ADAPTER, transfer.ADAPTER, finish.ADAPTER)
MODELS = {model: label for adapter in ADAPTERS for model, label in adapter.models.items()}


def adapter_for(model: str) -> Adapter:
    """The family that has this model. An unknown name is refused, with the nearest one."""
    for adapter in ADAPTERS:
        if model in adapter.models:
            return adapter
    raise BadInput(f'The field "model" is {model[:80]!r}, which is unknown. {nearest(model, MODELS)}')


def parse_request(data: dict[str, Any], base: Path) -> Request:
    """Checks a request's JSON. Its relative paths start from `base`."""
    named = {key.strip().lower(): value for key, value in data.items()}
    model = named.get("model")
    for adapter in ADAPTERS:
        if "model" not in named and adapter.own_field in named:
            model = next(iter(adapter.models))
            data = data | {"model": model}
    if not isinstance(model, str):
        raise BadInput(f'The request needs the field "model". Use one of: {", ".join(MODELS)}.')
    return adapter_for(model.strip().lower()).request_type.parse(data, base)
