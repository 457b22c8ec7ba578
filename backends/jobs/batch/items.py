"""A batch's requests, from a JSONL file or from a folder of clips and a template."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from backends.adapters import parse_request
from backends.adapters.paths import locate
from backends.errors import BadInput
from backends.files import digest, fingerprint, read_json_object, read_text
from backends.jobs.planning import MAX_REQUEST_BYTES, overlaid
from backends.media.footage import STILL_SUFFIXES, VIDEO_SUFFIXES, files_in, natural_order
from backends.units import MIB

MAX_ITEMS = 100_000
MAX_FILE_BYTES = 256 * MIB
CLIP_NAME = "{name}"
PATH_FIELDS = re.compile(r"checkpoint|video|mask|config|(.*_)?(path|image)", re.IGNORECASE)
PATH_GROUPS = ("files", "estimators")
RESERVED_NAMES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d|manifest)(\..*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Item:
    name: str
    """Of its folder."""
    origin: str
    request: dict[str, Any]
    """With absolute paths, unless it has a `problem`."""
    problem: str | None = None
    key: str = ""
    """Equal for the same request with the same input files."""


def read_items(source: Path, template_path: Path | None) -> list[Item]:
    """An item that cannot be read comes back with its `problem`, so that the others can go on."""
    template = read_json_object(template_path, MAX_REQUEST_BYTES) if template_path else {}
    base = (template_path or source).absolute().parent
    if source.is_dir() and template_path is None:
        raise BadInput(
            f"{source} is a folder of clips, which needs --template REQUEST.json to say what to do with each."
        )
    found = _from_folder(source.absolute(), template, base) if source.is_dir() else _from_lines(source, template, base)
    items, seen = [], Counter[str]()
    for item in found:
        seen[item.key] += 1  # A request without a seed may be there twice on purpose.
        items.append(replace(item, key=digest(item.key, seen[item.key])))
        if len(items) > MAX_ITEMS:
            raise BadInput(f"{source} is over the limit of {MAX_ITEMS:,} requests. Split it.")
    if not items:
        raise BadInput(
            f"{source} holds no {'videos, pictures or folders of frames' if source.is_dir() else 'requests'}."
        )
    return items


def _from_lines(path: Path, template: dict[str, Any], template_base: Path) -> Iterator[Item]:
    text, template = read_text(path, MAX_FILE_BYTES), _anchored(template, template_base, None)
    is_one_request = path.suffix.lower() == ".json" and "}\n{" not in text
    for number, line in enumerate([text] if is_one_request else text.split("\n"), 1):
        name, origin = f"{number:04d}", f"line {number} of {path.name}"
        if not line.strip():
            continue
        try:
            fields = json.loads(line, parse_constant=str) if len(line) <= MAX_REQUEST_BYTES else None
        except (ValueError, RecursionError) as error:
            yield Item(name, origin, {}, f"It is not valid JSON: {error}. Correct it.", digest(line))
            continue
        if not isinstance(fields, dict):
            yield Item(name, origin, {}, "It must be one JSON object of at most 1 MiB, written {...}.", digest(line))
            continue
        own_name = next((value for key, value in fields.items() if key.lower() in ("name", "id") and value), name)
        yield _item(str(own_name), origin, overlaid(template, fields), path.absolute().parent)


def _from_folder(folder: Path, template: dict[str, Any], base: Path) -> Iterator[Item]:
    """A picture is a first frame. A text file of a clip's name holds that clip's prompt."""
    folders = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    clips = files_in(folder, VIDEO_SUFFIXES + STILL_SUFFIXES) + [
        path for path in folders if files_in(path, STILL_SUFFIXES)
    ]
    prompts = {path.stem.casefold(): path for path in files_in(folder, [".txt"])}
    video_field = next((key for key in template if key.lower() == "video_path"), "video")
    for clip in sorted(clips, key=natural_order):
        name = clip.name if clip.is_dir() else clip.stem
        is_picture = clip.is_file() and clip.suffix.lower() in STILL_SUFFIXES
        fields = {"image" if is_picture else video_field: str(clip)}
        try:
            if name.casefold() in prompts:
                fields["prompt"] = read_text(prompts[name.casefold()], MAX_REQUEST_BYTES).strip()
        except BadInput as error:
            yield Item(name, clip.name, fields, str(error), digest(fields))
        else:
            yield _item(name, clip.name, overlaid(_anchored(template, base, name), fields), base)


def _anchored(value: Any, base: Path, clip: str | None, is_path: bool = False, depth: int = 4) -> Any:
    """A template with its own paths made absolute, and the clip's name put into them."""
    if isinstance(value, dict) and depth:
        return {
            key: _anchored(
                inner, base, clip, is_path or key.lower() in PATH_GROUPS or bool(PATH_FIELDS.fullmatch(key)), depth - 1
            )
            for key, inner in value.items()
        }
    if isinstance(value, list) and depth:
        return [_anchored(inner, base, clip, is_path, depth - 1) for inner in value]
    if not (is_path and isinstance(value, str)):
        return value
    value = value.replace(CLIP_NAME, clip) if clip else value
    try:
        path = locate(value, base)
        return str(path) if path.exists() else value  # It may be a hub id.
    except (ValueError, OSError):
        return value


def _item(name: str, origin: str, fields: dict[str, Any], base: Path) -> Item:
    try:
        request = parse_request(fields, base)
        files = fingerprint(filter(Path.exists, request.inputs()))
    except (BadInput, OSError) as error:
        return Item(name, origin, fields, str(error), digest(name, str(error)))
    values = request.model_dump(mode="json")
    return Item(name, origin, values, None, digest(values, files))


def folder_name(name: str) -> str:
    """Legal on Windows too, and never a way out of the batch's folder."""
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*\ud800-\udfff]', "_", name)[:60].strip(". ") or "_"
    return f"_{name}" if RESERVED_NAMES.fullmatch(name) else name
