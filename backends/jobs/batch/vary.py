"""`vary`: lists of values by field, which make one request of each combination."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from backends.errors import BadInput
from backends.files import MAX_JSON_DEPTH
from backends.jobs.planning import VARY

EXAMPLE = '{"seed": [1, 2], "prompt": ["rain", "snow"]}'
OWN_PROMPT = "{prompt}"
CLIP_FIELDS = ("video", "video_path", "image")
CHANGING_LAST = ("prompt", "negative_prompt", "seed")
"""A clip's controls depend on none of these, so its items follow one another while those are in the cache."""
SHORT_VALUE = re.compile(r"[\w.+-]{1,20}")


@dataclass(frozen=True)
class Combination:
    """One value of each list."""

    fields: dict[str, Any]
    """The whole request."""
    values: dict[str, Any]
    label: str
    """Tells its folder from those of the other combinations."""


@dataclass(frozen=True)
class Variations:
    """A request without its `vary`, and the lists by paths such as "controls.edge.weight"."""

    fields: dict[str, Any]
    lists: dict[str, list[Any]]

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Variations":
        """A request that has no `vary` has one combination."""
        found = [value for name, value in fields.items() if normal(name) == VARY and value is not None]
        if len(found) > 1:
            raise BadInput(f'The request has the field "{VARY}" twice. Keep one.')
        if found and not isinstance(found[0], dict):
            raise BadInput(f'The field "{VARY}" must hold a list for each field, as in {EXAMPLE}.')
        lists: dict[str, list[Any]] = {}
        for path, values in _lists_in(found[0] if found else {}):
            if path in lists:
                raise BadInput(f'The field "{VARY}" has "{path[:80]}" twice. Keep one.')
            lists[path] = values
        return cls({name: value for name, value in fields.items() if normal(name) != VARY}, lists)

    @property
    def count(self) -> int:
        return math.prod(map(len, self.lists.values()))

    def hides(self, name: str) -> bool:
        """Whether no combination keeps the request's own value of this field."""
        return name in self.lists and not any(
            name == "prompt" and OWN_PROMPT in str(value) for value in self.lists[name]
        )

    def combinations(self) -> Iterator[Combination]:
        """The clip changes least often, and the seed most."""
        paths = sorted(self.lists, key=_pace)
        for places in itertools.product(*(range(len(self.lists[path])) for path in paths)):
            chosen = dict(zip(paths, places, strict=True))
            values = {path: self._value(path, chosen[path]) for path in self.lists}
            fields = self.fields
            for path in sorted(values, key=len):  # A whole object first, then its parts.
                fields = _with_value(fields, path.split("."), values[path], path)
            labels = (_label(path, values[path], chosen[path]) for path in paths if len(self.lists[path]) > 1)
            yield Combination(fields, values, "_".join(labels))

    def _value(self, path: str, place: int) -> Any:
        value = self.lists[path][place]
        if path != "prompt" or not isinstance(value, str) or OWN_PROMPT not in value:
            return value
        own = next((text for name, text in self.fields.items() if normal(name) == "prompt"), None)
        if not isinstance(own, str):
            raise BadInput(f'"{VARY}" has {OWN_PROMPT} in a prompt, but there is no "prompt" to put there. Add one.')
        return value.replace(OWN_PROMPT, own)


def normal(name: str) -> str:
    """A field's name as a request reads it."""
    return name.strip().lower()


def _lists_in(vary: Mapping[str, Any], parent: str = "") -> Iterator[tuple[str, list[Any]]]:
    for name, values in vary.items():
        path = parent + ".".join(map(normal, name.split(".")))
        if path.count(".") > MAX_JSON_DEPTH:
            raise BadInput(f'"{VARY}" names "{path[:80]}", which is nested too deeply. Correct it.')
        if isinstance(values, dict) and values:
            yield from _lists_in(values, f"{path}.")
        elif isinstance(values, list) and values:
            yield path, values
        elif values is not None:
            raise BadInput(f'The field "{VARY}.{path[:80]}" must be a list of at least one value, as in {EXAMPLE}.')


def _pace(path: str) -> int:
    if path in CLIP_FIELDS:
        return -1
    return 1 + CHANGING_LAST.index(path) if path in CHANGING_LAST else 0


def _with_value(holder: Any, names: list[str], value: Any, path: str) -> Any:
    """A copy of an object or a list, with one value replaced."""
    if not names:
        return value
    name, *rest = names
    if isinstance(holder, list) and name in map(str, range(len(holder))):
        return [_with_value(each, rest, value, path) if str(at) == name else each for at, each in enumerate(holder)]
    if isinstance(holder, dict | None) and not name.isdecimal():
        fields = holder or {}
        spelled = next((key for key in fields if normal(key) == name), name)
        return fields | {spelled: _with_value(fields.get(spelled), rest, value, path)}
    raise BadInput(f'"{VARY}" names "{path[:80]}", but the request has no "{name[:80]}" there. Correct it.')


def _label(path: str, value: Any, place: int) -> str:
    """Such as "seed7", a clip's name, or "prompt2" for the second of several long values."""
    name = path.rpartition(".")[2]
    if path in CLIP_FIELDS and isinstance(value, str):
        return os.path.splitext(PureWindowsPath(value).name)[0][:30]
    if isinstance(value, str | bool) and SHORT_VALUE.fullmatch(str(value)):
        return f"{name}-{str(value).lower()}"
    return f"{name}{value if isinstance(value, int | float) else place + 1}"
