"""Remembers the kernels that took their process down while they were tried, so that they are not tried again."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from backends.engine.devices.device import Device
from backends.engine.planning.low_precision import autotune_conditions
from backends.errors import BadInput
from backends.files import digest, make_folder, read_json_object, write_json


class CrashedBefore(Exception):
    """The kernel is left out."""


class _Record(BaseModel):
    version: Literal[1] = 1
    running: list[str] = []
    """Still here at the next start if the process died."""
    crashed: list[str] = []
    one_at_a_time: bool = False
    """Several were running at a crash, so none could be blamed."""


class CrashLog:
    """One file for each card, torch and Triton. Locked, so that another worker's entry is not taken for a crash."""

    def __init__(self, cache: Path, device: Device) -> None:
        self._device = device
        self._path = cache / "crashes" / f"{digest(device.name, autotune_conditions())}.json"
        self._lock = FileLock(self._path.with_suffix(".lock"))
        self._record = _Record()

    def __enter__(self) -> Self:
        make_folder(self._path.parent)
        self._lock.acquire()
        try:
            self._record = _Record.model_validate(read_json_object(self._path))
        except (BadInput, ValidationError):
            self._record = _Record()
        if len(self._record.running) == 1:
            self._record.crashed += self._record.running
        elif self._record.running:
            self._record.one_at_a_time = True
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @property
    def allows_several(self) -> bool:
        """Whether kernels may be tried together, which holds until a process has crashed."""
        return not (self._record.one_at_a_time or self._record.crashed)

    @contextmanager
    def watching(self, *kernels: str) -> Iterator[None]:
        """Around calls of these kernels. Raises `CrashedBefore` in their place if one has crashed."""
        self._device.synchronize()  # After a fault, the next kernel must not take the blame.
        if set(kernels) & set(self._record.crashed):
            raise CrashedBefore("it crashed when it was last tried")
        self._note(list(kernels))
        try:
            yield
        finally:
            self._device.synchronize()  # A fault that spoils the card's context fails here, and counts as a crash.
            self._note([])

    def _note(self, running: list[str]) -> None:
        self._record.running = running
        write_json(self._path, self._record.model_dump())
