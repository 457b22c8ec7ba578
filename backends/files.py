"""Reading text and JSON as people save it, writing files whole or not at all, and telling when one has changed."""

import errno
import hashlib
import json
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from backends.errors import BadInput, JobFailed
from backends.units import MIB

MAX_JSON_DEPTH = 32
PARTIAL_FILES = f".{'[0-9a-f]' * 8}.*"
"""A pattern for the names that `hidden_beside` gives."""
FILE_IN_USE = (5, 32, 33)
"""Windows' error codes while a virus scanner, an indexer or a reader has a file open."""
BINARY_MARKS = {
    b"MThd\0": "a MIDI file",
    b"fLaC": "a FLAC recording",
    b"OggS\0": "an Ogg recording",
    b"ID3\3": "an MP3 recording",
    b"ID3\4": "an MP3 recording",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"PK\3\4": "an archive or an office document",
    b"%PDF-": "a PDF",
}
"""The first bytes of files that people give in place of text, and that no other encoding would mend."""
RENAME_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0, 1.0, 2.0)

_reads: ContextVar[set[Path] | None] = ContextVar("reads", default=None)
_before_rename: ContextVar[Callable[[Path], None] | None] = ContextVar("before_rename", default=None)


class DiskFull(OSError, JobFailed):
    """Names the file that did not fit."""

    def __init__(self, path: Path) -> None:
        super().__init__(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    def __str__(self) -> str:
        return f"The disk is full, so {self.filename} could not be written. Free some space and run the job again."


class FileInUse(PermissionError, JobFailed):
    """Names the file that Windows would not let go."""

    def __init__(self, path: Path) -> None:
        super().__init__(errno.EACCES, "Another program has it open, or it is read-only", str(path))

    def __str__(self) -> str:
        return f"{self.strerror}: {self.filename}. Close that and run the job again."


@contextmanager
def noting_reads() -> Iterator[set[Path]]:
    """Gathers each path that this thread reads or fingerprints in the block. An inner block keeps its own."""
    paths: set[Path] = set()
    token = _reads.set(paths)
    try:
        yield paths
    finally:
        _reads.reset(token)


def note_reads(paths: Iterable[Path]) -> None:
    """Adds to what `noting_reads` gathers."""
    if (noted := _reads.get()) is not None:
        noted.update(paths)


@contextmanager
def checking_before_rename(check: Callable[[Path], None]) -> Iterator[None]:
    """In the block, no file that this thread has written takes its name if `check` of that name raises."""
    token = _before_rename.set(check)
    try:
        yield
    finally:
        _before_rename.reset(token)


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    """A whole file, unless it is over the limit."""
    note_reads([path])
    try:
        with path.open("rb") as file:
            is_over = os.fstat(file.fileno()).st_size > limit_bytes
            raw = b"" if is_over else file.read(limit_bytes + 1)  # A pipe has no size.
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if is_over or len(raw) > limit_bytes:
        raise BadInput(f"{path} is over the limit of {limit_bytes / MIB:.3g} MiB for this file. Check the path.")
    return raw


def read_text(path: Path, limit_bytes: int) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line ending."""
    raw = read_bytes(path, limit_bytes)
    if raw.startswith(tuple(BINARY_MARKS)):
        kind = next(kind for mark, kind in BINARY_MARKS.items() if raw.startswith(mark))
        raise BadInput(f"{path} is {kind}, where a text file is needed. Check the path.")
    not_text = BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise not_text from error
    if "\0" in text:
        raise not_text
    return plain_text(text)


def plain_text(text: str) -> str:
    """Without what an editor adds unseen: a byte-order mark, and its system's line ending."""
    text = text.lstrip("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def parse_json(text: str, subject: object, allows_nan: bool = True) -> Any:
    """NaN and Infinity are not JSON, but schedulers' configs hold them."""
    too_deep = BadInput(
        f"{subject} is nested too deeply: over {MAX_JSON_DEPTH} levels. Check that it is the right file."
    )
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=float if allows_nan else _no_nan)
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        hint = " Write paths with / or \\\\." if "escape" in str(error) else ""
        at = getattr(error, "pos", None)
        near = ""
        if at is not None:
            near = f", at {text[at : at + 20]!r}" if text[at:].strip() else ", where it ends"
        raise BadInput(f"{subject} is not valid JSON: {error}{near}. Correct or replace it.{hint}") from error
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        nested = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not nested:
            return value
        level = [inner for each in nested for inner in each]
    raise too_deep


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"it has the field {json.dumps(name[:80])} twice")
    return fields


