"""A template's paths: they start from the template's own folder, and may hold a clip's name."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from backends.adapters import ADAPTERS
from backends.adapters.description import Description, describe
from backends.adapters.paths import locate
from backends.jobs.batch.vary import normal

CLIP_NAME = "{name}"
FILE_WIDGETS = ("picture", "clip", "sound", "file", "folder", "weights")
OTHER_PATH_FIELDS = re.compile(r"files|estimators|checkpoint|video|mask|config|(.*_)?(path|image)")
"""The makers' own request files have fields that no description covers."""


def _file_fields(descriptions: Sequence[Description]) -> Iterator[Description]:
    for each in descriptions:
        yield from [each] if each.widget in FILE_WIDGETS else _file_fields(each.children)


FILE_FIELDS = {each.name: each for adapter in ADAPTERS for each in _file_fields(describe(adapter.request_type))}
KEYWORDS = {word for each in FILE_FIELDS.values() for word in each.choices}
"""What such a field takes in place of a path, as an interpolator does "flow"."""


def anchored(value: Any, base: Path, clip: str | None = None, is_path: bool = False) -> Any:
    """The template with its paths made absolute, and the clip's name put into them."""
    if isinstance(value, dict):
        return {name: anchored(inner, base, clip, is_path or _names_files(name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [anchored(inner, base, clip, is_path) for inner in value]
    if not (is_path and isinstance(value, str)) or normal(value) in KEYWORDS:
        return value
    value = value.replace(CLIP_NAME, clip) if clip else value
    try:
        path = locate(value, base)
        return str(path) if path.exists() else value  # It may be a hub id.
    except (ValueError, OSError):
        return value


def _names_files(name: str) -> bool:
    """Under `vary`, a name may be a dotted path."""
    return any(part in FILE_FIELDS or OTHER_PATH_FIELDS.fullmatch(part) for part in map(normal, name.split(".")))
