"""What a job keeps beside its outputs until it is done, so that the same job can go on from there."""

import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from backends.adapters.contract import Task
from backends.adapters.request import Request
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.files import PARTIAL_FILES, digest, fingerprint, read_json_object, rename, write_json
from backends.jobs.output_folder import HIDDEN_FOLDER, OutputFolder, in_the_way
from backends.jobs.sources import Sources, touched_since
from backends.store.versions import refuse_newer

FOLDER = HIDDEN_FOLDER
FORMAT_VERSION = 1
RECORD_FILE = "job.json"
SCRATCH_FOLDERS = "[0-9a-f]" * 32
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
    unreachable: list[str] = []
    was_begun_by_0_1: bool = False


def request_key(request: Request) -> str:
    """It leaves defaults out, so that a field added by a later release voids no unfinished job."""
    return digest(request.model_dump(mode="json", exclude_defaults=True))


def unfinished_request(out: Path) -> str | None:
    """The `request_key` of the job that was begun in this folder and has not ended."""
    record = _read(out / FOLDER / RECORD_FILE)
    return record.request if record else None


class Resume:
    """One request's saved state, in an output folder that is held."""

    def __init__(self, out: OutputFolder, request: Request) -> None:
        self.out = out
        self._path = out.hidden / RECORD_FILE
        refuse_newer(self._path, FORMAT_VERSION, "choose another --out")
        earlier = _read(self._path)
        if os.path.lexists(self._path) and not _has_own_record(out):
            raise in_the_way(self._path)
        key = request_key(request)
        self.has_begun = earlier is not None and earlier.request == key
        seed = secrets.randbits(32) if request.seed is None else request.seed  # A browser can hold 32 bits.
        self._record = earlier if earlier and self.has_begun else _Record(request=key, seed=seed)
        self._record.was_begun_by_0_1 |= self.has_begun and not out.private.exists()
        self.was_begun_by_0_1 = self._record.was_begun_by_0_1
        self.request = request.model_copy(update={"seed": self._record.seed})
        self.notices = self._record.notices
        self.unreachable = self._record.unreachable
        """Repositories whose optional files the job began without, and so ends without."""

    def choices(self, wanted_quantization: str, dtype: str) -> Choices | None:
        """None if the job has not begun, or the user has changed what they follow from."""
        choices = self._record.choices
        return choices if choices and choices.asked == (wanted_quantization, dtype) else None

    def begin(self, task: Task, plan: Plan, sources: Sources, wanted_quantization: str) -> Path:
        """Records the plan, and returns a scratch folder that holds only the state of a job with the same result."""
        scratch = self.out.hidden / _scratch_name(task, plan)
        stamps_path = self.out.private / f"{scratch.name}.sources.json"
        if stamps_path.exists():
            changed = _changed_since(stamps_path, sources)
        else:
            changed = self._take_over_unstamped(scratch, plan, sources)
        if changed and scratch.exists():
            shutil.rmtree(scratch)
            self.notices.append(f"{changed} has changed since the job was interrupted, so it started afresh.")
        write_json(stamps_path, {"version": FORMAT_VERSION, "sources": sources.stamps})

        earlier = self.choices(wanted_quantization, plan.dtype)
        settings = (earlier.settings if earlier else {}) | {phase.name: dict(phase.settings) for phase in plan.phases}
        asked = (wanted_quantization, plan.dtype)
        self._record.choices = Choices(asked=asked, quantization=plan.quantization, settings=settings)
        write_json(self._path, self._record.model_dump(mode="json"))
        return scratch

    def forget_seed(self) -> None:
        """The next run draws another."""
        with suppress(OSError):
            self._path.unlink()

    def forget_state(self) -> None:
        """The next run starts from the first step."""
        for scratch in _scratch_folders(self.out):
            shutil.rmtree(scratch, ignore_errors=True)

    def _take_over_unstamped(self, scratch: Path, plan: Plan, sources: Sources) -> str | None:
        """Version 0.1 stamped no sources, so their dates decide. Returns one that is newer than its state."""
        if scratch.exists():  # Its name vouches for the weights and inputs, but not for the configs.
            saved_ns = _first_saved_ns(scratch)
            return next((name for name in sources.stamps if touched_since(name, saved_ns)), None)
        choices = self._record.choices
        if not choices or (choices.quantization, choices.asked[1]) != (plan.quantization, plan.dtype):
            return None
        # A later version may name the folder otherwise. What was saved since the record was written is this job's.
        begun_ns = self._path.stat().st_mtime_ns
        if self.out.private.exists() or any(touched_since(name, begun_ns, or_moved=True) for name in sources.stamps):
            return None
        for other in _scratch_folders(self.out):
            if any(path.stat().st_mtime_ns >= begun_ns for path in other.rglob("*")):
                rename(other, scratch)
                break
        return None


def remove_state(out: OutputFolder) -> None:
    """Removes all that jobs have kept in the hidden folder, and nothing else."""
    files = list(out.hidden.glob(PARTIAL_FILES.replace("*", RECORD_FILE)))
    if _has_own_record(out):
        files.append(out.hidden / RECORD_FILE)
    for path in files:
        with suppress(OSError):
            path.unlink()
    for scratch in _scratch_folders(out):
        shutil.rmtree(scratch, ignore_errors=True)
    out.clear_private()


def _has_own_record(out: OutputFolder) -> bool:
    """A damaged one is known by what lies beside it."""
    return bool(_read(out.hidden / RECORD_FILE) or out.private.exists() or _scratch_folders(out))


def _scratch_folders(out: OutputFolder) -> list[Path]:
    return list(out.hidden.glob(SCRATCH_FOLDERS))


def _scratch_name(task: Task, plan: Plan) -> str:
    request = task.request.model_dump(exclude_defaults=True)
    inputs = fingerprint(filter(Path.exists, task.request.inputs()))
    return digest(FORMAT_VERSION, request, task.weights_key(), inputs, plan.quantization, plan.dtype)


def _first_saved_ns(scratch: Path) -> int:
    return min(path.stat().st_mtime_ns for path in (scratch, *scratch.rglob("*")))


def _changed_since(stamps_path: Path, sources: Sources) -> str | None:
    """A source that differs from its stamp, or has none because it was not there."""
    try:
        earlier = Sources(dict(read_json_object(stamps_path)["sources"]))
    except (BadInput, KeyError, TypeError, ValueError):
        return str(stamps_path)
    stamped_ns = stamps_path.stat().st_mtime_ns
    added = (name for name in sources.without(earlier.paths).stamps if touched_since(name, stamped_ns, or_moved=True))
    return earlier.first_changed() or next(added, None)


def _read(path: Path) -> _Record | None:
    try:
        return _Record.model_validate(read_json_object(path))
    except (BadInput, ValidationError):
        return None


def remove_abandoned_files(cache: Path) -> None:
    """Those that a killed process was writing. A quantized model's is many gigabytes."""
    for path in cache.glob(f"*/{PARTIAL_FILES}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                path.unlink()
