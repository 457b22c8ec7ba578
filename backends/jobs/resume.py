"""What a job keeps beside its outputs until it is done, so that the same job can go on from there."""

import secrets
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from backends.adapters.contract import Task
from backends.adapters.request import Request
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.files import PARTIAL_FILES, digest, fingerprint, read_json_object, write_json
from backends.store.versions import refuse_newer

FOLDER = ".resume"
ABANDONED_AFTER_SECONDS = 120


class Choices(BaseModel):
    """The parts of a plan that show in the result, if only as rounding."""

    asked: tuple[str, str]
    """The quantization that the user wanted, and the number format."""
    quantization: str
    settings: dict[str, dict[str, int]]


class _Record(BaseModel):
    version: Literal[1] = 1
    request: str
    seed: int
    choices: Choices | None = None
    notices: list[str] = []


class Resume:
    """Its keys leave defaults out, so that a field added by a later release voids no unfinished job."""

    def __init__(self, out: Path, request: Request) -> None:
        self.folder, asked = out / FOLDER, digest(request.model_dump(mode="json", exclude_defaults=True))
        refuse_newer(self.folder / "job.json", _Record.model_fields["version"].default, "choose another --out")
        earlier = _read(self.folder / "job.json")
        self.has_begun = earlier is not None and earlier.request == asked
        seed = secrets.randbits(32) if request.seed is None else request.seed  # A browser can hold 32 bits.
        self._record = earlier if earlier and self.has_begun else _Record(request=asked, seed=seed)
        self.request = request.model_copy(update={"seed": self._record.seed})
        self.notices = self._record.notices
        if earlier:
            _remove(out.glob(PARTIAL_FILES))

    def choices(self, wanted_quantization: str, dtype: str) -> Choices | None:
        """None if the job has not begun, or the user has changed what they follow from."""
        choices = self._record.choices
        return choices if choices and choices.asked == (wanted_quantization, dtype) else None

    def keep(self, plan: Plan, wanted_quantization: str) -> None:
        earlier = self.choices(wanted_quantization, plan.dtype)
        settings = (earlier.settings if earlier else {}) | {phase.name: dict(phase.settings) for phase in plan.phases}
        asked = wanted_quantization, plan.dtype
        self._record.choices = Choices(asked=asked, quantization=plan.quantization, settings=settings)
        write_json(self.folder / "job.json", self._record.model_dump(mode="json"))

    def scratch(self, task: Task, plan: Plan) -> Path:
        """A folder that only a job with the same result is given."""
        inputs = fingerprint(filter(Path.exists, task.request.inputs()))
        job = task.request.model_dump(exclude_defaults=True), task.weights_key(), inputs, plan.quantization, plan.dtype
        return self.folder / digest(self._record.version, *job)

    def forget_seed(self) -> None:
        _remove([self.folder / "job.json"])

    def finish(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _read(path: Path) -> _Record | None:
    try:
        return _Record.model_validate(read_json_object(path))
    except (BadInput, ValidationError):
        return None


def remove_abandoned_files(cache: Path) -> None:
    """Those that a killed process was writing. A quantized model's is many gigabytes."""
    _remove(cache.glob(f"*/{PARTIAL_FILES}"), ABANDONED_AFTER_SECONDS)


def _remove(paths: Iterable[Path], idle_seconds: float | None = None) -> None:
    for path in paths:
        with suppress(OSError):
            if idle_seconds is None or time.time() - path.stat().st_mtime > idle_seconds:
                path.unlink()
