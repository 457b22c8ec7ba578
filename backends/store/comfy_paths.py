"""ComfyUI's extra_model_paths.yaml, in which people list the folders that their models are kept in."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from backends.adapters.paths import locate
from backends.errors import BadInput
from backends.files import read_text

NAME = "extra_model_paths.yaml"
SUFFIXES = (".yaml", ".yml")
MAX_BYTES = 64 * 1024
MAX_FOLDERS = 1000
MAX_BRACKETS = 200
"""PyYAML takes seconds over deep nesting."""
NOT_MODEL_FOLDERS = ("base_path", "is_default", "custom_nodes", "configs", "download_model_base")


def configs_of(folder: Path) -> list[Path]:
    """The lists that go with ComfyUI's own folder, its portable build's, or its models folder."""
    places = [folder, folder / "ComfyUI", *([folder.parent] if folder.name.lower() == "models" else [])]
    return [place / NAME for place in places if os.path.isfile(place / NAME)]


def read_folders(config: Path, notices: list[str]) -> list[Path]:
    """The folders that it names and that exist. Adds to `notices` for each section that names others."""
    text = read_text(config, MAX_BYTES)
    if text.count("[") + text.count("{") > MAX_BRACKETS:
        raise BadInput(f"{config} is over the limit of {MAX_BRACKETS} brackets. Add its folders one by one.")
    try:
        sections = yaml.safe_load(text) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise BadInput(f"{config} is not valid YAML{where}. Correct it, or add its folders one by one.") from error
    if not isinstance(sections, dict) or not all(isinstance(each, dict | None) for each in sections.values()):
        raise BadInput(f"{config} is not laid out as ComfyUI's {NAME} is. Add its folders one by one.")
    folders: list[Path] = []
    count = 0
    for name, section in sections.items():
        try:
            named = list(_folders_in(section or {}, config.parent))
        except ValueError as error:
            raise BadInput(f'{config} has a folder under "{name}" that {error}.') from error
        count += len(named)
        if count > MAX_FOLDERS:
            raise BadInput(f"{config} names over {MAX_FOLDERS:,} folders. Add those that hold weights one by one.")
        folders += filter(os.path.isdir, named)
        if missing := [folder for folder in named if not os.path.isdir(folder)]:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            notices.append(f'{config.name} names folders under "{name}" that are not there: {missing[0]}{more}.')
    return folders


def _folders_in(section: dict[Any, Any], home: Path) -> Iterator[Path]:
    """A value has one path on each line. They start from `base_path`, and that from the file's own folder."""
    base = section.get("base_path")
    start = locate(os.path.expandvars(base), home) if isinstance(base, str) and base.strip() else home
    for kind, value in section.items():
        if kind not in NOT_MODEL_FOLDERS and isinstance(value, str):
            yield from (locate(os.path.expandvars(line), start) for line in value.splitlines() if line.strip())
