"""A batch's record: one line of JSON for each thing that happened to an item. The last line for a key counts."""

import json
import os
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from backends.adapters.paths import folded
from backends.errors import BadInput
from backends.files import naming_full_disk
from backends.jobs.batch.items import Item, folder_name

FORMAT_VERSION = 1
FILE_NAME = "manifest.jsonl"


class Manifest:
    def __init__(self, out: Path) -> None:
        self._out, self._lock, self.path = out, threading.Lock(), out / FILE_NAME
        self.entries: dict[str, dict[str, Any]] = {}
        raw = self.path.read_bytes() if self.path.exists() else b""
        for line in raw.splitlines():
            with suppress(ValueError, KeyError, TypeError, RecursionError):  # A power cut can tear the last line.
                entry = json.loads(line)
                if entry["version"] > FORMAT_VERSION:
                    raise BadInput(f"{self.path} was written by a newer Shoehorn. Update, or choose another --out.")
                checked = {"name": folder_name(entry["name"]), "status": entry["status"]}
                self.entries[entry["key"]] = entry | checked | {"outputs": list(map(str, entry.get("outputs", ())))}
        with self.path.open("ab") as file:
            file.write(b"\n" if raw and not raw.endswith(b"\n") else b"")

    def placed(self, items: Sequence[Item]) -> list[Item]:
        """Gives each item a folder of its own: the one it had, or one that holds no other item's work."""
        keys = {item.key for item in items}
        kept = {key: entry["name"] for key, entry in self.entries.items() if key in keys or entry["status"] == "done"}
        taken, tries, placed = set(map(folded, kept.values())), Counter[str](), []
        for item in items:
            name, wanted = kept.get(item.key), folder_name(item.name)
            while name is None or (item.key not in kept and folded(name) in taken):
                tries[folded(wanted)] += 1
                name = wanted if tries[folded(wanted)] == 1 else f"{wanted}-{tries[folded(wanted)]}"
            taken.add(folded(name))
            placed.append(replace(item, name=name))
        return placed

    def is_done(self, item: Item) -> bool:
        entry = self.entries.get(item.key, {})
        return entry.get("status") == "done" and all(os.path.exists(self._out / path) for path in entry["outputs"])

    def record(self, item: Item, status: str, **facts: Any) -> None:
        entry = {"version": FORMAT_VERSION, "key": item.key, "name": item.name, "origin": item.origin, "status": status}
        entry |= {"finished": datetime.now(UTC).isoformat(timespec="seconds"), "request": item.request} | facts
        with self._lock, naming_full_disk(self.path), self.path.open("a", encoding="utf-8", newline="\n") as file:
            self.entries[item.key] = entry
            file.write(json.dumps(entry) + "\n")
            file.flush()
            os.fsync(file.fileno())
