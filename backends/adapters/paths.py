"""Paths as people type them, and the fence that keeps a remote visitor's inside a few folders."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

MAX_PATH_CHARACTERS = 4096


@dataclass(frozen=True)
class Fence:
    folders: Sequence[Path]
    hub_ids: Collection[str]

    def holds(self, path: Path) -> bool:
        """By its spelling first: on Windows, merely resolving a path can connect to another machine."""
        return any(
            path.is_relative_to(folder) and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
            for folder in self.folders
        )


_fence: ContextVar[Fence | None] = ContextVar("fence", default=None)


@contextmanager
def fenced(fence: Fence | None) -> Iterator[None]:
    """Every path of a request comes through `locate`, before anything is read from it."""
    token = _fence.set(fence)
    try:
        yield
    finally:
        _fence.reset(token)


def locate(text: str, base: Path) -> Path:
    """A path as someone typed or pasted it, made absolute."""
    text, fence = text.strip().strip('"'), _fence.get()
    if not text or "\0" in text or len(text) > MAX_PATH_CHARACTERS:
        raise ValueError("is not a path")
    path = Path(os.path.abspath(base / os.path.expanduser(text)))
    if fence and not fence.holds(path):
        raise ValueError("is not open to a shared page, which takes uploads, results and the folders of `models add`")
    if not fence and not os.path.exists(path) and "\\" in text:  # Written on Windows.
        return Path(os.path.abspath(base / text.replace("\\", "/")))
    return path


def folder_or_hub_id(text: str, base: Path) -> str:
    """An absolute path, or a hub id as it was given."""
    if fence := _fence.get():
        return text.strip() if text.strip() in fence.hub_ids else str(locate(text, base))
    path, parts = locate(text, base), text.strip().split("/")
    may_be_hub_id = len(parts) == 2 and all(part[:1].isalnum() and part.isascii() and " " not in part for part in parts)
    is_local = os.path.exists(path) or os.path.isdir(path.parent) or ":" in text
    return text.strip() if may_be_hub_id and not is_local else str(path)
