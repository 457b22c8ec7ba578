"""What reading NVIDIA's request files takes, for either Cosmos family."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr

from backends.adapters.paths import locate
from backends.adapters.request import Request
from backends.errors import BadInput
from backends.files import parse_json, read_text
from backends.units import MIB

RENAMED_IN_CONTROLS = {
    "control_path": "video",
    "control_weight": "weight",
    "mask_path": "mask",
    "preset_edge_threshold": "threshold",
    "preset_blur_strength": "strength",
    "control_prompt": "prompt",
}


Respelled = tuple[dict[str, Any], tuple[str, ...]]
"""Our fields, and the names of NVIDIA's that were dropped."""


class NvidiaRequest(Request):
    """One that may also be written as NVIDIA's code takes it."""

    _ignored: tuple[str, ...] = PrivateAttr(default=())

    @staticmethod
    def respelled(data: dict[str, Any], base: Path) -> Respelled:
        """A request of our own comes back as it is."""
        raise NotImplementedError

    @classmethod
    def parse(cls, data: dict[str, Any], base: Path) -> Self:
        """Ours, or one of NVIDIA's request files."""
        fields, ignored = cls.respelled(data, base)
        request = super().parse(fields, base)
        request._ignored = ignored
        return request

    @property
    def ignored_notices(self) -> list[str]:
        """For the fields of NVIDIA's that it had, and that change nothing."""
        names = '", "'.join(self._ignored)
        return [f'These fields have no effect here: "{names}".'] if names else []


def lower_case(fields: object, name: str = "") -> dict[str, Any]:
    """An object's fields under their names in lower case, without those that are null."""
    if not isinstance(fields, dict):
        raise BadInput(f'The field "{name}" must be an object, written {{...}}.')
    named = [(key.strip().lower(), value) for key, value in fields.items() if value is not None]
    for key, count in Counter(key for key, _ in named).most_common(1):
        if count > 1:
            raise BadInput(f'The request has the field "{key[:80]}" twice. Keep one.')
    return dict(named)


def renamed(fields: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Where a setting is there under both names, as a batch's template can make it, NVIDIA's wins."""
    ours = {name: value for name, value in fields.items() if name not in names}
    return ours | {names[name]: value for name, value in fields.items() if name in names}


def refuse_addresses(fields: Mapping[str, Any], prefix: str = "") -> None:
    """NVIDIA's code downloads what a path names. Shoehorn fetches only weights."""
    for name, value in fields.items():
        if name.endswith(("_path", "_file")) and isinstance(value, str) and "://" in value:
            raise BadInput(
                f'The field "{prefix}{name}" is an address, {value[:300]}. Download that file, and give its path.'
            )


def take_controls(fields: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Removes NVIDIA's controls from `fields`, and lays them over our "controls". `names` maps theirs to ours."""
    controls = lower_case(fields.pop("controls", {}), "controls")
    for theirs, ours in names.items():
        if theirs in fields:
            control = lower_case(fields.pop(theirs), theirs)
            refuse_addresses(control, f"{theirs}.")
            controls[ours] = lower_case(controls.get(ours, {}), ours) | renamed(control, RENAMED_IN_CONTROLS)
    return controls


def text_in(path: object, field: str, base: Path, compacts_json: bool = False) -> str:
    """The prompt in the file that a field names. `compacts_json` puts a .json file on one line."""
    try:
        if not isinstance(path, str):
            raise ValueError("is not a path")
        file = locate(path, base)
    except ValueError as error:
        raise BadInput(f'The field "{field}" {error}.') from error
    text = read_text(file, MIB).strip()
    return json.dumps(parse_json(text, file)) if compacts_json and file.suffix.lower() == ".json" else text
