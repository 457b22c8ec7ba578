"""Reading text and JSON as people save it, and writing files whole or not at all."""

import codecs
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from backends.errors import BadInput
from backends.units import MIB


def _read_bytes(path: Path, limit_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(limit_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(raw) > limit_bytes:
        raise BadInput(f"{path} is over the limit of {limit_bytes / MIB:.3g} MiB for this file. Check the path.")
    return raw


def read_text(path: Path, limit_bytes: int) -> str:
    """UTF-8, or UTF-16 with its mark, with any line ending."""
    raw = _read_bytes(path, limit_bytes)
    try:
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path, limit_bytes: int = 16 * MIB) -> dict[str, Any]:
    raw = _read_bytes(path, limit_bytes)
    try:
        value = json.loads(raw)  # Given bytes, json accepts a BOM and UTF-16.
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise BadInput(f"{path} is nested too deeply. Check that it is the right file.") from error
    except ValueError as error:
        hint = " Write paths with / or \\\\." if "escape" in str(error) else ""
        raise BadInput(f"{path} is not valid JSON: {error}. Correct or replace it.{hint}") from error
    if not isinstance(value, dict):
        raise BadInput(f"{path} must hold one JSON object, written {{...}}.")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def digest(*values: object) -> str:
    """A cache key for values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def fingerprint(paths: Iterable[Path]) -> str:
    """Changes when any of the files, or of a folder's files, is replaced, without reading gigabytes."""
    files = (file for path in set(paths) for file in (_visible_files(path) if path.is_dir() else [path]))
    stats = ((str(path.resolve()), path.stat()) for path in sorted(files))
    return digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def _visible_files(folder: Path) -> Iterator[Path]:
    return filter(Path.is_file, folder.glob("[!.]*"))


def disk_free_bytes(folder: Path) -> int:
    """The folder need not exist yet."""
    folder = folder.absolute()
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free


def trim_folder(folder: Path, limit_bytes: int, keep: Collection[Path] = ()) -> None:
    """Deletes a cache's oldest files, or folders of files, until the rest are within the limit."""
    with suppress(FileNotFoundError):  # Another worker is trimming it too.
        for path in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns):
            limit_bytes -= sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
            if limit_bytes < 0 and path not in keep:
                if path.is_dir():
                    shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}")))  # It is never seen in part.
                else:
                    path.unlink()
