"""Planning and running, once or many times on one engine."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from PIL.Image import Image

from backends.adapters.request import Request, nearest
from backends.engine.planning.low_precision import wanted_matmul
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress
from backends.errors import BadInput
from backends.files import parse_json
from backends.jobs.planning import MAX_REQUEST_BYTES, parse_single, read_request
from backends.jobs.workbench import Workbench
from backends.store.home import Home
from backends.store.user_presets import Presets
from shoehorn._answers import Plan, Result

AnyPath = str | os.PathLike[str]
AnyRequest = Mapping[str, Any] | AnyPath


class Memory(TypedDict, total=False):
    """The keywords that say how a job uses the card. None is the same as leaving one out."""

    preset: str | None
    offload: str | None
    quantization: str | None
    budget_gib: float | None
    ram_budget_gib: float | None
    device: str | None
    dtype: str | None


class Session:
    """Runs many jobs on one engine, which keeps its compiled kernels and, if they all fit, the weights.

    Use it in a `with` block, or call `close`. Jobs from several threads take turns.
    """

    def __init__(self, *, home: AnyPath | None = None, **memory: Unpack[Memory]) -> None:
        found = Home.find(None if home is None else str(_path(home, "home")))
        self._workbench = Workbench(found, _options(memory, found))
        self._turn = threading.RLock()

    def plan(self, request: AnyRequest) -> Plan:
        """Whether the job fits, and its time and memory. Nothing is loaded or downloaded."""
        with self._turn:
            return Plan._of(self._workbench.plan(_parsed(request)))

    def run(
        self,
        request: AnyRequest,
        out: AnyPath,
        progress: Callable[[Progress], object] | None = None,
        *,
        preview: Callable[[Image], object] | None = None,
        save_latents: bool = False,
    ) -> Result:
        """Runs the job into the folder `out`, or goes on with it. A callback may raise `Cancelled` to stop it."""
        folder = _path(out, "out")
        with self._turn:
            facts = self._workbench.run(_parsed(request), folder, _Callbacks(progress, preview), save_latents)
        return Result._of(folder, facts)

    def close(self) -> None:
        """Frees the card. A later job loads what it needs again."""
        with self._turn:
            self._workbench.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def plan(request: AnyRequest, *, home: AnyPath | None = None, **memory: Unpack[Memory]) -> Plan:
    """Whether a job fits, and its time and memory. With a `preset` it is planned for that card, on any machine."""
    return Session(home=home, **memory).plan(request)


def run(
    request: AnyRequest,
    out: AnyPath,
    progress: Callable[[Progress], object] | None = None,
    *,
    preview: Callable[[Image], object] | None = None,
    save_latents: bool = False,
    home: AnyPath | None = None,
    **memory: Unpack[Memory],
) -> Result:
    """Runs one job into the folder `out`, and frees the card."""
    with Session(home=home, **memory) as session:
        return session.run(request, out, progress, preview=preview, save_latents=save_latents)


@dataclass(frozen=True)
class _Callbacks:
    on_progress: Callable[[Progress], object] | None
    on_preview: Callable[[Image], object] | None

    def progress(self, progress: Progress) -> None:
        if self.on_progress:
            self.on_progress(progress)

    def preview(self, picture: Image) -> None:
        if self.on_preview:
            self.on_preview(picture)


def _path(value: object, name: str) -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise BadInput(f"{name} must be a path, not {ascii(value)[:60]}.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _parsed(request: object) -> Request:
    """A dict takes the way that a file does, so that both give the same job."""
    if isinstance(request, str | os.PathLike):
        return read_request(_path(request, "The request"))
    if not isinstance(request, Mapping):
        raise BadInput(f"The request must be a dict or a file's path, not a {type(request).__name__}.")
    try:
        text = json.dumps(request, default=_for_json, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"The request cannot be written as JSON: {error}.") from error
    if len(text) > MAX_REQUEST_BYTES:
        raise BadInput("The request is over the limit of 1 MiB. Shorten it.")
    return parse_single(parse_json(text, "The request"), Path.cwd())


def _for_json(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"it holds a value of the type {type(value).__name__}. Give pictures and clips by their paths")


def _options(memory: Mapping[str, object], home: Home) -> MemoryOptions:
    given: dict[str, Any] = {}
    for name, value in memory.items():
        if name not in Memory.__annotations__:
            raise BadInput(f'The keyword "{name}" is unknown. {nearest(name, Memory.__annotations__)}')
        if value is None:
            continue
        if not name.endswith("_gib"):
            given[name] = str(value).strip().lower()
        elif isinstance(value, int | float) and not isinstance(value, bool):
            given[name] = value
        else:
            raise BadInput(f"{name} is {ascii(value)[:60]}. Give a number of GiB above 0, or leave it out.")
    wanted_matmul()  # A wrong value of its variable is refused here, before any work.
    return Presets(home.root).options(given.pop("preset", None), given)
