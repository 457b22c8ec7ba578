"""How fast a machine does each kind of work: measured, or else nominal."""

import os
from dataclasses import dataclass

import presets

PEAK_SHARE = 0.8
"""Of a card's nominal figures, taken to be reached in practice."""
CPU_FLOPS_PER_CORE = 3e10
USUAL_PROCESS_STARTS = 12.4
"""Of the host that the planner's fixed times were measured on."""
MOST_COLD_FACTOR = 2.0
"""A virus scanner can slow a process's start far more than it slows a job."""


@dataclass(frozen=True)
class Speeds:
    """In operations or bytes a second. The defaults are estimates for a desktop with a middling NVMe drive."""

    products: float
    attention: float
    convolutions: float
    float32: float
    memory: float
    link: float
    launches: float = 1e5
    """Kernels that the host can start."""
    host_memory: float = 1e10
    pinning: float = 2e9
    cached_reading: float = 8e9
    casting: float = 4e9
    """Reading from the cache into a number format of another size."""
    disk_reading: float = 1.5e9
    disk_writing: float = 1e9
    pixels: float = 8e6
    """Compressed as PNG by one thread."""
    process_starts: float = USUAL_PROCESS_STARTS
    """Interpreters that the host can start, one after another, each importing a few modules."""

    @property
    def cold_slowdown(self) -> float:
        """Against the usual host, of code that runs once and touches fresh memory, as a compiler does.

        Hosts whose tight loops are within a tenth of each other can differ by 40% at this.
        """
        return min(max(USUAL_PROCESS_STARTS / self.process_starts, 1 / MOST_COLD_FACTOR), MOST_COLD_FACTOR)

    @classmethod
    def of_class(cls, card: presets.CardClass) -> "Speeds":
        """Nominal, from a preset's figures."""
        flops = card.tflops * 1e12 * PEAK_SHARE
        share = 1e9 * PEAK_SHARE
        return cls(
            flops, flops, flops / 1.3, flops / 4, card.memory_gb_per_second * share, card.link_gb_per_second * share
        )

    @classmethod
    def of_cpu(cls) -> "Speeds":
        """Nominal, from the number of cores."""
        flops = CPU_FLOPS_PER_CORE * (os.cpu_count() or 1)
        return cls(flops, flops, flops, flops, memory=2e10, link=5e9)
