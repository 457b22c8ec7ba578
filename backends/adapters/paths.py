"""Paths as people type them, and the allowlist that keeps a remote visitor's inside a few folders."""

import errno
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

MAX_PATH_CHARACTERS = 4096


@dataclass(frozen=True)
class PathAllowlist:
    """The folders and hub ids that a request may name."""

    folders: Sequence[Path]
    hub_ids: Collection[str]

    def holds(self, path: Path) -> bool:
        """By its spelling first: on Windows, merely resolving a path can connect to another machine."""
        return any(
            path.is_relative_to(folder) and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
            for folder in self.folders
        )


_allowlist: ContextVar[PathAllowlist | None] = ContextVar("allowlist", default=None)


@contextmanager
def restricted_to(allowlist: PathAllowlist | None) -> Iterator[None]:
    """Every path of a request comes through `locate`, before anything is read from it."""
    token = _allowlist.set(allowlist)
    try:
        yield
    finally:
        _allowlist.reset(token)


def locate(text: str, base: Path) -> Path:
    """A path as someone typed or pasted it, made absolute."""
    text = text.strip().strip('"')
    allowlist = _allowlist.get()
    if not text or "\0" in text or len(text) > MAX_PATH_CHARACTERS:
        raise ValueError("is not a path")
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        raise ValueError(f"is an address, {text[:300]}. Download that file, and give its path")
    if re.search(r"[\b\f\n\r\t]", text):
        raise ValueError("has a backslash that JSON read as an escape, as in \\n or \\t. Write paths with / or \\\\")
    path = Path(os.path.abspath(base / os.path.expanduser(text)))
    if allowlist and not allowlist.holds(path):
        raise ValueError("is not open to a shared page, which takes uploads, results and the folders of `models add`")
    if not allowlist and not os.path.exists(path):  # It may have been written on Windows or macOS.
        path = Path(os.path.abspath(base / os.path.expanduser(text.replace("\\", "/"))))
        path = _as_spelled_on_disk(path) or path
    if re.search(r"[\ud800-\udfff]", str(path)):
        raise ValueError(f"leads to {ascii(str(path))[:300]}, which is not named in UTF-8. Rename it")
    if _is_too_long(path):
        raise ValueError("is too long for a path")
    return path


def folded(name: str) -> str:
    """Equal for names that Windows or macOS takes for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def _as_spelled_on_disk(path: Path) -> Path | None:
    """If just one file differs from it only in letter case or in how accents are stored."""
    found = Path(path.anchor)
    for part in path.parts[1:]:
        try:
            names = [part] if os.path.exists(found / part) else os.listdir(found)
        except OSError:
            return None
        matches = [name for name in names if folded(name) == folded(part)]
        if len(matches) != 1:
            return None
        found /= matches[0]
    return found


def _is_too_long(path: Path) -> bool:
    """Asking whether such a path exists raises an error."""
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ENAMETOOLONG
    return False


def folder_or_hub_id(text: str, base: Path) -> str:
    """An absolute path, or a hub id as it was given."""
    if allowlist := _allowlist.get():
        return text.strip() if text.strip() in allowlist.hub_ids else str(locate(text, base))
    path = locate(text, base)
    parts = text.strip().split("/")
    may_be_hub_id = len(parts) == 2 and all(part[:1].isalnum() and part.isascii() and " " not in part for part in parts)
    is_local = os.path.exists(path) or os.path.isdir(path.parent) or ":" in text
    return text.strip() if may_be_hub_id and not is_local else str(path)
