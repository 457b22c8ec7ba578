"""Where each stage's output is kept, so that a later job starts from the first stage whose inputs changed."""

import os
from dataclasses import dataclass
from pathlib import Path

from backends.errors import BadInput
from backends.files import read_json_object, trim_folder, write_json
from backends.units import GIB

FORMAT_VERSION = 1
SONGS_BYTES, MEMORIES_BYTES = GIB, 2 * GIB


@dataclass(frozen=True)
class Written:
    """The ids that a stage wrote, without its end token."""

    ids: list[int]
    is_truncated: bool = False


@dataclass(frozen=True)
class Stages:
    score: Path
    score_memory: Path
    """The keys and values that writing the score left. Computed afresh they would round differently, and a sampled
    song would then depend on whether its score had been kept."""
    codes: Path
    latents: Path

    def trim(self) -> None:
        for folder, limit in ((self.score.parent, SONGS_BYTES), (self.score_memory.parent, MEMORIES_BYTES)):
            if folder.is_dir():
                trim_folder(folder, limit)

    def mark_used(self) -> None:
        for path in filter(Path.exists, vars(self).values()):
            os.utime(path)


def save_written(path: Path, written: Written) -> None:
    write_json(path, {"version": FORMAT_VERSION, "ids": written.ids, "truncated": written.is_truncated})


def load_written(path: Path, allowed: range) -> Written | None:
    """None if there is nothing whole at `path`."""
    try:
        stored = read_json_object(path)
    except BadInput:
        return None
    ids = stored.get("ids")
    is_whole = isinstance(ids, list) and all(type(token) is int and token in allowed for token in ids)
    return Written(stored["ids"], bool(stored.get("truncated"))) if is_whole else None
