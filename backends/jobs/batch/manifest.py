"""A batch's record: one line of JSON for each thing that happened to an item. The last line for a key counts."""

import itertools
import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from backends.errors import BadInput
from backends.jobs.batch.items import Item, folder_name

FORMAT_VERSION = 1
FILE_NAME = "manifest.jsonl"


class Manifest:
    def __init__(self, out: Path) -> None:
        self._out, self._lock, self.path = out, threading.Lock(), out / FILE_NAME
        self.entries: dict[str, dict[str, Any]] = {}
        raw = self.path.read_bytes() if self.path.exists() else b""
        for line in raw.splitlines():
            with suppress(ValueError, KeyError, TypeError):  # A power cut can tear the last line.
                entry = json.loads(line)
                if entry["version"] > FORMAT_VERSION:
                    raise BadInput(f"{self.path} was written by a newer Shoehorn. Update, or choose another --out.")
                self.entries[entry["key"]] = entry | {"name": folder_name(entry["name"])}
        with self.path.open("ab") as file:
            file.write(b"\n" if raw and not raw.endswith(b"\n") else b"")

    def placed(self, items: Sequence[Item]) -> list[Item]:
        """Gives each item a folder of its own: the one it had, or one that holds no other item's work."""
        keys = {item.key for item in items}
        kept = {key: entry["name"] for key, entry in self.entries.items() if key in keys or entry["status"] == "done"}
        taken, placed = {name.casefold() for name in kept.values()}, []
        for item in items:
            wanted = folder_name(item.name)
            names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
            name = kept.get(item.key) or next(name for name in names if name.casefold() not in taken)
            taken.add(name.casefold())
            placed.append(replace(item, name=name))
        return placed

    def is_done(self, item: Item) -> bool:
        entry = self.entries.get(item.key, {})
        return entry.get("status") == "done" and all((self._out / path).exists() for path in entry["outputs"])

    def record(self, item: Item, status: str, **facts: Any) -> None:
        entry = {"version": FORMAT_VERSION, "key": item.key, "name": item.name, "origin": item.origin, "status": status}
        entry |= {"finished": datetime.now(UTC).isoformat(timespec="seconds"), "request": item.request} | facts
        with self._lock, self.path.open("a", encoding="utf-8", newline="\n") as file:
            self.entries[item.key] = entry
            file.write(json.dumps(entry) + "\n")
            file.flush()
            os.fsync(file.fileno())
