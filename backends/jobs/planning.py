"""Checks a request and plans it. Nothing here loads a weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from backends.adapters import adapter_for, parse_request
from backends.adapters.contract import Context, Task
from backends.adapters.request import Request
from backends.engine.devices.survey import survey
from backends.engine.planning.duration import corrected
from backends.engine.planning.machine import Machine, nominal_machine, past_name, this_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import Plan
from backends.engine.planning.planner import Demands, make_plan
from backends.errors import BadInput
from backends.files import read_json_object
from backends.store.home import Home
from backends.store.model_store import ModelStore
from backends.store.timings import Timings
from backends.units import MIB, gib

MAX_REQUEST_BYTES = MIB
FIXES = {
    "set offload to auto": {"offload": "auto"},
    "set offload and quantization to auto": {"offload": "auto", "quantization": "auto"},
}


@dataclass(frozen=True)
class PlannedJob:
    task: Task
    plan: Plan
    notices: tuple[str, ...]
    counted_seconds: Mapping[str, float]
    """Each phase's time before past jobs corrected it."""
    problem: str | None
    """Why it does not fit, and what to change."""
    fix: str | None = None
    """The key of `FIXES` that would make it fit."""

    def require_runnable(self) -> None:
        self.task.require_tools()
        if self.problem:
            raise BadInput(self.problem)

    @property
    def download_bytes(self) -> int:
        return sum(download.nbytes for download in self.task.downloads)

    def to_json(self) -> dict[str, Any]:
        return self.plan.to_json() | {
            "problem": self.problem,
            "download_gib": gib(self.download_bytes),
            "warnings": list(self.notices),
            "request": self.task.request.model_dump(mode="json"),
        }


def read_request(path: Path, overrides: Mapping[str, Any] | None = None) -> Request:
    return parse_request(overlaid(read_json_object(path, MAX_REQUEST_BYTES), overrides or {}), path.absolute().parent)


def overlaid(fields: Any, overrides: Any, depth: int = 3) -> Any:
    """Objects are merged, whatever the letter case of their names."""
    if not (depth and isinstance(fields, dict) and isinstance(overrides, Mapping)):
        return overrides
    spellings = {name.strip().lower(): name for name in fields}
    named = ((spellings.get(name.strip().lower(), name), value) for name, value in overrides.items())
    return fields | {name: overlaid(fields.get(name), value, depth - 1) for name, value in named}


def prepare(request: Request, options: MemoryOptions, home: Home, guardrail: Callable[[], Any] | None = None) -> Task:
    return adapter_for(request.model).prepare(
        request, Context(home.cache, options.wanted_quantization, ModelStore(home.models).find, guardrail)
    )


def machine_to_plan_for(options: MemoryOptions, home: Home) -> Machine:
    """A preset stands for its class of card on any machine; without one, this machine's card is asked."""
    if options.preset:
        return nominal_machine(options)
    card = survey(options.device)
    if card is None:
        from backends.engine.devices.device import open_device  # Only torch can ask an Arc.

        card = open_device(options.device).card()
    return Timings(home).applied_to(this_machine(card, options))


def plan_with(task: Task, machine: Machine, offload: str, quantization: str) -> Plan:
    machine = machine.at(task.request.used_speed)
    return make_plan(lambda method: task.demands(method, machine.dtype), machine, offload, quantization)


def plan_task(task: Task, options: MemoryOptions, machine: Machine) -> PlannedJob:
    request, machine = task.request, machine.at(task.request.used_speed)
    wanted, demands = options.wanted_quantization, cache(lambda method: task.demands(method, machine.dtype))
    plan = make_plan(demands, machine, options.wanted_offload, wanted)
    decoding = _decoding_notices(demands, plan, machine)  # Its ratios need both sides uncorrected.
    counted = {phase.name: phase.seconds for phase in plan.phases}
    past = {name: machine.past.get(past_name(request.model, request.speed, name), ()) for name in counted}
    phases = tuple(replace(phase, seconds=corrected(phase.seconds, past[phase.name])) for phase in plan.phases)
    weights = task.lossy(plan.quantization)
    rounding = machine.low_precision.lossy([phase.roundable for phase in phases if phase.roundable])
    plan = replace(plan, phases=phases, lossy=(*weights, *rounding))
    notices = [*machine.notices, *machine.low_precision.notices, *task.notices]
    if plan.quantization != "none" and wanted == "auto":
        notices.append(f"Weights are quantized to {plan.quantization}: unquantized they would not fit, or would crawl.")
    elif plan.quantization != "none" and not any(plan.quantization in entry for entry in weights):
        notices.append(f"The weights are already quantized and run as they are, not as {plan.quantization}.")
    notices += decoding
    if plan.fits:
        return PlannedJob(task, plan, tuple(notices), counted, None)
    tried = {"offload": options.wanted_offload, "quantization": wanted}
    others = ((fix, tried | changes) for fix, changes in FIXES.items() if tried | changes != tried)
    fix = next((fix for fix, settings in others if make_plan(demands, machine, **settings).fits), None)
    advice = fix or _slower_speed(demands, machine, **tried)
    return PlannedJob(task, plan, tuple(notices), counted, _explain(task, plan, advice), fix)


def _slower_speed(demands: Demands, machine: Machine, offload: str, quantization: str) -> str | None:
    """Rounded copies take memory, so a job may fit without them."""
    for speed in ("fast", "exact"):
        slower = machine.at(speed)
        if slower != machine and make_plan(demands, slower, offload, quantization).fits:
            return f'set "speed" to "{speed}"'
    return None


def _decoding_notices(demands: Demands, plan: Plan, machine: Machine) -> list[str]:
    """Each token reads every weight once, so whatever else is done to a weight for each token shows in full."""
    decoding = [phase for phase in plan.phases if phase.is_token_by_token]

    def slowdown(quantization: str) -> str:
        resident = make_plan(demands, machine, "phase", quantization)
        seconds = sum(phase.seconds for phase in resident.phases if phase.is_token_by_token)
        return f"about {sum(phase.seconds for phase in decoding) / seconds:.1f} times as long" if seconds else "longer"

    if streamed := max((phase.placement.streamed for phase in decoding), default=0):
        return [
            f"Streaming is ruinous for token-by-token decoding: {streamed} layers are loaded again for every token, "
            f'which takes {slowdown(plan.quantization)}. Raise the budget, quantize, or set "kv_cache" to "int8".'
        ]
    if decoding and plan.quantization != "none" and not machine.has_fused_kernels:
        return [
            f"Without the fused kernels (Triton on an NVIDIA card), {plan.quantization} weights are expanded for every "
            f"token, so decoding takes {slowdown('none')} as with unquantized ones."
        ]
    return []


def _explain(task: Task, plan: Plan, fix: str | None) -> str:
    if plan.vram_bytes > plan.budget_bytes:
        phase = max(plan.phases, key=lambda phase: phase.vram_bytes)
        needs, has, flag = (
            f"{gib(phase.vram_bytes):.2f} GiB of device memory",
            plan.budget_bytes,
            "the budget (--budget)",
        )
    else:
        phase = max(plan.phases, key=lambda phase: phase.ram_bytes)
        needs, has, flag = (
            f"{gib(phase.ram_bytes):.2f} GiB of system RAM",
            plan.ram_budget_bytes,
            "the RAM budget (--ram-budget)",
        )
    fix = fix or f"lower {task.request.size_fields}, or free some memory and raise {flag}"
    return (
        f"This job does not fit: with offload {plan.offload}, its {phase.name} phase needs {needs}, "
        f"and the budget is {gib(has):.2f} GiB. To run it, {fix}."
    )
