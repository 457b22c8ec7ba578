"""A batch's record: one line of JSON for each thing that happened to an item. The last line for a key counts."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from backends.adapters.paths import folded
from backends.errors import BadInput
from backends.files import naming_full_disk
from backends.jobs.batch.items import MAX_NAME_CHARACTERS, Item, folder_name
from backends.jobs.output_folder import in_the_way
from backends.jobs.publishing import numbered_names
from backends.jobs.results import RESULT_FILE, read_result
from backends.jobs.sources import Sources, stamp, touched_since

FORMAT_VERSION = 1
FILE_NAME = "manifest.jsonl"
LINE_START = b'{"version": 1, "key": "'
STATUSES = ("done", "refused", "failed")


class Manifest:
    """Reading one writes nothing. Another program's file of that name is refused."""

    def __init__(self, out: Path) -> None:
        self.path = out / FILE_NAME
        self.entries: dict[str, dict[str, Any]] = {}
        self._out = out
        self._lock = threading.Lock()
        self._stamp = cache(stamp)
        self._owners: dict[str, str] = {}
        """By folded name, the key of the item that last finished in that folder."""
        if self.path.is_symlink() or self.path.is_dir():
            raise in_the_way(self.path)
        raw = self.path.read_bytes() if self.path.exists() else b""
        self._is_torn = bool(raw) and not raw.endswith(b"\n")
        for line in raw.splitlines():
            with suppress(ValueError, KeyError, TypeError, RecursionError):  # A power cut can tear the last line.
                self._take(json.loads(line))
        if not self.entries and not LINE_START.startswith(raw[: len(LINE_START)].rstrip(b"\0")):
            raise in_the_way(self.path)

    def placed(self, items: Sequence[Item]) -> list[Item]:
        """Gives each item a folder of its own: the one it had, or one that holds no other job's work and no input."""
        inputs = {os.path.realpath(path) for path in {path for item in items for path in item.inputs}}
        names = {key: entry["name"] for key, entry in self.entries.items() if self._owns_folder(key)}
        taken = set(self._owners)

        def claim(item: Item, name: str) -> bool:
            folder = self._out / name
            if folded(name) in taken or os.path.realpath(folder) in inputs or not _is_free_for(item, folder):
                return False
            taken.add(folded(name))
            names[item.key] = name
            return True

        for item in items:
            if item.key in self.entries and item.key not in names:
                claim(item, self.entries[item.key]["name"])
        choices: dict[str, Iterator[str]] = {}
        for item in items:
            wanted = folder_name(item.name)
            while item.key not in names:
                claim(item, next(choices.setdefault(folded(wanted), numbered_names(wanted, is_folder=True))))
        return [replace(item, name=names[item.key]) for item in items]

    def is_done(self, item: Item) -> bool:
        """Whether it finished, its outputs are still there, and nothing that shaped them has changed."""
        return self._has_outputs(item) and not self.changed_source(item)

    def changed_source(self, item: Item) -> str | None:
        """A weight file or config that was replaced after the item finished. One that is gone undoes nothing."""
        entry = self.entries.get(item.key, {})
        if entry.get("status") != "done":
            return None
        if isinstance(entry.get("sources"), dict):
            return Sources(entry["sources"]).first_replaced(self._stamp)
        try:  # Version 0.1 stamped no sources, so the dates of those that the request names decide.
            ended_ns = (self._out / entry["name"] / RESULT_FILE).stat().st_mtime_ns
        except OSError:
            return None
        return next((str(path) for path in item.weight_files if touched_since(path, ended_ns)), None)

    def record(self, item: Item, status: str, **facts: Any) -> None:
        """Adds a line, and waits until it is on the disk."""
        entry = {"version": FORMAT_VERSION, "key": item.key, "name": item.name, "origin": item.origin, "status": status}
        entry |= {"finished": datetime.now(UTC).isoformat(timespec="seconds"), "request": item.request}
        if item.varied:
            entry["varied"] = dict(item.varied)
        entry |= facts
        with self._lock, naming_full_disk(self.path), self.path.open("a", encoding="utf-8", newline="\n") as file:
            if self._is_torn:
                file.write("\n")
            self._is_torn = True
            file.write(json.dumps(entry) + "\n")
            file.flush()
            os.fsync(file.fileno())
            self._is_torn = False
            self._take(entry)

    def create(self) -> None:
        """A worker on another machine knows by this file that it sees the batch's folder."""
        with naming_full_disk(self.path):
            self.path.open("ab").close()

    def _take(self, entry: dict[str, Any]) -> None:
        if entry["version"] > FORMAT_VERSION:
            raise BadInput(f"{self.path} was written by a newer Shoehorn. Update, or choose another --out.")
        key = entry["key"]
        status = entry["status"]
        if status not in STATUSES:
            return
        name = folder_name(entry["name"], 2 * MAX_NAME_CHARACTERS)  # A number may follow the longest name.
        self.entries[key] = entry | {"name": name, "outputs": list(map(str, entry.get("outputs", ())))}
        if status == "done":
            self._owners[folded(name)] = key

    def _owns_folder(self, key: str) -> bool:
        return self._owners.get(folded(self.entries[key]["name"])) == key

    def _has_outputs(self, item: Item) -> bool:
        entry = self.entries.get(item.key)
        if entry is None or entry["status"] != "done" or not self._owns_folder(item.key):
            return False
        with suppress(BadInput):
            result = read_result(self._out / entry["name"])
            if result and result["request"] != entry.get("request"):  # Another job has been run into its folder.
                return False
        return all(os.path.exists(self._out / path) for path in entry["outputs"])


def _is_free_for(item: Item, folder: Path) -> bool:
    """A folder may hold the user's files, which a job leaves alone, but no result other than this item's."""
    if not os.path.lexists(folder):
        return True
    try:
        result = read_result(folder)
    except BadInput:
        return False
    return folder.is_dir() and (result is None or (not item.problem and _agrees(item.request, result["request"])))


def _agrees(asked: Any, filled: Any) -> bool:
    """Whether a request with its defaults filled in has every value that was asked for."""
    if isinstance(asked, dict) and isinstance(filled, dict):
        return all(_agrees(value, filled.get(name)) for name, value in asked.items())
    return asked is None or bool(asked == filled)
