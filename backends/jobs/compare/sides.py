"""The two runs. Each is called in a process of its own, and only there is torch imported."""

import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from backends.adapters.contract import Task
from backends.adapters.reference import ReferenceResult, reference_for, set_shift
from backends.adapters.request import Request
from backends.engine.devices.ram import PeakMeter
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Listener
from backends.errors import DeadEnd
from backends.jobs.planning import prepare
from backends.media.audio import save_sound
from backends.media.video import write_frames
from backends.store.home import Home
from backends.units import GIB, gib

LATENTS_FILE = "latents.safetensors"
SOUND_FILE = "sound.wav"
RESIDENT = "everything resident"
MODEL_OFFLOAD = "model offload"
GROUP_OFFLOAD = "group offload"
MODES = (RESIDENT, MODEL_OFFLOAD, GROUP_OFFLOAD)
"""diffusers' own, the fastest first."""
OUT_OF = {"card": "It ran out of the card's memory.", "ram": "It ran out of RAM."}


@dataclass(frozen=True)
class Job:
    """What both sides are given."""

    request: Request
    options: MemoryOptions
    home: Home
    guardrail: Callable[[], Any] | None = None

    def task(self) -> Task:
        """Prepared anew, since a task is not sent between processes."""
        return prepare(self.request, self.options, self.home, self.guardrail)


@dataclass(frozen=True)
class ReferenceRun:
    """How diffusers fared in one of its modes."""

    mode: str | None = None
    """None if it did not get past loading."""
    problem: str | None = None
    """Holds nothing private: the library's own message goes to standard error."""
    output: str | None = None
    tiled_vae: bool = False
    seconds: float | None = None
    peak_vram_gib: float | None = None
    peak_ram_gib: float | None = None


def run_ours(job: Job, out: Path, listener: Listener) -> dict[str, Any]:
    """The job's result, with the card's size."""
    from backends.jobs.runner import Runner

    runner = Runner(job.home, job.options.device, job.guardrail)
    try:
        result = runner.run(job.request, job.options, out, listener, save_latents=True)
        card = runner.engine.device.card()
    finally:
        runner.engine.close()
    return result | {"card_gib": gib(card.total_bytes) if card.is_gpu else None}


def run_reference(job: Job, out: Path, plan: dict[str, Any], modes: Sequence[str]) -> ReferenceRun:
    """With the number format and the budget of our `plan`, in the first of `modes` that has room for the weights."""
    import torch
    from diffusers import WanPipeline  # noqa: F401  Any pipeline brings most of the imports, which are not timed.

    from backends.engine.devices.device import open_device
    from backends.engine.devices.shortage import short_of

    task = job.task()
    reference = reference_for(job.request)
    device = open_device(job.options.device)
    run = ReferenceRun()
    budget_bytes = int(plan["budget_gib"] * GIB)
    started = time.perf_counter()
    device.limit_memory(budget_bytes)
    try:
        with PeakMeter(lambda: 0) as ram:
            pipeline = reference.load(task, getattr(torch, plan["dtype"]))
            set_shift(pipeline, dict(task.request)["shift"])
            run = ReferenceRun(
                first_with_room(modes, _weight_bytes(pipeline), budget_bytes) if device.is_gpu else modes[0]
            )
            _place(pipeline, run.mode, device.torch)
            output = _save(reference.generate(task, pipeline), task.request, out)
    except DeadEnd:
        return replace(run, problem="The guardrail blocked its frames.")
    except Exception as error:  # Whatever the library raises, our side is still reported.
        if memory := short_of(error):
            return replace(run, problem=OUT_OF[memory])
        traceback.print_exc()
        return replace(run, problem=f"It failed with {type(error).__name__}.")
    seconds = round(time.perf_counter() - started, 3)
    vram = gib(device.take_peak_bytes())
    return ReferenceRun(run.mode, None, output.name, pipeline.vae.use_tiling, seconds, vram, gib(ram.peak_bytes))


def first_with_room(modes: Sequence[str], weight_bytes: Sequence[int], budget_bytes: int) -> str:
    """The first mode whose share of the networks' weights is within the budget."""
    on_card = {RESIDENT: sum(weight_bytes), MODEL_OFFLOAD: max(weight_bytes), GROUP_OFFLOAD: 0}
    return next(mode for mode in modes if on_card[mode] < budget_bytes)


def _weight_bytes(pipeline: Any) -> list[int]:
    networks = (part for part in pipeline.components.values() if hasattr(part, "parameters"))
    return [sum(weight.nbytes for weight in network.parameters()) for network in networks]


def _place(pipeline: Any, mode: str | None, device: Any) -> None:
    if mode == RESIDENT:
        pipeline.to(device)
    elif mode == MODEL_OFFLOAD:
        pipeline.enable_model_cpu_offload(device=device)
    else:
        # The autoencoders call their layers in an order that changes, which prefetching cannot follow.
        staying = [name for name in ("vae", "sound_tokenizer") if name in pipeline.components]
        streams = {"use_stream": device.type != "cpu", "low_cpu_mem_usage": True}
        pipeline.enable_group_offload(device, offload_type="leaf_level", exclude_modules=staying, **streams)


def _save(made: ReferenceResult, request: Any, out: Path) -> Path:
    from backends.engine.savepoint import save_tensors

    save_tensors(out / LATENTS_FILE, {"latents": made.latents.float()})
    if made.sound:
        save_sound(*made.sound, out / SOUND_FILE)
    return write_frames(made.frames, out, getattr(request, "video_format", request.format), request.fps)
