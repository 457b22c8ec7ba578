"""Answers that the user gives once."""

from pathlib import Path
from typing import Any

from backends.errors import BadInput
from backends.files import read_json_object, write_json
from backends.store.versions import refuse_newer

FORMAT_VERSION = 1


class Preferences:
    """A file that is damaged, or a newer version's, holds no answers, so the page asks again."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, name: str) -> Any:
        """None if it has not been answered."""
        return self._read().get(name)

    def set(self, name: str, value: object) -> None:
        """Saves an answer at once."""
        refuse_newer(self._path, FORMAT_VERSION, "delete that file")
        write_json(self._path, self._read() | {"version": FORMAT_VERSION, name: value})

    def _read(self) -> dict[str, Any]:
        try:
            stored = read_json_object(self._path)
        except BadInput:
            return {}
        return stored if stored.get("version") == FORMAT_VERSION else {}
