"""What planning and running give back."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from backends.jobs.planning import PlannedJob


@dataclass(frozen=True)
class Phase:
    """One part of a plan, such as reading the prompt or denoising."""

    name: str
    seconds: float
    peak_vram_gib: float
    peak_ram_gib: float


@dataclass(frozen=True)
class Plan:
    """Whether a job fits, and what it is expected to take."""

    fits: bool
    problem: str | None
    """Why it does not fit, and what to change."""
    seconds: float
    """Without downloading."""
    seconds_range: tuple[float, float]
    """The least and the most, which differ where the time depends on what is made."""
    peak_vram_gib: float
    peak_ram_gib: float
    download_gib: float
    offload: str
    quantization: str
    lossy: list[str]
    warnings: list[str]
    phases: list[Phase] = field(repr=False)
    request: dict[str, Any] = field(repr=False)
    """With every default filled in."""
    _json: dict[str, Any] = field(repr=False, compare=False)

    @classmethod
    def _of(cls, job: PlannedJob) -> Self:
        facts = job.to_json()
        least, most = facts.get("seconds_range") or (facts["seconds"], facts["seconds"])
        return cls(
            fits=facts["fits"],
            problem=facts["problem"],
            seconds=facts["seconds"],
            seconds_range=(least, most),
            peak_vram_gib=facts["peak_vram_gib"],
            peak_ram_gib=facts["peak_ram_gib"],
            download_gib=facts["download_gib"],
            offload=facts["offload"],
            quantization=facts["quantization"],
            lossy=facts["lossy"],
            warnings=facts["warnings"],
            phases=[
                Phase(phase["name"], phase["seconds"], phase["peak_vram_gib"], phase["peak_ram_gib"])
                for phase in facts["phases"]
            ],
            request=facts["request"],
            _json=copy.deepcopy(facts),
        )

    def to_json(self) -> dict[str, Any]:
        """All of it, as `plan --json` prints it."""
        return copy.deepcopy(self._json)


@dataclass(frozen=True)
class Result:
    """A finished job."""

    outputs: list[Path]
    """Absolute, and the main one first."""
    folder: Path
    seed: int
    seconds: float
    """Of all its phases together."""
    peak_vram_gib: float
    peak_ram_gib: float
    lossy: list[str]
    warnings: list[str]
    request: dict[str, Any] = field(repr=False)
    """With every default filled in. Running it repeats the job."""
    _json: dict[str, Any] = field(repr=False, compare=False)

    @classmethod
    def _of(cls, folder: Path, facts: dict[str, Any]) -> Self:
        return cls(
            outputs=[folder / name for name in facts["outputs"]],
            folder=folder,
            seed=facts["request"]["seed"],
            seconds=round(sum(facts["seconds"].values()), 3),
            peak_vram_gib=facts["peak_vram_gib"],
            peak_ram_gib=facts["peak_ram_gib"],
            lossy=facts["lossy"],
            warnings=facts["warnings"],
            request=facts["request"],
            _json=copy.deepcopy(facts),
        )

    def to_json(self) -> dict[str, Any]:
        """All of it, as `result.json` holds it."""
        return copy.deepcopy(self._json)
