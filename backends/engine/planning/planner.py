"""The planner: a pure function from a job's demands and a machine to a plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from backends.engine.planning.demand import RING_SLABS, SLAB_BYTES, SLOTS, PhaseDemand, Setup, streamed_blocks
from backends.engine.planning.machine import Machine
from backends.engine.planning.plan import PhasePlan, Placement, Plan
from backends.units import MIB

Demands = Callable[[str], Sequence[PhaseDemand]]
"""A job's phases under a given quantization."""

GPU_OVERHEAD_BYTES = 160 * MIB
"""cuBLAS's and cuDNN's workspaces, and the allocator's partly used pages."""
FRAGMENTATION = 0.05
PROCESS_BYTES = {True: 2048 * MIB, False: 640 * MIB}
"""RAM for Python, torch and, with a GPU, its libraries."""
# Estimates: four readers on a desktop's page cache, and a middling NVMe drive.
PAGE_CACHE_BYTES_PER_SECOND = 8e9
DISK_BYTES_PER_SECOND = 1.5e9
USABLE_SLOWDOWN = 2.0
USABLE_WAIT_SECONDS = 120.0
"""`auto` quantizes only if that would both halve the time and save this much."""


def make_plan(demands: Demands, machine: Machine, offload: str, quantization: str) -> Plan:
    """The fastest plan within both budgets. If there is none, the smallest, with `fits` false."""
    if quantization != "auto":
        return _best_mode(demands(quantization), machine, offload, quantization)
    phases = demands("none")
    best = _best_mode(phases, machine, offload, "none")
    floor = sum(
        max(phase.flops / machine.speeds.products, _traffic_seconds(phase.setups[0], machine)) for phase in phases
    )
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

    fastest = min(map(cost, fitting))
    return next(plan for plan in fitting if cost(plan) <= 1.01 * fastest)


def _plan_mode(phases: Sequence[PhaseDemand], machine: Machine, mode: str, quantization: str) -> Plan:
    all_weights = sum({phase.holder: sum(phase.block_bytes) + phase.fixed_bytes for phase in phases}.values())
    planned = []
    for phase in phases:
        others = all_weights - sum(phase.block_bytes) - phase.fixed_bytes if mode == "none" else 0
        options = [_plan_setup(phase, setup, machine, mode, others) for setup in phase.setups]
        in_vram = [option for option in options if option.vram_bytes <= machine.budget_bytes]
        fitting = [option for option in in_vram if option.ram_bytes <= machine.ram_bytes]
        if fitting:
            planned.append(min(fitting, key=lambda option: option.seconds))
        elif in_vram:
            planned.append(min(in_vram, key=lambda option: option.ram_bytes))
        else:
            planned.append(min(options, key=lambda option: option.vram_bytes))
    return Plan(
        mode, quantization, machine.dtype, machine.name, machine.budget_bytes, machine.ram_bytes, tuple(planned)
    )


def _plan_setup(phase: PhaseDemand, setup: Setup, machine: Machine, mode: str, other_weights: int) -> PhasePlan:
    overhead = other_weights + (GPU_OVERHEAD_BYTES if machine.is_gpu else 0)
    working = overhead + phase.fixed_bytes + setup.exact_bytes + int(setup.vram_bytes * (1 + FRAGMENTATION))
    base_ram = PROCESS_BYTES[machine.is_gpu] + setup.ram_bytes + (RING_SLABS * SLAB_BYTES if machine.is_gpu else 0)
    sizes = phase.block_bytes
    room = machine.budget_bytes if machine.is_gpu else min(machine.budget_bytes, machine.ram_bytes - base_ram)
    resident = len(sizes) if mode in ("none", "phase") else _most_resident(sizes, room - working, setup.sweeps)
    vram = max(working + _device_bytes(sizes, resident), overhead + phase.prelude_bytes + _kept(phase, mode))
    if not machine.is_gpu:
        base_ram += vram

    streamed = [sizes[index] for index in streamed_blocks(len(sizes), resident)]
    copies = [size + -size % SLAB_BYTES for size in streamed] if mode == "stream" and setup.sweeps > 1 else []
    in_ram = _count_within(copies, machine.ram_bytes - base_ram)
    placement = Placement(resident, len(streamed), in_ram, _count_within(copies[:in_ram], machine.pinnable_bytes))
    ram = base_ram + sum(copies[:in_ram])
    plan = PhasePlan(phase.name, placement, setup.settings, vram, ram, 0.0, phase.holder, phase.is_token_by_token)
    return replace(plan, seconds=_seconds(phase, setup, plan, streamed, machine))


def _kept(phase: PhaseDemand, mode: str) -> int:
    """With no offloading, the phase's own weights are still there from the last job."""
    return sum(phase.block_bytes) + phase.fixed_bytes if mode == "none" else 0


def _device_bytes(sizes: Sequence[int], resident: int) -> int:
    streamed = [sizes[index] for index in streamed_blocks(len(sizes), resident)]
    return sum(sizes) - sum(streamed) + min(SLOTS, len(streamed)) * max(streamed, default=0)


def _most_resident(sizes: Sequence[int], room: int, sweeps: int) -> int:
    if sweeps <= 1:
        return 0  # Each block is uploaded once either way.
    return next((count for count in range(len(sizes), 0, -1) if _device_bytes(sizes, count) <= room), 0)


def _count_within(sizes: Sequence[int], room: int) -> int:
    return next((count for count in range(len(sizes), 0, -1) if sum(sizes[:count]) <= room), 0)


def _traffic_seconds(setup: Setup, machine: Machine) -> float:
    traffic = setup.traffic_bytes if machine.has_fused_kernels else setup.plain_traffic_bytes
    return traffic / machine.speeds.memory


def _seconds(phase: PhaseDemand, setup: Setup, plan: PhasePlan, streamed: list[int], machine: Machine) -> float:
    """Transfers overlap arithmetic, so each pass takes as long as the slowest of its three streams of work."""
    link = machine.speeds.link
    held = sum(phase.block_bytes) + phase.fixed_bytes
    reread = sum(streamed[plan.placement.in_ram :]) * phase.file_bytes / max(held, 1)
    cached = reread <= machine.ram_bytes - plan.ram_bytes
    reading = reread / (PAGE_CACHE_BYTES_PER_SECOND if cached else DISK_BYTES_PER_SECOND)
    working = max(phase.flops / machine.speeds.products, _traffic_seconds(setup, machine))
    arithmetic = working * setup.slowdown / max(setup.sweeps, 1)
    first = max(arithmetic, phase.file_bytes / DISK_BYTES_PER_SECOND) if setup.sweeps else 0.0
    sweep = max(arithmetic, sum(streamed) / link, reading)
    if streamed and phase.is_token_by_token:  # A layer's turn is too short to hide a transfer, and no graph replays.
        sweep = arithmetic + max(sum(streamed) / link, reading)
    later = max(setup.sweeps - 1, 0) * sweep
    return phase.host_seconds + first + later + setup.spill_traffic_bytes / (link / 2)
