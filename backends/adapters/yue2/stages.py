"""Where each stage's output is kept, so that a later job starts from the first stage whose inputs changed."""

import os
from dataclasses import dataclass
from pathlib import Path

from backends.errors import BadInput
from backends.files import digest, read_json_object, trim_folder, write_json
from backends.units import GIB

FORMAT_VERSION = 1
SONGS_BYTES = GIB
MEMORIES_BYTES = 2 * GIB


@dataclass(frozen=True)
class Written:
    """The ids that a stage wrote, without its end token."""

    ids: list[int]
    is_truncated: bool = False


@dataclass(frozen=True)
class Stages:
    """One song's files in the cache."""

    score: Path
    """As it was written or transcribed."""
    score_memory: Path
    """The keys and values that writing the score left. Computed afresh they would round differently, and a sampled
    song would then depend on whether its score had been kept."""
    codes: Path
    latents: Path

    def trim(self) -> None:
        """Deletes the stages that were used longest ago, until the cache is within its limits."""
        for folder, limit in ((self.score.parent, SONGS_BYTES), (self.score_memory.parent, MEMORIES_BYTES)):
            if folder.is_dir():
                trim_folder(folder, limit)

    def mark_used(self) -> None:
        """Keeps them from being trimmed first."""
        for path in filter(Path.exists, vars(self).values()):
            os.utime(path)


def authorship_path(cache: Path, score: str) -> Path:
    """A file that exists if YuE2 wrote this score here, whatever an editor has since done to its white space."""
    return cache / "songs" / f"{digest('written', score.split())}.json"


def save_written(path: Path, written: Written) -> None:
    """Whole or not at all."""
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
