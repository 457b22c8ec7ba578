"""Runs one job from its request to `result.json`. The command line and the worker both come through here."""

import secrets
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from backends.adapters.request import Request
from backends.engine.devices.device import open_device
from backends.engine.devices.ram import PeakMeter
from backends.engine.devices.survey import installed_build
from backends.engine.devices.torch_build import mismatch_notice
from backends.engine.planning.machine import Machine, this_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Listener
from backends.engine.runtime import Engine
from backends.engine.savepoint import save_tensors
from backends.errors import BadInput, JobFailed
from backends.files import digest, fingerprint, read_json_object, write_json
from backends.jobs import hub
from backends.jobs.home import Home
from backends.jobs.planning import PlannedJob, plan_task, prepare
from backends.jobs.timings import Timings
from backends.units import gib

RESULT_VERSION = 1
RESUME_VERSION = 1
RESUME_FOLDER = ".resume"


class Runner:
    def __init__(self, home: Home, device: str | None = None, guardrail: Callable[[], Any] | None = None) -> None:
        self._home, self._guardrail, self._timings = home, guardrail, Timings(home)
        self.engine = Engine(open_device(device), home.cache)
        self.planned_bytes = 0
        if device is None and not self.engine.device.is_gpu and (notice := mismatch_notice(installed_build())):
            self.engine.notices.append(notice)

    def run(
        self, request: Request, options: MemoryOptions, out: Path, listener: Listener, save_latents: bool = False
    ) -> dict[str, Any]:
        resume = out / RESUME_FOLDER
        asked = digest(request.model_dump(mode="json"))
        if request.seed is None:
            request = request.model_copy(update={"seed": _seed_for(asked, resume)})
        job = self._plan(request, options)
        while downloads := job.task.downloads:  # One file can show that another is needed, such as a tokenizer.
            hub.fetch(downloads, listener)
            job = self._plan(request, options)
            if set(job.task.downloads) & set(downloads):
                raise JobFailed(f"{downloads[0].repo} is still incomplete after downloading. Run the job again.")
        try:
            write_json(resume / "job.json", {"version": RESUME_VERSION, "request": asked, "seed": request.seed})
        except OSError as error:
            raise BadInput(f"Cannot write to {out}: {error.strerror}. Choose another output folder.") from error

        task, plan, engine = job.task, job.plan, self.engine
        self.planned_bytes = plan.vram_bytes
        weights_key = task.weights_key()
        inputs = fingerprint(filter(Path.exists, task.request.inputs()))
        scratch = resume / digest(
            RESUME_VERSION, task.request.model_dump(), weights_key, inputs, plan.quantization, plan.dtype
        )
        is_resumed = scratch.exists()
        try:
            with PeakMeter(lambda: engine.uploader.pinned_bytes) as ram, engine.run(plan, listener, weights_key) as run:
                output = task.run(run, out, scratch)
        except torch.OutOfMemoryError as error:
            raise JobFailed(
                f"The card ran out of memory within its budget of {gib(plan.budget_bytes):.1f} GiB. Close other "
                "programs that use it, or lower the budget or the size."
            ) from error
        files = list(output.files)
        if save_latents and (latents := output.latents()):
            files.append(out / "latents.safetensors")
            save_tensors(files[-1], latents)
        result = {
            "version": RESULT_VERSION,
            "status": "done",
            "outputs": [path.relative_to(out).as_posix() for path in files],
            "request": task.request.model_dump(mode="json"),
            "plan": plan.to_json()
            | {"kernels": engine.kernels.name, "attention": run.attention, "replayed": run.replayed},
            "seconds": {name: round(seconds, 3) for name, seconds in run.seconds.items()},
            "peak_vram_gib": gib(max(run.peak_vram_bytes.values(), default=0)),
            "phase_peak_vram_gib": {name: gib(peak) for name, peak in run.peak_vram_bytes.items()},
            "peak_ram_gib": gib(ram.peak_bytes),
            "lossy": list(plan.lossy),
            "warnings": [*job.notices, *engine.notices, *output.notices],
            **output.facts,
        }
        write_json(out / "result.json", result)
        shutil.rmtree(resume, ignore_errors=True)
        if not is_resumed:
            self._timings.learn(self.machine(options), job, run.seconds)
        return result

    def machine(self, options: MemoryOptions) -> Machine:
        """As it is now. The first call on a card calibrates it."""
        machine = this_machine(self.engine.device.card(), options)
        if self._timings.wants_calibration(machine):
            self.engine.drop()
            self._timings.calibrate(self.engine, machine)
        return self._timings.applied_to(machine)

    def _plan(self, request: Request, options: MemoryOptions) -> PlannedJob:
        task = prepare(request, options, self._home, self._guardrail)
        machine = self.machine(options)
        job = plan_task(task, options, replace(machine, held=self.engine.held(task.weights_key(), machine.dtype)))
        job.require_runnable()
        return job


def _seed_for(asked: str, resume: Path) -> int:
    """The seed that an interrupted run of this request drew, or a new one that a browser can hold."""
    try:
        earlier = read_json_object(resume / "job.json")
    except BadInput:
        earlier = {}
    seed = earlier.get("seed")
    return seed if earlier.get("request") == asked and isinstance(seed, int) else secrets.randbits(32)
