"""What the page's forms and settings hold, kept so that it outlasts a reload and a restart."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from backends.errors import BadInput
from backends.files import read_json_object, write_json
from backends.store.versions import refuse_newer
from backends.units import MIB

FORMAT_VERSION = 1
PARTS = ("view", "memory", "video", "transfer", "music")
MAX_PART_BYTES = 2 * MIB
SAVE_DELAY_SECONDS = 0.5
"""Typing changes it many times a second."""


class PageState:
    """A file that is damaged, or a newer version's, holds nothing. A newer one is not written over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._parts: dict[str, dict[str, Any]] = {}
        with suppress(BadInput):
            stored = read_json_object(path, 4 * len(PARTS) * MAX_PART_BYTES)
            if stored.get("version") == FORMAT_VERSION:
                self._parts = {name: stored[name] for name in PARTS if isinstance(stored.get(name), dict)}

    def parts(self) -> dict[str, dict[str, Any]]:
        """Those that have been set, by name."""
        return dict(self._parts)

    def text(self) -> str:
        """All of it, to look for the names of files in."""
        return json.dumps(self.parts())

    def set(self, name: str, value: dict[str, Any]) -> None:
        """Takes effect at once, and reaches the disk a moment later."""
        if name not in PARTS or not isinstance(value, dict) or len(json.dumps(value)) > MAX_PART_BYTES:
            raise BadInput("The form holds too much to be remembered. Shorten its longest text.")
        with self._lock:
            self._parts[name] = value
            if self._timer is None:
                self._timer = threading.Timer(SAVE_DELAY_SECONDS, self.flush)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        """Writes what is unsaved. On a full disk, the next change tries again."""
        with self._lock, suppress(BadInput, OSError):
            if self._timer:
                self._timer.cancel()
                self._timer = None
                refuse_newer(self._path, FORMAT_VERSION, "delete that file")
                write_json(self._path, {"version": FORMAT_VERSION, **self._parts})
