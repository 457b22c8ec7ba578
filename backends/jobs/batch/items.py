"""A batch's requests, from a JSONL file or from a folder of clips and a template."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from backends.adapters import ADAPTERS, parse_request
from backends.adapters.paths import folded, locate
from backends.errors import BadInput
from backends.files import digest, fingerprint, parse_json, read_json_object, read_text
from backends.jobs.batch.contact_sheet import is_contact_sheet
from backends.jobs.batch.template import anchored
from backends.jobs.batch.vary import Variations, normal
from backends.jobs.planning import MAX_REQUEST_BYTES, VARY, overlaid
from backends.jobs.results import outputs_in
from backends.media.footage import STILL_SUFFIXES, VIDEO_SUFFIXES, files_in, natural_order
from backends.media.images import is_picture, picture_facts
from backends.units import MIB

MAX_ITEMS = 100_000
MAX_FILE_BYTES = 128 * MIB
MAX_NAME_CHARACTERS = 60
SHOWN_NOTICES = 10
CLIP_SUFFIXES = VIDEO_SUFFIXES + STILL_SUFFIXES
LABELS = ("name", "id")
RESERVED_NAMES = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[\d¹²³]|manifest) *(\..*)?", re.IGNORECASE)

Entry = TypeVar("Entry")
Fingerprinter = Callable[[tuple[Path, ...]], str]


@dataclass(frozen=True)
class Item:
    """One job of a batch."""

    name: str
    """Of its folder."""
    origin: str
    request: dict[str, Any]
    """With absolute paths, unless it has a `problem`."""
    problem: str | None = None
    key: str = ""
    """Equal for the same request with the same input files."""
    varied: Mapping[str, Any] = field(default_factory=dict)
    """What `vary` chose for it."""
    notices: tuple[str, ...] = ()
    inputs: tuple[Path, ...] = ()
    weight_files: tuple[Path, ...] = ()


@dataclass(frozen=True)
class _Draft:
    """A line or a clip on its template, before `vary` makes items of it."""

    name: str
    origin: str
    variations: Variations
    base: Path
    notices: tuple[str, ...]


def read_items(source: Path, template_path: Path | None) -> list[Item]:
    """An item that cannot be read comes back with its `problem`, so that the others can go on."""
    template = read_json_object(template_path, MAX_REQUEST_BYTES) if template_path else {}
    base = (template_path or source).absolute().parent
    if not source.is_dir():
        Variations.of(template)  # A fault here would refuse every item alike.
        return _items(_from_lines(source, anchored(template, base)), source, "requests")
    if template_path is None:
        raise BadInput(
            f"{source} is a folder of clips, which needs --template REQUEST.json to say what to do with each."
        )
    return folder_items(source.absolute(), template, base)


def folder_items(folder: Path, template: dict[str, Any], base: Path) -> list[Item]:
    """The template for each of a folder's clips. Its paths start from `base`."""
    Variations.of(template)
    try:
        return _items(_from_folder(folder, template, base), folder, "videos, pictures or folders of frames")
    except OSError as error:
        raise BadInput(f"Cannot read the folder {folder}: {error.strerror}. Check the path.") from error


def folder_name(name: str, characters: int = MAX_NAME_CHARACTERS) -> str:
    """Legal on Windows too, and never a way out of the batch's folder."""
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*\ud800-\udfff]', "_", name)[:characters].strip(". ") or "_"
    return f"_{name}" if RESERVED_NAMES.fullmatch(name) else name


def summarized(notices: Iterable[str]) -> list[str]:
    """The first few of what may be thousands, each once."""
    distinct = list(dict.fromkeys(notices))
    rest = len(distinct) - SHOWN_NOTICES
    return [*distinct[:SHOWN_NOTICES], f"And {rest:,} more warnings."] if rest > 1 else distinct


def _items(found: Iterable[_Draft | Item], source: Path, wanted: str) -> list[Item]:
    drafts = list(found)
    if not drafts:
        raise BadInput(f"{source} holds no {wanted}.")
    if sum(each.variations.count if isinstance(each, _Draft) else 1 for each in drafts) > MAX_ITEMS:
        raise BadInput(f'With "{VARY}", {source} is over the limit of {MAX_ITEMS:,} requests. Shorten its lists.')
    fingerprinter = cache(lambda paths: fingerprint(filter(Path.exists, paths)))
    items = []
    seen = Counter[str]()
    for draft in drafts:
        for item in _expanded(draft, fingerprinter) if isinstance(draft, _Draft) else [draft]:
            seen[item.key] += 1  # A request without a seed may be there twice on purpose.
            items.append(replace(item, key=digest(item.key, seen[item.key])))
    return items


def _within_limit(entries: Iterable[Entry], source: Path) -> list[Entry]:
    first = list(itertools.islice(entries, MAX_ITEMS + 1))
    if len(first) > MAX_ITEMS:
        raise BadInput(f"{source} is over the limit of {MAX_ITEMS:,} requests. Split it.")
    return first


def _from_lines(path: Path, template: dict[str, Any]) -> Iterator[_Draft | Item]:
    for count, place, line in _requests_in(read_text(path, MAX_FILE_BYTES), path):
        number = f"{count:04d}"
        origin = f"{place} {count} of {path.name}"
        try:
            fields = parse_json(line, "It", allows_nan=False) if len(line) <= MAX_REQUEST_BYTES else None
            if not isinstance(fields, dict):
                raise BadInput("It must be one JSON object of at most 1 MiB, written {...}.")
            variations = Variations.of(overlaid(template, fields))
        except BadInput as error:
            yield Item(number, origin, {}, str(error), digest(line))
            continue
        labels = (str(value) for key, value in fields.items() if normal(key) in LABELS and value not in (None, ""))
        notices = _hidden(variations, [name for name, value in fields.items() if value is not None], origin)
        yield _Draft(next(labels, number), origin, variations, path.absolute().parent, notices)


