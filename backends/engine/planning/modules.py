"""The resource estimate of a phase that runs an ordinary `nn.Module`, whole on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from backends.engine.planning.demand import CONVOLUTION_START_SECONDS, SLAB_BYTES, PhaseDemand, Setup, Source
from backends.engine.weights.costs import source_of
from backends.engine.weights.stored import Weight, Weights, bytes_of

ALLOCATION_BYTES = 512
"""The allocator rounds each tensor up to a multiple of this."""


def module_estimate(
    name: str, weights: Weights | int, type_name: str, setups: Sequence[Setup], rounds: int = 1
) -> PhaseDemand:
    """For a module that is held as `type_name`. Each setup states one way to run it, with its working memory.

    `weights` may be placeholders, or only the number of values where a library reads the file.
    """
    demand = PhaseDemand(name, tuple(setups), rounds=rounds, start_seconds=CONVOLUTION_START_SECONDS)
    if isinstance(weights, int):
        return replace(demand, fixed_bytes=bytes_of(type_name, weights), source=Source(4 * weights))
    sizes = (bytes_of(type_name, weight.count) for weight in weights.values())
    held = sum(size + -size % ALLOCATION_BYTES for size in sizes)
    # A group lies on the device as stored and as converted, beside its final copy.
    arriving = max(sum(8 * weight.count for weight in group.values()) for group in loading_groups(weights))
    return replace(demand, fixed_bytes=held, source=source_of(weights), prelude_bytes=held + arriving)


def loading_groups(weights: Weights) -> Iterator[dict[str, Weight]]:
    """The weights in groups of about a slab, so that a module never lies on the device twice."""
    group: dict[str, Weight] = {}
    nbytes = 0
    for name, weight in weights.items():
        if group and nbytes + 4 * weight.count > SLAB_BYTES:
            yield group
            group = {}
            nbytes = 0
        group[name] = weight
        nbytes += 4 * weight.count
    yield group
