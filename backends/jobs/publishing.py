"""Moves finished outputs into their folder. It replaces or deletes only what a record proves to be Shoehorn's."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.adapters.paths import folded
from backends.errors import BadInput
from backends.files import flush_folder, hidden_beside, read_json_object, rename, write_json
from backends.jobs.output_folder import OutputFolder

JOURNAL_FILE = "publishing.json"
JOURNAL_VERSION = 1
Claim = tuple[str, str]
"""A name in the output folder, and the `content_hash` of what Shoehorn put there."""


@dataclass
class Published:
    """What became of the staged files."""

    staging: Path
    names: dict[str, str] = field(default_factory=dict)
    """Each staged file's or folder's name in the output folder."""
    hashes: dict[str, str] = field(default_factory=dict)
    """Of everything there that is now Shoehorn's, by name. The next job reads its claims from these."""
    notices: list[str] = field(default_factory=list)

    def relative(self, value: Any) -> Any:
        """A value for JSON, with each staged path in it as it is now, relative to the output folder."""
        if isinstance(value, Mapping):
            return {key: self.relative(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.relative(inner) for inner in value]
        if not isinstance(value, Path):
            return value
        if not value.is_relative_to(self.staging):
            return str(value)
        first, *rest = value.relative_to(self.staging).parts
        return "/".join([self.names.get(first, first), *rest])


def content_hash(path: Path) -> str | None:
    """A file's SHA-256, or one of all the names and files below a folder. None for a link, or what cannot be read."""
    try:
        if path.is_symlink():
            return None
        if path.is_dir():
            listing = "".join(f"{content_hash(inner)} {inner.name}\n" for inner in sorted(path.iterdir(), key=str))
            return hashlib.sha256(listing.encode(errors="backslashreplace")).hexdigest()
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def claims_in(record: Mapping[str, Any]) -> list[Claim]:
    """Those of a result or a report."""
    hashes = record.get("sha256")
    return [(name, str(known)) for name, known in hashes.items()] if isinstance(hashes, dict) else []


def holds_any(path: Path, files: Iterable[Path]) -> bool:
    """Whether one of the files is `path` or lies below it, through links too."""
    real = os.path.realpath(path)
    return any(Path(os.path.realpath(file)).is_relative_to(real) for file in files)


def numbered_names(name: str, is_folder: bool = False) -> Iterator[str]:
    """The name itself, then video-2.mp4, video-3.mp4 and so on."""
    stem, suffix = (name, "") if is_folder else os.path.splitext(name)
    return itertools.chain([name], (f"{stem}-{number}{suffix}" for number in itertools.count(2)))


def publish(folder: OutputFolder, claims: Iterable[Claim], inputs: Collection[Path]) -> Published:
    """Everything in the staging folder takes the place of the earlier outputs, but for any that are `inputs`."""
    earlier = _proven(folder.path, {*claims, *_journal(folder)}, inputs)
    published = _choose_names(folder, earlier)
    # Until the new record is written, only this shows whose the moved files are.
    journal = {"version": JOURNAL_VERSION, "claims": [*earlier.items(), *published.hashes.items()]}
    write_json(folder.private / JOURNAL_FILE, journal)
    for staged, name in published.names.items():
        _move_in(folder.staging / staged, folder.path / name)
    for name in sorted(earlier.keys() - published.hashes.keys()):
        try:
            rename(folder.path / name, hidden_beside(folder.staging / name))
        except OSError:
            published.hashes[name] = earlier[name]
            published.notices.append(f"{name} is from an earlier job and could not be removed.")
    return published


def unpublish(folder: OutputFolder, claims: Iterable[Claim]) -> None:
    """Deletes the outputs that are as Shoehorn made them."""
    for name in _proven(folder.path, {*claims, *_journal(folder)}, ()):
        if (path := folder.path / name).is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def publish_record(folder: OutputFolder, name: str, record: Mapping[str, Any]) -> None:
    """Writes the result or report. The caller has checked that the name is free, or Shoehorn's."""
    write_json(folder.staging / name, record)
    rename(folder.staging / name, folder.path / name)
    flush_folder(folder.path)


def _journal(folder: OutputFolder) -> list[Claim]:
    try:
        return [(str(name), str(known)) for name, known in read_json_object(folder.private / JOURNAL_FILE)["claims"]]
    except (BadInput, KeyError, TypeError, ValueError):
        return []


def _proven(out: Path, claims: Collection[Claim], inputs: Collection[Path]) -> dict[str, str]:
    """The claimed entries that nobody has changed. A claim to anything but a plain name in `out` is void."""
    names = {name for name, _ in claims} & set(os.listdir(out))
    hashes = {name: content_hash(out / name) for name in names if not holds_any(out / name, inputs)}
    return {name: found for name, found in hashes.items() if found and (name, found) in claims}


def _choose_names(folder: OutputFolder, earlier: Collection[str]) -> Published:
    published = Published(folder.staging)
    staged = sorted(path for path in folder.staging.iterdir() if not path.name.startswith("."))
    wanted = {folded(path.name) for path in staged}
    for path in staged:
        name = next(
            name
            for name in numbered_names(path.name, path.is_dir())
            if (name in earlier or not os.path.lexists(folder.path / name))
            and (name == path.name or folded(name) not in wanted)
        )
        published.names[path.name] = name
        published.hashes[name] = str(content_hash(path))
        if name != path.name:
            published.notices.append(
                f"{path.name} is saved as {name}: what has that name is an input, or is not as Shoehorn made it."
            )
    return published


def _move_in(staged: Path, target: Path) -> None:
    if not (target.is_dir() or (staged.is_dir() and target.exists())):
        rename(staged, target)
        return
    set_aside = hidden_beside(staged)  # No system replaces a folder in one step.
    rename(target, set_aside)
    try:
        rename(staged, target)
    except OSError:
        rename(set_aside, target)
        raise
    shutil.rmtree(set_aside, ignore_errors=True)
