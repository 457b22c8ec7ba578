"""How long a phase takes: counted from its work and the machine's speeds, and corrected by past jobs."""

import math
from collections.abc import Sequence

from backends.engine.planning.attention import SparseOverrides, sparse_time_share
from backends.engine.planning.demand import PhaseDemand, Setup, streamed_blocks
from backends.engine.planning.machine import Machine
from backends.engine.planning.plan import Placement
from backends.threads import THREADS

NEW_PROCESS_SECONDS = 1.1
"""For a process's first job on a GPU, which loads the libraries' kernels as it meets them."""
PAGEABLE_SLOWDOWN = 4.0
PINNING_SLOWDOWN = 1.25
"""Beside a job's reading, over the calibration's pinning alone."""
LAUNCH_SLOWDOWN = 1.6
QUANTIZED_LAUNCH_SLOWDOWN = 3.5
"""A model's launch, with the Python around it, over the calibration's bare one."""
UNRECORDED_PASSES = 3
"""About how often the host launches a pass that is otherwise replayed: at first, to record it, and for new shapes."""
TOKEN_LAUNCH_SECONDS = {True: 3.4e-6, False: 2.4e-6}
"""What a fused or a plain kernel's start costs in a recorded graph if it is too short to fill the card, as one
token's are. Most plain ones are elementwise, and wait for no weights."""
ROUND_TRIP_SECONDS = 7.5e-4
TRUST_IN_COUNT = 0.15
"""Against one past phase of the same length."""


def working_seconds(setup: Setup, machine: Machine, kept_share: float = 1.0) -> float:
    """On the device, with every weight there. `kept_share` is of sparse attention's blocks."""
    work = setup.work
    speeds = machine.speeds
    low_precision = machine.low_precision.within(setup.roundable)
    matmul = work.products / speeds.products / (low_precision.products.gain if low_precision.products else 1)
    attention = work.attention / speeds.attention / (low_precision.attention.gain if low_precision.attention else 1)
    if backend := low_precision.sparse_backend:
        attention *= sparse_time_share(backend, SparseOverrides.from_environment().share or kept_share)
    arithmetic = matmul + attention + work.convolutions / speeds.convolutions + work.float32 / speeds.float32
    return arithmetic + (work.traffic if machine.has_fused_kernels else work.plain_traffic) / speeds.memory


def phase_seconds(
    phase: PhaseDemand,
    setup: Setup,
    place: Placement,
    machine: Machine,
    spare_ram_bytes: int,
    loading: float,
    kept_share: float = 1.0,
) -> float:
    """Transfers overlap arithmetic, so each pass takes as long as the slowest of its streams of work.

    `loading` is the time to bring the weights in once.
    """
    work = setup.work
    speeds = machine.speeds
    sweeps = max(setup.sweeps, 1)
    alone = _resident_seconds(phase, setup, place, machine, kept_share) / sweeps

    streamed = [phase.block_bytes[index] for index in streamed_blocks(len(phase.block_bytes), place.resident)]
    share = sum(streamed[place.in_ram :]) / max(phase.weight_bytes, 1)
    is_cached = share * phase.source.nbytes <= spare_ram_bytes
    arriving = max(sum(streamed) / speeds.link, share * reading_seconds(phase, machine, float(is_cached)))
    # A layer's turn at one token is too short to hide a transfer.
    later = alone + arriving if phase.is_token_by_token else max(alone, arriving)
    first = max(alone, loading) if phase.block_bytes else alone + loading
    loads = min(phase.rounds, sweeps) if phase.block_bytes else 1
    seconds = loads * first + (sweeps - loads) * later if setup.sweeps else 0.0
    seconds += work.host_memory / speeds.host_memory + work.host_pixels / speeds.pixels
    seconds += work.written / speeds.disk_writing + work.round_trips * ROUND_TRIP_SECONDS
    starting = phase.rounds * phase.start_seconds * speeds.cold_slowdown if machine.is_gpu else 0.0
    return starting + max(seconds, work.saved_pixels / speeds.pixels / THREADS)


def _resident_seconds(phase: PhaseDemand, setup: Setup, place: Placement, machine: Machine, kept_share: float) -> float:
    """Of all passes, if no block ever came late."""
    work = setup.work
    speeds = machine.speeds
    working = working_seconds(setup, machine, kept_share) * setup.slowdown
    working += work.spilled * PAGEABLE_SLOWDOWN / speeds.link
    launches = work.launches + (0 if machine.has_fused_kernels else work.plain_launches)
    is_quantized = machine.low_precision.within(setup.roundable).products is not None
    launching = launches / speeds.launches * (QUANTIZED_LAUNCH_SLOWDOWN if is_quantized else LAUNCH_SLOWDOWN)
    launching *= math.sqrt(speeds.cold_slowdown)  # A model's code is too long to stay in the CPU's caches.
    if setup.settings.get("small_step") and not place.streamed:
        recording = launching * UNRECORDED_PASSES / max(setup.sweeps, 1) * speeds.cold_slowdown
        starting = launches * TOKEN_LAUNCH_SECONDS[machine.has_fused_kernels] if phase.is_token_by_token else 0.0
        return working + recording + starting
    # The host runs only a little ahead of the device, so where both are about as busy each waits for the other.
    return math.pow(working**4 + launching**4, 1 / 4)


def reading_seconds(phase: PhaseDemand, machine: Machine, cached_share: float) -> float:
    """For all of a phase's files, a share of which the system has in its cache."""
    source = phase.source
    speeds = machine.speeds
    cached = (source.nbytes - source.cast_bytes) / speeds.cached_reading + source.cast_bytes / speeds.casting
    return cached_share * cached + (1 - cached_share) * max(cached, source.nbytes / speeds.disk_reading)


def corrected(seconds: float, past: Sequence[tuple[float, float]]) -> float:
    """By how far off earlier counts were. One of another length weighs less: a short phase is mostly its start."""
    weights = [min(seconds, counted) / max(seconds, counted) for counted, _ in past]
    errors = (weight * math.log(took / counted) for weight, (counted, took) in zip(weights, past, strict=True))
    return seconds * math.exp(sum(errors) / (sum(weights) + TRUST_IN_COUNT))
