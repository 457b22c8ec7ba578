"""The files that shape a job's result, and whether they are still what they were.

No adapter lists them. They are whatever preparing the task reads or fingerprints, so none can be forgotten.
"""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image

from backends.adapters.contract import Task
from backends.adapters.request import Request
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Listener, Progress, Throttle
from backends.errors import SourceChanged
from backends.files import checking_before_rename, digest, noting_reads, visible_files
from backends.jobs.planning import prepare
from backends.store.home import Home

ABSENT = ""
EXPLORERS_FILES = ("thumbs.db", "desktop.ini")
"""Windows writes these into a folder that is merely looked at."""
WATCH_SECONDS = 0.5
LISTING_SHARE = 0.01
"""Of a job's time, the most that goes into listing its folders of frames again."""


def stamp(path: str) -> str:
    """Changes when the file, or one of the folder's files, is replaced. Nothing is read."""
    try:
        stats = [(file.name, file.stat()) for file in _files_of(Path(path))]
    except OSError:
        return ABSENT
    return digest(os.path.realpath(path), [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])[:16]


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in visible_files(path) if file.name.lower() not in EXPLORERS_FILES)


def touched_since(path: str | Path, moment_ns: int, or_moved: bool = False) -> bool:
    """For a file that has no earlier stamp. A copy may keep its date, which `or_moved` sees through."""
    try:
        stats = [file.stat() for file in _files_of(Path(path))]
    except OSError:
        return False
    return any(stat.st_mtime_ns > moment_ns or (or_moved and stat.st_ctime_ns > moment_ns) for stat in stats)


@dataclass(frozen=True)
class Sources:
    """Weights, LoRAs, configs, tokenizers and inputs, each with its stamp at one moment."""

    stamps: Mapping[str, str]

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "Sources":
        """As they are now. A folder stands for the files in it."""
        named = {path.absolute() for path in paths}
        own = (path for path in named if path.parent not in named or path.is_dir())
        return cls({name: stamp(name) for name in sorted(map(str, own))})

    @property
    def paths(self) -> list[Path]:
        return [Path(name) for name in self.stamps]

    def without(self, paths: Iterable[Path]) -> "Sources":
        """The others."""
        left_out = set(map(str, paths))
        return Sources({name: known for name, known in self.stamps.items() if name not in left_out})

    def first_changed(self) -> str | None:
        """One that was replaced or removed."""
        return next((name for name, known in self.stamps.items() if stamp(name) != known), None)

    def first_replaced(self, stamp_now: Callable[[str], str] = stamp) -> str | None:
        """One that is there and differs. One that is gone cannot be misread."""
        return next((name for name, known in self.stamps.items() if stamp_now(name) not in (known, ABSENT)), None)


def prepare_with_sources(
    request: Request,
    options: MemoryOptions,
    home: Home,
    guardrail: Callable[[], Any] | None = None,
    unreachable: Collection[str] = (),
) -> tuple[Task, Sources]:
    """The checked task, and every file that it depends on."""
    with noting_reads() as read:
        task = prepare(request, options, home, guardrail, unreachable)
        task.weights_key()
        task.demands("none", "float32")  # Its caches' keys may name more, such as a tokenizer.
    outside_cache = [path for path in read if not path.is_relative_to(home.cache)]
    named = [path for fields in (request, task.request) for path in (*fields.inputs(), *fields.weight_files())]
    return task, Sources.of([*outside_cache, *named])


class Watch:
    """A listener that stops the job when one of its sources is replaced."""

    def __init__(self, sources: Sources, listener: Listener) -> None:
        self._sources = sources
        self._files = sources.without(filter(Path.is_dir, sources.paths))
        self._listener = listener
        self._throttle = Throttle(WATCH_SECONDS)
        self._listing_due_at = 0.0

    def progress(self, progress: Progress) -> None:
        self._listener.progress(progress)
        if self._throttle.passes(progress):
            self._check()

    def preview(self, picture: Image) -> None:
        self._listener.preview(picture)

    @contextmanager
    def guarding(self, cache: Path) -> Iterator[None]:
        """Nothing made from a replaced file gets into a cache, and whatever error it led to gives way to its name."""

        def check(target: Path) -> None:
            if target.is_relative_to(cache):  # It outlasts the job, so the folders are listed however long that takes.
                self._listing_due_at = 0.0
            self._check()

        try:
            with checking_before_rename(check):
                yield
        except SourceChanged:
            raise
        except Exception:
            _require_same(self._sources)
            raise
        _require_same(self._sources)

    def _check(self) -> None:
        start = time.monotonic()
        if start < self._listing_due_at:
            _require_same(self._files)
        else:
            _require_same(self._sources)
            self._listing_due_at = start + (time.monotonic() - start) / LISTING_SHARE


def _require_same(sources: Sources) -> None:
    if name := sources.first_replaced():
        raise SourceChanged(f"{name} changed while the job was running, so the job was stopped. Run it again.")
