"""The budgets and speeds that a plan is made for."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import presets
from backends.engine.devices import ram
from backends.engine.devices.card import Card
from backends.engine.kernels.wanted import wants_triton
from backends.engine.planning.low_precision import LowPrecision
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.speeds import Speeds
from backends.units import GIB, gib


@dataclass(frozen=True)
class Machine:
    """A card and its host, as the planner sees them."""

    name: str
    is_gpu: bool
    dtype: str
    budget_bytes: int
    ram_bytes: int
    pinnable_bytes: int
    speeds: Speeds
    has_fused_kernels: bool
    notices: tuple[str, ...] = ()
    is_calibrated: bool = False
    past: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
    """Counted and measured seconds of earlier jobs, by model and phase."""
    held: frozenset[tuple[str, str]] | None = frozenset()
    """The job's weights that the last one left on the card, by holder and quantization. None if any may be there."""
    has_expandable_segments: bool = False
    free_ram_bytes: int = 0
    """The system caches files in it, whatever the RAM budget."""
    low_precision: LowPrecision = field(default_factory=LowPrecision)
    compiled: frozenset[str] | None = None
    """As `compiled_keys`. None if compiling is not counted, as for a preset's card."""
    is_new_process: bool = False
    """Whether the job will be the first of its process."""

    def at(self, speed: str) -> "Machine":
        """With only the arithmetic that the request's speed allows."""
        return replace(self, low_precision=self.low_precision.at(speed))

    def cache_bytes(self, used_ram_bytes: int) -> int:
        """The RAM that is left for the system's file cache."""
        return max(self.ram_bytes, self.free_ram_bytes) - used_ram_bytes

    @property
    def is_lean(self) -> bool:
        """Whether the kernels need no scratch, and the allocator reserves little more than is in use."""
        return self.has_fused_kernels and self.has_expandable_segments


def past_name(model: str, speed: str, phase: str) -> str:
    """A key of `Machine.past`. The steps of a chain, whose phases are named "step/phase", share theirs."""
    phase = phase.rpartition("/")[2]
    return f"{model} {phase}" if speed == "exact" else f"{model} {phase} {speed}"


def _expands_segments() -> bool:
    """They are switched on where they exist, unless the user has configured the allocator."""
    settings = [value for name, value in os.environ.items() if name.startswith("PYTORCH") and "ALLOC_CONF" in name]
    return sys.platform == "linux" and all("expandable_segments:True" in value for value in settings)


def nominal_machine(options: MemoryOptions) -> Machine:
    """A typical machine of the preset's class, whatever this one is."""
    preset = presets.card_classes()[str(options.preset)]
    is_fused = preset.vendor == "nvidia" and wants_triton()
    return Machine(
        name=preset.label,
        is_gpu=True,
        dtype=options.dtype or "bfloat16",
        budget_bytes=int((options.budget_gib or preset.budget_gib) * GIB),
        ram_bytes=int((options.ram_budget_gib or 0.7 * preset.ram_gib) * GIB),
        pinnable_bytes=int(0.45 * preset.ram_gib * GIB),
        speeds=Speeds.of_class(preset),
        has_fused_kernels=is_fused,
        has_expandable_segments=_expands_segments(),
        low_precision=LowPrecision.assumed(preset.vendor, is_fused),
    )


def this_machine(card: Card, options: MemoryOptions, worker_ram_bytes: int = 0) -> Machine:
    """The card as it is now. Budgets are clamped to what is free, or will be when the worker turns to this job."""
    chosen = presets.card_classes()[options.preset] if options.preset else None
    notices: list[str] = []

    def clamped(what: str, asked_gib: float | None, free_bytes: int) -> int:
        if asked_gib is None:
            return free_bytes
        if asked_gib * GIB > free_bytes:
            notices.append(f"The {what} is {gib(free_bytes):.1f} GiB, not {asked_gib:g}: no more is free now.")
        return min(int(asked_gib * GIB), free_bytes)

    budget_gib = options.budget_gib or (chosen.budget_gib if chosen else None)
    budget_bytes = clamped("memory budget", budget_gib, card.usable_bytes)
    free_ram_bytes = ram.usable_bytes() + worker_ram_bytes
    ram_bytes = clamped("RAM budget", options.ram_budget_gib, free_ram_bytes)
    if card.is_gpu:
        speeds = Speeds.of_class(chosen or presets.class_of(card.vendor, card.total_bytes / GIB))
        dtype = "bfloat16" if card.has_bfloat16 else "float16"
    else:
        speeds = Speeds.of_cpu()
        dtype = "float32"
    pinnable = ram.pinnable_bytes() if card.is_gpu else 0
    is_fused = card.vendor == "nvidia" and wants_triton()
    return Machine(
        card.name,
        card.is_gpu,
        options.dtype or dtype,
        budget_bytes,
        ram_bytes,
        pinnable,
        speeds,
        is_fused,
        tuple(notices),
        has_expandable_segments=_expands_segments(),
        free_ram_bytes=free_ram_bytes,
        low_precision=LowPrecision.assumed(card.vendor, is_fused),
    )