def _requests_in(text: str, path: Path) -> Iterator[tuple[int, str, str]]:
    """Each one's number, what that counts, and its text. The file may also be one request, or a list of them."""
    start = text[: 2 * MAX_REQUEST_BYTES]
    may_be_one_value = path.suffix.lower() == ".json" or re.match(r"\s*(\[|\{ *\n)", start)
    if may_be_one_value and not re.search(r"[]}][ \t]*\n[\s\ufeff]*\{", start):
        whole = parse_json(text, path)
        entries = _within_limit(whole if isinstance(whole, list) else [whole], path)
        yield from ((number, "entry", json.dumps(entry, ensure_ascii=False)) for number, entry in enumerate(entries, 1))
        return
    number = 1
    position = 0
    for line in _within_limit(re.finditer(r"[^\s\ufeff].*", text), path):  # Joined files keep their marks.
        number += text.count("\n", position, line.start())
        position = line.start()
        yield number, "line", line[0]


def _from_folder(folder: Path, template: dict[str, Any], base: Path) -> Iterator[_Draft | Item]:
    """A picture is a first frame where the model takes one. A text file of a clip's name holds that clip's prompt."""
    entries = _within_limit((path for path in folder.iterdir() if path.suffix.lower() != ".txt"), folder)
    prompts = {folded(path.stem): path for path in files_in(folder, [".txt"])}
    video_field = next((key for key in template if normal(key) == "video_path"), "video")
    picture_field = video_field if _lacks_field(template, "image") else "image"
    for clip in sorted(filter(_is_clip, entries), key=natural_order):
        name = clip.name if clip.is_dir() else clip.stem
        try:
            fields = {picture_field if _is_still(clip) else video_field: str(clip)}
            if prompt_file := prompts.get(folded(name)):
                fields["prompt"] = _prompt_in(prompt_file)
        except (BadInput, OSError) as error:
            yield Item(name, clip.name, {}, str(error), digest(clip))
            continue
        variations = Variations.of(overlaid(anchored(template, base, name), fields))
        yield _Draft(name, clip.name, variations, base, _hidden(variations, fields, clip.name))


def _prompt_in(path: Path) -> str:
    try:
        return read_text(locate(str(path), path.parent), MAX_REQUEST_BYTES).strip()
    except ValueError as error:
        raise BadInput(f"{path.name!a} {error}.") from error


def _is_clip(path: Path) -> bool:
    """What a batch has itself written into the folder is none."""
    if path.name.startswith("."):
        return False
    try:
        if not path.is_dir():
            return path.suffix.lower() in CLIP_SUFFIXES and not is_contact_sheet(path)
        made = outputs_in(path)
        return any(still.name not in made and not is_contact_sheet(still) for still in files_in(path, STILL_SUFFIXES))
    except PermissionError:  # A drive's own folders, such as System Volume Information.
        return False


def _is_still(clip: Path) -> bool:
    return clip.is_file() and is_picture(clip) and picture_facts(clip)[1] == 1


def _hidden(variations: Variations, names: Iterable[str], origin: str) -> tuple[str, ...]:
    """A notice for each of a line's or a clip's own values that `vary` replaces."""
    hidden = filter(variations.hides, map(normal, names))
    return tuple(f'The "{name}" of {origin} is not used, since "{VARY}" sets it.' for name in hidden)


def _expanded(draft: _Draft, fingerprinter: Fingerprinter) -> list[Item]:
    name = draft.name
    try:
        combinations = list(draft.variations.combinations())
    except BadInput as error:
        return [Item(name, draft.origin, draft.variations.fields, str(error), digest(name, str(error)))]
    items = []
    for each in combinations:
        room = max(MAX_NAME_CHARACTERS // 3, MAX_NAME_CHARACTERS - len(each.label) - 1)
        own_name = f"{name[:room]}_{each.label}" if each.label else name
        item = _parsed(Item(own_name, draft.origin, _without_foreign_labels(each.fields)), draft.base, fingerprinter)
        items.append(replace(item, varied=each.values, notices=draft.notices))
    return items


def _lacks_field(fields: Mapping[str, Any], name: str) -> bool:
    """Whether the request's model is known, and has no such field."""
    model = next((normal(str(value)) for key, value in fields.items() if normal(key) == "model"), None)
    names = set(map(normal, fields))
    for adapter in ADAPTERS:
        if model in adapter.models or (model is None and adapter.own_field in names):
            return name not in adapter.request_type.model_fields
    return False


def _without_foreign_labels(fields: dict[str, Any]) -> dict[str, Any]:
    """A name or an id that the model has no field for only names the folder."""
    foreign = [key for key in fields if normal(key) in LABELS and _lacks_field(fields, normal(key))]
    return {key: value for key, value in fields.items() if key not in foreign}


def _parsed(item: Item, base: Path, fingerprinter: Fingerprinter) -> Item:
    try:
        request = parse_request(item.request, base)
        inputs = tuple(request.inputs())
        files = fingerprinter(inputs)
    except (BadInput, OSError) as error:
        return replace(item, problem=str(error), key=digest(item.name, str(error)))
    asked = request.model_dump(mode="json", exclude_defaults=True)  # A later version's new fields change no key.
    item = replace(item, inputs=inputs, weight_files=tuple(request.weight_files()))
    return replace(item, request=request.model_dump(mode="json"), key=digest(asked, files))
