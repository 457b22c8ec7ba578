"""Checks a request and plans it. Nothing here loads a weight."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from backends.adapters import adapter_for, parse_request
from backends.adapters.chain import SCOPE_MARK
from backends.adapters.contract import Context, Download, Task
from backends.adapters.request import Request
from backends.engine.devices.survey import survey
from backends.engine.planning.duration import corrected
from backends.engine.planning.machine import Machine, nominal_machine, past_name, this_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import PhasePlan, Plan
from backends.engine.planning.planner import Demands, make_plan
from backends.errors import BadInput
from backends.files import note_reads, noting_reads, read_json_object
from backends.store.home import Home
from backends.store.model_store import ModelStore
from backends.store.timings import Timings
from backends.units import MIB, gib

MAX_REQUEST_BYTES = MIB
VARY = "vary"
FIXES = {
    "set offload to auto": {"offload": "auto"},
    "set offload and quantization to auto": {"offload": "auto", "quantization": "auto"},
}


@dataclass(frozen=True)
class PlannedJob:
    """A task with its plan, whether or not that fits."""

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
        """Refuses a job that does not fit, or needs something that is not installed."""
        self.task.require_tools()
        if self.problem:
            raise BadInput(self.problem)

    @property
    def download_bytes(self) -> int:
        return sum(download.nbytes for download in self.task.downloads)

    def to_json(self) -> dict[str, Any]:
        """As `plan --json` prints it."""
        return self.plan.to_json() | {
            "problem": self.problem,
            "download_gib": gib(self.download_bytes),
            "warnings": list(self.notices),
            "request": self.task.request.model_dump(mode="json"),
        }


def read_request(path: Path, overrides: Mapping[str, Any] | None = None) -> Request:
    """A request's file, with paths relative to it."""
    fields = overlaid(read_json_object(path, MAX_REQUEST_BYTES), overrides or {})
    return parse_single(fields, path.absolute().parent)


def parse_single(fields: dict[str, Any], base: Path) -> Request:
    """As `parse_request`, with advice for a batch's template that is given as one job."""
    if any(name.strip().lower() == VARY for name in fields):
        raise BadInput(
            f'"{VARY}" makes many jobs of one request. Give the file to `batch`, or leave it out.', field=VARY
        )
    return parse_request(fields, base)


def overlaid(fields: Any, overrides: Any, depth: int = 3) -> Any:
    """Objects are merged, whatever the letter case of their names."""
    if not (depth and isinstance(fields, dict) and isinstance(overrides, Mapping)):
        return overrides
    spellings = {name.strip().lower(): name for name in fields}
    named = ((spellings.get(name.strip().lower(), name), value) for name, value in overrides.items())
    return fields | {name: overlaid(fields.get(name), value, depth - 1) for name, value in named}


def prepare(
    request: Request,
    options: MemoryOptions,
    home: Home,
    guardrail: Callable[[], Any] | None = None,
    unreachable: Collection[str] = (),
) -> Task:
    """Checks the request and its files' headers, and fills in its defaults.

    The task does without any optional download from the `unreachable` repositories.
    """
    store = ModelStore(home.models)

    def find(download: Download) -> Path | None:
        with noting_reads():  # What the store reads on its way shapes no result.
            path = store.find(download)
        if path and path.is_file():
            note_reads([path])
        return path

    def can_fetch(download: Download) -> bool:
        return not constants.HF_HUB_OFFLINE and download.repo not in unreachable

    context = Context(home.cache, options.wanted_quantization, find, guardrail, can_fetch=can_fetch)
    return adapter_for(request.model).prepare(request, context)


def machine_to_plan_for(options: MemoryOptions, home: Home) -> Machine:
    """A preset stands for its class of card on any machine; without one, this machine's card is asked."""
    if options.preset:
        return nominal_machine(options)
    card = survey(options.device)
    if card is None:
        from backends.engine.devices.device import open_device  # Only torch can ask an Arc.

        card = open_device(options.device).card()
    return Timings(home).applied_to(this_machine(card, options))


def unscoped(phase: str) -> str:
    """A phase's own name: "decode" for "shot 2/decode"."""
    return phase.rpartition(SCOPE_MARK)[2]


def plan_with(task: Task, machine: Machine, offload: str, quantization: str) -> Plan:
    """A bare plan, for searches and tables."""
    machine = machine.at(task.request.used_speed)
    return make_plan(lambda method: task.demands(method, machine.dtype), machine, offload, quantization)


def plan_task(task: Task, options: MemoryOptions, machine: Machine) -> PlannedJob:
    """The plan under the user's options, corrected by past jobs, with its notices and what would make it fit."""
    request = task.request
    machine = machine.at(request.used_speed)
    wanted = options.wanted_quantization
    demands = cache(lambda method: task.demands(method, machine.dtype))
    plan = make_plan(demands, machine, options.wanted_offload, wanted)
    decoding = _decoding_notices(demands, plan, machine)  # Its ratios need both sides uncorrected.
    counted = {phase.name: phase.seconds for phase in plan.phases}
    phases = tuple(_as_timed_before(phase, request, machine) for phase in plan.phases)
    weights = task.lossy(plan.quantization)
    low_precision = machine.low_precision.lossy([phase.roundable for phase in phases if phase.roundable])
    plan = replace(plan, phases=phases, lossy=(*weights, *low_precision))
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


def _as_timed_before(phase: PhasePlan, request: Request, machine: Machine) -> PhasePlan:
    """Past jobs also show what sparse attention saves on this model, so a phase that has any needs no range."""
    past = machine.past.get(past_name(request.model, request.speed, phase.name))
    return replace(phase, seconds=corrected(phase.seconds, past), hoped_saving=0.0) if past else phase


def _slower_speed(demands: Demands, machine: Machine, offload: str, quantization: str) -> str | None:
    """Quantized copies take memory, so a job may fit without them."""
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
        needs = f"{gib(phase.vram_bytes):.2f} GiB of device memory"
        has = plan.budget_bytes
        flag = "the budget (--budget)"
    else:
        phase = max(plan.phases, key=lambda phase: phase.ram_bytes)
        needs = f"{gib(phase.ram_bytes):.2f} GiB of system RAM"
        has = plan.ram_budget_bytes
        flag = "the RAM budget (--ram-budget)"
    fix = fix or f"lower {task.request.size_fields}, or free some memory and raise {flag}"
    return (
        f"This job does not fit: with offload {plan.offload}, its {phase.name} phase needs {needs}, "
        f"and the budget is {gib(has):.2f} GiB. To run it, {fix}."
    )
