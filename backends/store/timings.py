"""What this machine has shown of its speed: each card's calibration and autotuning, and how long its past jobs took."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from backends.adapters.request import Request
from backends.engine.planning.compiling import compiled_keys
from backends.engine.planning.low_precision import LowPrecision, autotune_conditions
from backends.engine.planning.machine import Machine, past_name
from backends.engine.planning.speeds import Speeds
from backends.errors import BadInput
from backends.files import digest, read_json_object, write_json
from backends.store.home import Home

if TYPE_CHECKING:
    from backends.engine.runtime import Engine

KEPT_JOBS = 12
"""For each phase of each model."""
SHORT_SECONDS = 60
"""A phase's first run compiles its kernels, which would be a large share of a time shorter than this."""
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Record(BaseModel):
    version: Literal[1] = 1
    speeds: Speeds | None = None
    past: dict[str, list[tuple[Seconds, Seconds]]] = {}
    """Counted and measured seconds, by model and phase."""
    trials: dict[str, LowPrecision] = {}
    """The autotuner's choices, by the conditions that they were made under."""

    def applied_to(self, machine: Machine) -> Machine:
        speeds = self.speeds or machine.speeds
        low_precision = self.trials.get(autotune_conditions(), machine.low_precision)
        return replace(
            machine, speeds=speeds, is_calibrated=bool(self.speeds), past=self.past, low_precision=low_precision
        )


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
        """The machine with what is known of its card."""
        return replace(_read(self._path(machine)).applied_to(machine), compiled=compiled_keys(self._folder.parent))

    def newest_applied_to(self, machine: Machine) -> Machine:
        """For a card that only torch can name: the record of the last one that ran."""
        paths = sorted(self._folder.glob("[!.]*.json"), key=lambda path: -path.stat().st_mtime_ns)
        return next((record for record in map(_read, paths) if record.speeds), _Record()).applied_to(machine)

    def wants_calibration(self, machine: Machine) -> bool:
        """A CPU runs only small jobs, which its past ones predict well enough."""
        return machine.is_gpu and _read(self._path(machine)).speeds is None

    def calibrate(self, engine: "Engine", machine: Machine) -> None:
        """Measures the card's speeds, and forgets the past jobs that corrected the earlier ones."""
        from backends.engine.calibration import measure_speeds  # Imports torch.

        trials = _read(self._path(machine)).trials
        self._write(machine, _Record(speeds=measure_speeds(engine, machine.dtype), trials=trials))

    def autotune_kernels(self, engine: "Engine", machine: Machine) -> LowPrecision:
        """The verdict is kept, so that a close race cannot change a seed's result from one day to the next."""
        from backends.engine.autotune import autotune_kernels  # Imports torch.

        record = _read(self._path(machine))
        low_precision = record.trials[autotune_conditions()] = autotune_kernels(engine, machine.dtype)
        self._write(machine, record)
        return low_precision

    def learn(
        self, machine: Machine, request: Request, planned: Mapping[str, float], seconds: Mapping[str, float]
    ) -> None:
        """From the `planned` and measured `seconds` of each phase, for a job that ran from start to end."""
        record = _read(self._path(machine))
        known = set(record.past)
        for phase, counted in planned.items():
            if counted > 0 and seconds.get(phase, 0) > 0:
                name = past_name(request.model, request.speed, phase)
                is_skewed = machine.has_fused_kernels and name not in known and seconds[phase] < SHORT_SECONDS
                learnt = [] if is_skewed else [(counted, seconds[phase])]
                record.past[name] = [*record.past.get(name, []), *learnt][-KEPT_JOBS:]
        self._write(machine, record)

    def _path(self, machine: Machine) -> Path:
        version = _Record.model_fields["version"].default
        return self._folder / f"{digest(version, machine.name, machine.dtype, machine.has_fused_kernels)}.json"

    def _write(self, machine: Machine, record: _Record) -> None:
        with suppress(OSError):  # A full disk must not fail a finished job.
            write_json(self._path(machine), record.model_dump(mode="json"))
