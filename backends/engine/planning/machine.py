"""The budgets and speeds that a plan is made for."""

import os
from dataclasses import dataclass

import presets
from backends.engine.devices import ram
from backends.engine.devices.card import Card
from backends.engine.kernels.wanted import wants_triton
from backends.engine.planning.options import MemoryOptions
from backends.units import GIB, gib

# Estimates of what is reached in practice; no machine is calibrated.
PEAK_SHARE = 0.8
CPU_FLOPS_PER_CORE = 3e10
CPU_COPY_BYTES_PER_SECOND = 5e9
CPU_MEMORY_BYTES_PER_SECOND = 2e10


@dataclass(frozen=True)
class Machine:
    name: str
    is_gpu: bool
    dtype: str
    budget_bytes: int
    ram_bytes: int
    pinnable_bytes: int
    flops: float
    link_bytes_per_second: float
    memory_bytes_per_second: float
    has_fused_kernels: bool
    notices: tuple[str, ...] = ()


def nominal_machine(options: MemoryOptions) -> Machine:
    """A typical machine of the preset's class, whatever this one is."""
    preset = presets.card_classes()[str(options.preset)]
    return Machine(
        name=preset.label,
        is_gpu=True,
        dtype=options.dtype or "bfloat16",
        budget_bytes=int((options.budget_gib or preset.budget_gib) * GIB),
        ram_bytes=int((options.ram_budget_gib or 0.7 * preset.ram_gib) * GIB),
        pinnable_bytes=int(0.45 * preset.ram_gib * GIB),
        flops=preset.tflops * 1e12 * PEAK_SHARE,
        link_bytes_per_second=preset.link_gb_per_second * 1e9 * PEAK_SHARE,
        memory_bytes_per_second=preset.memory_gb_per_second * 1e9 * PEAK_SHARE,
        has_fused_kernels=preset.vendor == "nvidia" and wants_triton(),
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
    ram_bytes = clamped("RAM budget", options.ram_budget_gib, ram.usable_bytes() + worker_ram_bytes)
    if card.is_gpu:
        speeds = chosen or presets.class_of(card.vendor, card.total_bytes / GIB)
        flops, link = speeds.tflops * 1e12 * PEAK_SHARE, speeds.link_gb_per_second * 1e9 * PEAK_SHARE
        memory = speeds.memory_gb_per_second * 1e9 * PEAK_SHARE
        dtype = "bfloat16" if card.has_bfloat16 else "float16"
    else:
        flops, link, dtype = CPU_FLOPS_PER_CORE * (os.cpu_count() or 1), CPU_COPY_BYTES_PER_SECOND, "float32"
        memory = CPU_MEMORY_BYTES_PER_SECOND
    pinnable = ram.pinnable_bytes() if card.is_gpu else 0
    return Machine(
        card.name, card.is_gpu, options.dtype or dtype, budget_bytes, ram_bytes, pinnable, flops, link, memory,
        card.vendor == "nvidia" and wants_triton(), tuple(notices),
    )  # fmt: skip
