"""A plan: what goes where, and what it will cost."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from backends.engine.planning.low_precision import LowPrecision, Roundable
from backends.units import gib

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Placement:
    """Counts of blocks. Those that are neither resident nor in RAM are read from their files each pass."""

    resident: int = 0
    streamed: int = 0
    in_ram: int = 0
    pinned: int = 0


@dataclass(frozen=True)
class PhasePlan:
    """Where one phase's weights lie, its settings, and its predicted memory and time."""

    name: str
    placement: Placement
    settings: Mapping[str, int]
    vram_bytes: int
    ram_bytes: int
    seconds: float
    holder: str
    is_token_by_token: bool
    roundable: Roundable | None = None
    hoped_saving: float = 0.0
    """The seconds that sparse attention may save. Only a run shows how sparse a model's attention is."""
    rehearse: Callable[[Any], None] | None = field(default=None, compare=False, repr=False)
    """As its estimate's."""
    uncompiled: str = ""
    """Identifies its kernels, if this machine has yet to compile them."""

    @property
    def holding(self) -> tuple[str, Placement]:
        """Phases with equal values here can use the same loaded weights."""
        return self.holder, self.placement


@dataclass(frozen=True)
class Plan:
    """A job's phases in order, with the choices that hold for all of them."""

    offload: str
    quantization: str
    dtype: str
    device: str
    budget_bytes: int
    ram_budget_bytes: int
    phases: tuple[PhasePlan, ...]
    lossy: tuple[str, ...] = ()
    low_precision: LowPrecision = field(default_factory=LowPrecision)

    @property
    def vram_bytes(self) -> int:
        """The peak over its phases."""
        return max(phase.vram_bytes for phase in self.phases)

    @property
    def ram_bytes(self) -> int:
        """The peak over its phases."""
        return max(phase.ram_bytes for phase in self.phases)

    @property
    def seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)

    @property
    def seconds_range(self) -> tuple[float, float] | None:
        """The least and the most, where the time depends on how many blocks sparse attention can skip."""
        saving = sum(phase.hoped_saving for phase in self.phases)
        return (self.seconds - saving, self.seconds) if saving > 0 else None

    @property
    def fits(self) -> bool:
        """Whether both peaks are within their budgets."""
        return self.vram_bytes <= self.budget_bytes and self.ram_bytes <= self.ram_budget_bytes

    def phase(self, name: str) -> PhasePlan:
        return next(phase for phase in self.phases if phase.name == name)

    def to_json(self) -> dict[str, Any]:
        """As the command line prints it, and a result holds it."""
        return {
            "version": FORMAT_VERSION,
            "fits": self.fits,
            "offload": self.offload,
            "quantization": self.quantization,
            "dtype": self.dtype,
            "device": self.device,
            "budget_gib": gib(self.budget_bytes),
            "ram_budget_gib": gib(self.ram_budget_bytes),
            "peak_vram_gib": gib(self.vram_bytes),
            "peak_ram_gib": gib(self.ram_bytes),
            "seconds": round(self.seconds, 3),
            "seconds_range": self.seconds_range and [round(seconds, 3) for seconds in self.seconds_range],
            "lossy": list(self.lossy),
            "products": self.low_precision.products and self.low_precision.products.kind,
            "phases": [
                {
                    "name": phase.name,
                    "peak_vram_gib": gib(phase.vram_bytes),
                    "peak_ram_gib": gib(phase.ram_bytes),
                    "seconds": round(phase.seconds, 3),
                    "blocks": asdict(phase.placement),
                    "settings": dict(phase.settings),
                }
                for phase in self.phases
            ],
        }
