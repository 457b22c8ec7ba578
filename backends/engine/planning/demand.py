"""What a job asks of the machine, phase by phase. Adapters state it; the planner meets it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.engine.planning.low_precision import Roundable
from backends.engine.planning.work import Work
from backends.units import MIB

SLOTS = 2
"""Streamed blocks on the device at once: one computing, one arriving."""
SLAB_BYTES = 32 * MIB
RING_SLABS = 8
LARGEST_CHUNK = 32768
SMALLEST_CHUNK = 256
TILE = 256
"""Matrix and attention kernels work in tiles of up to this many tokens."""
CONVOLUTION_START_SECONDS = 0.14
"""The convolution library plans for each new shape."""


@dataclass(frozen=True)
class Setup:
    """One way to run a phase. Setups differ in memory and time, and in result by rounding at most."""

    vram_bytes: int
    """Working memory: everything but the held weights."""
    settings: Mapping[str, int] = field(default_factory=dict)
    """What the adapter needs to run this way, such as a chunk size."""
    ram_bytes: int = 0
    sweeps: int = 1
    """Passes over the blocks."""
    slowdown: float = 1.0
    exact_bytes: int = 0
    """Further working memory in a few large tensors of known size, which need no margin."""
    lean_bytes: int | None = None
    """In place of `vram_bytes` on a lean machine, where it can be counted closely."""
    yielding_bytes: int = 0
    """Of either, holes that the allocator keeps while it may, and gives back when it meets the cap."""
    work: Work = field(default_factory=Work)
    """Of the whole phase."""
    roundable: Roundable | None = None


@dataclass(frozen=True)
class Source:
    """The files that a phase's weights come from."""

    nbytes: int = 0
    cast_bytes: int = 0
    """Of those, the ones that the host converts to another number format."""
    paths: frozenset[Path] = frozenset()


@dataclass(frozen=True)
class PhaseDemand:
    """One phase's resource estimate: its weights, and the ways that it can run."""

    name: str
    setups: tuple[Setup, ...]
    block_bytes: tuple[int, ...] = ()
    """The weights that can be streamed, block by block."""
    fixed_bytes: int = 0
    """The weights that stay on the device throughout the phase."""
    source: Source = Source()
    prelude_bytes: int = 0
    """Device memory that is needed only before the blocks load."""
    shares: str = ""
    """Phases that give the same name here use the same weights, and hand them on."""
    is_token_by_token: bool = False
    rounds: int = 1
    """How often a job that works in pieces comes to this phase."""
    rehearse: Callable[[Any], None] | None = field(default=None, compare=False)
    """Runs one pass in a `Phase` on the meta device, which shows the kernels and the memory that it needs."""
    start_seconds: float = 0.0
    """On the usual host, for what each round does once beside reading the weights."""

    @classmethod
    def of_nothing(cls, name: str) -> "PhaseDemand":
        """A plan needs a phase, even if all its job's work has been kept."""
        return cls(name, (Setup(0),))

    @property
    def holder(self) -> str:
        """The name under which its weights are held, which phases of one model share."""
        return self.shares or self.name

    @property
    def weight_bytes(self) -> int:
        return sum(self.block_bytes) + self.fixed_bytes


def solver_work(values: int, steps: int) -> Work:
    """The solver keeps its state in RAM, and goes over it about a dozen times a step."""
    return Work(host_memory=30 * 4 * values * steps, spilled=4 * values * steps)


def chunk_sizes(tokens: int) -> list[int]:
    """Sizes that cut the tokens into nearly equal parts, largest first."""
    sizes = []
    limit = LARGEST_CHUNK
    while limit >= min(SMALLEST_CHUNK, max(tokens // 4, 1)):
        size = math.ceil(tokens / math.ceil(tokens / limit))
        sizes.append(min(size + -size % min(TILE, limit), tokens))
        limit //= 2
    return sorted(set(sizes), reverse=True)


def chunks(start: int, stop: int, size: int) -> list[slice]:
    """Slices of `size` that cover the range. The last may be shorter."""
    return [slice(at, min(at + size, stop)) for at in range(start, stop, size)]


def streamed_blocks(count: int, resident: int) -> list[int]:
    """Spread evenly, so that each transfer hides behind the resident blocks before it."""
    streamed = count - resident
    return [index for index in range(count) if (index + 1) * streamed // count > index * streamed // count]
