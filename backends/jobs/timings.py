"""What this machine has shown of its speed: each card's calibration, and how long its past jobs took."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from backends.engine.planning.machine import Machine, past_name
from backends.engine.planning.speeds import Speeds
from backends.errors import BadInput
from backends.files import digest, read_json_object, write_json
from backends.jobs.home import Home

if TYPE_CHECKING:
    from backends.engine.runtime import Engine
    from backends.jobs.planning import PlannedJob

KEPT_JOBS = 12
"""For each phase of each model."""
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Record(BaseModel):
    version: Literal[1] = 1
    speeds: Speeds | None = None
    past: dict[str, list[tuple[Seconds, Seconds]]] = {}
    """Counted and measured seconds, by model and phase."""

    def applied_to(self, machine: Machine) -> Machine:
        return replace(machine, speeds=self.speeds or machine.speeds, is_calibrated=bool(self.speeds), past=self.past)


def _read(path: Path) -> _Record:
    try:
        record = _Record.model_validate(read_json_object(path))
    except (BadInput, ValidationError):
        return _Record()
    return record if not record.speeds or all(rate > 0 for rate in asdict(record.speeds).values()) else _Record()


class Timings:
    """One file for each card, number format and kind of kernels. One that is damaged is measured anew."""

    def __init__(self, home: Home) -> None:
        self._folder = home.cache / "timings"

    def applied_to(self, machine: Machine) -> Machine:
        return _read(self._path(machine)).applied_to(machine)

    def newest_applied_to(self, machine: Machine) -> Machine:
        """For a card that only torch can name: the record of the last one that ran."""
        paths = sorted(self._folder.glob("[!.]*.json"), key=lambda path: -path.stat().st_mtime_ns)
        return next((record for record in map(_read, paths) if record.speeds), _Record()).applied_to(machine)

    def wants_calibration(self, machine: Machine) -> bool:
        """A CPU runs only small jobs, which its past ones predict well enough."""
        return machine.is_gpu and _read(self._path(machine)).speeds is None

    def calibrate(self, engine: "Engine", machine: Machine) -> None:
        from backends.engine.calibration import measure_speeds  # Imports torch.

        self._write(machine, _Record(speeds=measure_speeds(engine, machine.dtype)))

    def learn(self, machine: Machine, job: "PlannedJob", seconds: Mapping[str, float]) -> None:
        """For a job that ran from its start to its end as planned."""
        record = _read(self._path(machine))
        for phase, counted in job.counted_seconds.items():
            if counted > 0 and seconds.get(phase, 0) > 0:
                name = past_name(job.task.request.model, phase)
                record.past[name] = [*record.past.get(name, []), (counted, seconds[phase])][-KEPT_JOBS:]
        self._write(machine, record)

    def _path(self, machine: Machine) -> Path:
        return self._folder / f"{digest(machine.name, machine.dtype, machine.has_fused_kernels)}.json"

    def _write(self, machine: Machine, record: _Record) -> None:
        with suppress(OSError):  # A full disk must not fail a finished job.
            write_json(self._path(machine), record.model_dump(mode="json"))
