"""Answers that the user gives once."""

from pathlib import Path
from typing import Any

from backends.files import read_json_object, write_json

FORMAT_VERSION = 1


class Preferences:
    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, name: str) -> Any:
        return self._read().get(name)

    def set(self, name: str, value: object) -> None:
        write_json(self._path, self._read() | {name: value})

    def _read(self) -> dict[str, Any]:
        return read_json_object(self._path) if self._path.exists() else {"version": FORMAT_VERSION}
