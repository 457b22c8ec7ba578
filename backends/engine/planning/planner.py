"""The planner: from a job's demands and a machine to a plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from backends.engine.planning.attention import HOPED_SHARE
from backends.engine.planning.compiling import with_compiling
from backends.engine.planning.demand import RING_SLABS, SLAB_BYTES, SLOTS, PhaseDemand, Setup, streamed_blocks
from backends.engine.planning.duration import (
    NEW_PROCESS_SECONDS,
    PINNING_SLOWDOWN,
    phase_seconds,
    reading_seconds,
    working_seconds,
)
from backends.engine.planning.machine import Machine
from backends.engine.planning.plan import PhasePlan, Placement, Plan
from backends.engine.weights.page_cache import cached_share
from backends.units import MIB

Demands = Callable[[str], Sequence[PhaseDemand]]
"""A job's phases under a given quantization."""

GPU_OVERHEAD_BYTES = {True: 176 * MIB, False: 208 * MIB}
"""cuBLAS's and cuDNN's workspaces, and the allocator's partly used pages, on a lean machine and on another."""
FRAGMENTATION = {True: 0.03, False: 0.05}
"""Of the working memory, likewise."""
QUANTIZED_HOLE_BYTES = 56 * MIB
"""Quantized operands add tensors of further sizes, and so further partly used pages."""
PROCESS_BYTES = {True: 2048 * MIB, False: 640 * MIB}
"""RAM for Python, torch and, with a GPU, its libraries."""
TIE = 0.01
"""Of two offload modes whose times differ by less than this share, the one that offloads less is taken."""
USABLE_SLOWDOWN = 2.0
USABLE_WAIT_SECONDS = 120.0
"""`auto` quantizes only if that would both halve the time and save this much."""


def make_plan(demands: Demands, machine: Machine, offload: str, quantization: str) -> Plan:
    """The fastest plan within both budgets. If there is none, the smallest, with `fits` false."""
    phases = cache(demands)
    plan = _choose(phases, machine, offload, quantization)
    return _as_found(plan, phases(plan.quantization), machine) if plan.fits else plan


def _choose(demands: Demands, machine: Machine, offload: str, quantization: str) -> Plan:
    if quantization != "auto":
        return _best_mode(demands(quantization), machine, offload, quantization)
    best = _best_mode(demands("none"), machine, offload, "none")
    floor = sum(working_seconds(phase.setups[0], machine) for phase in demands("none"))
    if best.fits and not _much_faster(floor, best.seconds):
        return best
    for method in ("int8", "nf4"):  # Mildest first.
        lossy = _best_mode(demands(method), machine, offload, method)
        if lossy.fits and (not best.fits or _much_faster(lossy.seconds, best.seconds)):
            best = lossy
    return best


def _much_faster(seconds: float, than: float) -> bool:
    return than > USABLE_SLOWDOWN * seconds and than > seconds + USABLE_WAIT_SECONDS


def _best_mode(phases: Sequence[PhaseDemand], machine: Machine, offload: str, quantization: str) -> Plan:
    modes = ("none", "phase", "stream", "disk") if offload == "auto" else (offload,)
    plans = [_plan_mode(phases, machine, mode, quantization) for mode in modes]
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:
        return plans[-1]

    def cost(plan: Plan) -> float:
        # Filling RAM with part of a model starves the page cache, and the desktop, for little gain.
        partial = any(0 < phase.placement.in_ram < phase.placement.streamed for phase in plan.phases)
        return plan.seconds * (1.1 if partial else 1.0)

    def tolerance(plan: Plan) -> float:
        # Copies in RAM serve one phase, so a job of many phases has no more reason to make them than a job of one.
        copying = [phase.seconds for phase in plan.phases if phase.placement.in_ram]
        return TIE * min(max(copying, default=fastest), fastest)

    fastest = min(map(cost, fitting))
    return next(plan for plan in fitting if cost(plan) <= fastest + tolerance(plan))