def _no_nan(word: str) -> None:
    raise ValueError(f"it holds {word}, where null would mean the default")


def read_json_object(path: Path, limit_bytes: int = 16 * MIB) -> dict[str, Any]:
    """A file that holds one JSON object."""
    value = parse_json(read_text(path, limit_bytes), path)
    if not isinstance(value, dict):
        raise BadInput(f"{path} must hold one JSON object, written {{...}}.")
    return value


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Turns the system's error for a full disk into `DiskFull`."""
    try:
        yield
    except DiskFull:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull(path) from error
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` only if the block succeeds. It outlasts a power cut."""
    partial = hidden_beside(path)
    try:
        with naming_full_disk(path):
            make_folder(path.parent)
            yield partial
            flush_file(partial)
            rename(partial, path)
            flush_folder(path.parent)
    finally:
        with suppress(OSError):  # It would hide the error that matters.
            partial.unlink()


def hidden_beside(path: Path) -> Path:
    """A new name in the same folder, for a file that is not whole yet."""
    return path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")


def make_folder(folder: Path) -> None:
    """With its parents, so that all of them outlast a power cut."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        flush_folder(each.parent)


def flush_file(path: Path) -> None:
    """Waits until the file's bytes are on the disk."""
    with path.open("r+b") as file:  # Windows flushes only what is open for writing.
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some network drives cannot.
                raise


def flush_folder(folder: Path) -> None:
    """Waits until the folder's names are on the disk, where the system can say."""
    with suppress(OSError):  # Windows cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Waits a few seconds if Windows says that either is in use."""
    if check := _before_rename.get():
        check(target)
    for pause in (*RENAME_PAUSES, None):
        try:
            os.replace(source, target)
            break
        except PermissionError as error:
            if getattr(error, "winerror", None) not in FILE_IN_USE:
                raise
            if pause is None:
                raise FileInUse(target) from error
            time.sleep(pause)


def write_json(path: Path, value: object) -> None:
    """Whole or not at all, and indented for people to read."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


def digest(*values: object) -> str:
    """A cache key for values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def fingerprint(paths: Iterable[Path]) -> str:
    """Changes when any of the files, or of a folder's files, is replaced, without reading gigabytes."""
    named = set(paths)
    note_reads(named)
    files = (file for path in named for file in (visible_files(path) if path.is_dir() else [path]))
    stats = ((str(path.resolve()), path.stat()) for path in sorted(files))
    return digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def visible_files(folder: Path) -> Iterator[Path]:
    """Those that lie in the folder itself and are not hidden."""
    return filter(Path.is_file, folder.glob("[!.]*"))


def disk_free_bytes(folder: Path) -> int:
    """The folder need not exist yet."""
    folder = folder.absolute()
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free


def trim_folder(folder: Path, limit_bytes: int, keep: Collection[Path] = ()) -> None:
    """Deletes a cache's oldest files, or folders of files, until the rest are within the limit."""
    with suppress(FileNotFoundError, PermissionError):  # Another worker is trimming it, or has a file open on Windows.
        for path in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns):
            limit_bytes -= sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
            if limit_bytes < 0 and path not in keep:
                if path.is_dir():
                    shutil.rmtree(path.rename(hidden_beside(path)))  # It is never seen in part.
                else:
                    path.unlink()
