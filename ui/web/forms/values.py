"""Walks a form's values along the descriptions of its fields."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from backends.adapters.description import Description
from ui.web.forms.offers import Descriptions
from ui.web.forms.state import Json, as_number

NUMBER_WIDGETS = ("number", "slider", "seed")


def cleaned(descriptions: Descriptions, typed: object) -> Json:
    """Only the described fields that are not empty, with their numbers read."""
    values = typed if isinstance(typed, Mapping) else {}
    filled = (each for each in descriptions if not _is_blank(values.get(each.name, "")))
    return {each.name: _clean(each, values[each.name]) for each in filled}


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _clean(description: Description, value: Any) -> Any:
    if value is None:
        return None
    if description.children and isinstance(value, list):
        return [cleaned(description.children, item) for item in value]
    if description.children and isinstance(value, Mapping):
        return cleaned(description.children, value)
    if description.widget == "numbers" and isinstance(value, str):
        return [as_number(word) for word in split_list(value)]
    return as_number(value) if description.widget in NUMBER_WIDGETS or description.is_whole else value


def split_list(typed: str) -> list[str]:
    """Values with spaces, semicolons or commas between them. Beside other separators, "2,5" is one number."""
    typed = typed.strip(" []")
    return list(filter(None, re.split(r"[,;]?\s+|;" if re.search(r"[\s;]", typed) else ",", typed)))


def applying(descriptions: Descriptions, values: Json, outer: Json) -> Iterator[tuple[Description, Json]]:
    """The fields whose conditions hold, each with the values that its own parts' conditions are tested on."""
    known = outer | {each.name: each.default for each in descriptions if each.default is not None}
    known |= {name: value for name, value in values.items() if value is not None}
    # A field that does not apply must not keep another one on or off.
    idle = {each.name: each.default for each in descriptions if not each.applies(known)}
    settled = known | idle
    return ((each, settled) for each in descriptions if each.applies(settled))


def applied(descriptions: Descriptions, values: Json, outer: Json) -> Json:
    """Without the values of fields that do not apply."""
    kept = {}
    for each, known in applying(descriptions, values, outer):
        value = values.get(each.name)
        if each.children and isinstance(value, list):
            value = [applied(each.children, item, known) for item in value] or None
        elif each.children and isinstance(value, dict):
            value = applied(each.children, value, known)
            if not value and each.group != "controls":  # There, an empty object is one that is switched on.
                continue
        if value is not None:
            kept[each.name] = value
    return kept


def by_path(values: Json, prefix: str = "") -> Json:
    """Nested objects and their lists as one, with names such as "finish.audio" and "loras.0.path"."""
    flat: Json = {}
    for name, value in values.items():
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        flat |= by_path(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def with_value(values: Any, path: list[str], value: object) -> Any:
    """A copy with the field at a path, such as ["loras", "0", "strength"], set."""
    if not path:
        return value
    name, *rest = path
    if isinstance(values, list):
        return [with_value(item, rest, value) if str(index) == name else item for index, item in enumerate(values)]
    values = values if isinstance(values, dict) else {}
    return values | {name: with_value(values.get(name), rest, value)}