def _plan_mode(phases: Sequence[PhaseDemand], machine: Machine, mode: str, quantization: str) -> Plan:
    all_weights = sum({phase.holder: phase.weight_bytes for phase in phases}.values())
    planned: list[PhasePlan] = []
    latest: dict[tuple[str, int], tuple[PhaseDemand, PhasePlan]] = {}  # A film's shots have the same few phases.
    pinned = 0
    for phase in phases:
        earlier, chosen = latest.get((phase.holder, pinned), (None, None))
        if not (earlier and chosen and replace(earlier, name=phase.name) == phase):
            others = all_weights - phase.weight_bytes if mode == "none" else 0
            chosen = _best_setup(phase, machine, mode, others, pinned)
            latest[phase.holder, pinned] = phase, chosen
        planned.append(replace(chosen, name=phase.name))
        pinned = max(pinned, _pinned_bytes(phase, chosen.placement))
    budgets = machine.budget_bytes, machine.ram_bytes
    return Plan(
        mode, quantization, machine.dtype, machine.name, *budgets, tuple(planned), low_precision=machine.low_precision
    )


def _best_setup(phase: PhaseDemand, machine: Machine, mode: str, other_weights: int, pinned_before: int) -> PhasePlan:
    options = [_plan_setup(phase, setup, machine, mode, other_weights, pinned_before) for setup in phase.setups]
    in_vram = [option for option in options if option.vram_bytes <= machine.budget_bytes]
    if fitting := [option for option in in_vram if option.ram_bytes <= machine.ram_bytes]:
        return min(fitting, key=lambda option: option.seconds)
    if in_vram:
        return min(in_vram, key=lambda option: option.ram_bytes)
    return min(options, key=lambda option: option.vram_bytes)


def _plan_setup(
    phase: PhaseDemand, setup: Setup, machine: Machine, mode: str, other_weights: int, pinned_before: int
) -> PhasePlan:
    overhead = other_weights + (GPU_OVERHEAD_BYTES[machine.is_lean] if machine.is_gpu else 0)
    if machine.is_gpu and machine.low_precision.within(setup.roundable).products:
        overhead += QUANTIZED_HOLE_BYTES
    counted = setup.lean_bytes if machine.is_lean and setup.lean_bytes is not None else setup.vram_bytes
    counted += machine.low_precision.extra_bytes(setup.roundable)
    working = overhead + phase.fixed_bytes + setup.exact_bytes + int(counted * (1 + FRAGMENTATION[machine.is_lean]))
    base_ram = PROCESS_BYTES[machine.is_gpu] + setup.ram_bytes + (RING_SLABS * SLAB_BYTES if machine.is_gpu else 0)
    sizes = phase.block_bytes
    room = machine.budget_bytes if machine.is_gpu else min(machine.budget_bytes, machine.ram_bytes - base_ram)
    resident = len(sizes) if mode in ("none", "phase") else _most_resident(sizes, room - working, setup.sweeps)
    # With no offloading, the phase's own blocks may still be there from the last job.
    prelude = overhead + phase.prelude_bytes + (sum(sizes) if mode == "none" else 0)
    vram = working + _device_bytes(sizes)[resident]
    # Keeping other phases' weights on the card is no reason to run at the cap.
    if machine.is_gpu and mode != "none" and vram - setup.yielding_bytes <= room:
        vram = min(vram, room)
    vram = max(vram, prelude)
    if not machine.is_gpu:
        base_ram += vram

    streamed = [sizes[index] for index in streamed_blocks(len(sizes), resident)]
    copies = [size + -size % SLAB_BYTES for size in streamed] if mode == "stream" and setup.sweeps > 1 else []
    in_ram = _count_within(copies, machine.ram_bytes - base_ram)
    place = Placement(resident, len(streamed), in_ram, _count_within(copies[:in_ram], machine.pinnable_bytes))
    ram = base_ram + sum(copies[:in_ram])
    loading = reading_seconds(phase, machine, 0.0) + _pinning_seconds(phase, place, machine, pinned_before)
    seconds = phase_seconds(phase, setup, place, machine, machine.cache_bytes(ram), loading)
    return PhasePlan(
        phase.name, place, setup.settings, vram, ram, seconds, phase.holder, phase.is_token_by_token, setup.roundable
    )


def _as_found(plan: Plan, phases: Sequence[PhaseDemand], machine: Machine) -> Plan:
    """The figures for the weights and cached files that the job will find.

    No choice depends on those, so that a seed gives the same result on a cold machine and a warm one.
    """
    sizes = {phase.holder: phase.weight_bytes for phase in phases}
    keeps = plan.offload == "none"
    loaded = {holder for holder, method in machine.held or () if keeps and method == plan.quantization}
    found: list[PhasePlan] = []
    pinned = 0
    for phase, planned in zip(phases, plan.phases, strict=True):
        setup = next(setup for setup in phase.setups if setup.settings == planned.settings)
        spare_ram = machine.cache_bytes(planned.ram_bytes)
        loading = reading_seconds(phase, machine, _cached_share(phase, machine, spare_ram))
        loading += _pinning_seconds(phase, planned.placement, machine, pinned)
        is_handed_on = bool(found) and found[-1].holding == planned.holding
        if phase.holder in loaded or is_handed_on:
            loading = 0.0
        elif keeps:
            loading /= phase.rounds
        seconds = phase_seconds(phase, setup, planned.placement, machine, spare_ram, loading)
        hoped = phase_seconds(phase, setup, planned.placement, machine, spare_ram, loading, HOPED_SHARE)
        absent = 0
        if keeps and machine.held is not None:
            loaded.add(phase.holder)
            recurring = {other.holder for other in phases if min(other.rounds, phase.rounds) > 1}
            absent = sum(size for holder, size in sizes.items() if holder not in loaded | recurring)
        found.append(
            replace(
                planned,
                vram_bytes=planned.vram_bytes - absent,
                seconds=seconds,
                hoped_saving=seconds - hoped,
                rehearse=phase.rehearse,
            )
        )
        pinned = max(pinned, _pinned_bytes(phase, planned.placement))
    if machine.is_gpu and machine.is_new_process:
        found = _in_new_process(found, phases, machine)
    return replace(plan, phases=tuple(with_compiling(found, phases, machine)))


def _in_new_process(planned: list[PhasePlan], phases: Sequence[PhaseDemand], machine: Machine) -> list[PhasePlan]:
    """Each model meets kernels of its own, so their first phases share the wait."""
    firsts = {phase.holder: phase.name for phase in reversed(phases) if phase.weight_bytes}.values()
    share = NEW_PROCESS_SECONDS * machine.speeds.cold_slowdown / max(len(firsts), 1)
    return [replace(plan, seconds=plan.seconds + share) if plan.name in firsts else plan for plan in planned]


def _cached_share(phase: PhaseDemand, machine: Machine, spare_ram_bytes: int) -> float:
    if not machine.is_calibrated:
        return 0.0
    # A file that is not there yet will just have been written.
    return cached_share(phase.source.paths) if phase.source.paths else float(phase.source.nbytes <= spare_ram_bytes)


def _pinned_bytes(phase: PhaseDemand, place: Placement) -> int:
    return place.pinned * max(phase.block_bytes, default=0)


def _pinning_seconds(phase: PhaseDemand, place: Placement, machine: Machine, pinned_before: int) -> float:
    """torch uses an earlier phase's pinned pages again."""
    fresh_bytes = max(0, _pinned_bytes(phase, place) - pinned_before)
    return fresh_bytes * PINNING_SLOWDOWN / machine.speeds.pinning / phase.rounds


@lru_cache(maxsize=64)
def _device_bytes(sizes: tuple[int, ...]) -> list[int]:
    """For each count of resident blocks."""
    streams = ([sizes[index] for index in streamed_blocks(len(sizes), count)] for count in range(len(sizes) + 1))
    return [sum(sizes) - sum(each) + min(SLOTS, len(each)) * max(each, default=0) for each in streams]


def _most_resident(sizes: tuple[int, ...], room: int, sweeps: int) -> int:
    if sweeps <= 1:
        return 0  # Each block is uploaded once either way.
    return max((count for count, nbytes in enumerate(_device_bytes(sizes)) if nbytes <= room), default=0)


def _count_within(sizes: Sequence[int], room: int) -> int:
    return next((count for count in range(len(sizes), 0, -1) if sum(sizes[:count]) <= room), 0)
