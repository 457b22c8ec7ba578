"""Runs one job from its request to `result.json`. The command line and the worker both come through here."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from backends.adapters.contract import Output
from backends.adapters.request import Request
from backends.engine.devices.device import open_device
from backends.engine.devices.ram import PeakMeter
from backends.engine.devices.shortage import short_of
from backends.engine.devices.survey import installed_build
from backends.engine.devices.torch_build import mismatch_notice
from backends.engine.planning.low_precision import LowPrecision
from backends.engine.planning.machine import Machine, this_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Listener, Progress
from backends.engine.runtime import Engine, Run
from backends.engine.savepoint import NotSaved, save_state, save_tensors
from backends.errors import BadInput, DeadEnd, JobFailed, PlanOutdated
from backends.files import DiskFull, naming_full_disk, write_json
from backends.jobs.planning import PlannedJob, plan_task, prepare
from backends.jobs.replanning import Shortage, plan_again
from backends.jobs.resume import Resume, remove_abandoned_files
from backends.store import hub
from backends.store.home import Home
from backends.store.timings import Timings
from backends.units import gib

RESULT_VERSION = 1
RESULT_FILE = "result.json"
MAX_OUTDATED_PLANS = 4
PATIENCE_SECONDS = 60
"""How long a job waits for another program to give back the least memory that it can run in."""
GOING_ON = "Run the job again: it goes on from where it stopped."


class Runner:
    def __init__(self, home: Home, device: str | None = None, guardrail: Callable[[], Any] | None = None) -> None:
        self._home, self._guardrail, self._timings = home, guardrail, Timings(home)
        self.engine = Engine(open_device(device), home.cache)
        self.planned_bytes = 0
        self._unsaved: dict[Path, Mapping[str, torch.Tensor]] = {}
        """The last state that a full disk refused, by its place in the job's resume folder."""
        if device is None and not self.engine.device.is_gpu and (notice := mismatch_notice(installed_build())):
            self.engine.notices.append(notice)

    def run(
        self, request: Request, options: MemoryOptions, out: Path, listener: Listener, save_latents: bool = False
    ) -> dict[str, Any]:
        remove_abandoned_files(self._home.cache)
        resume = Resume(out, request)
        try:
            job, runs = self._first_plan(resume, options, listener), list[Run]()
            with PeakMeter(lambda: self.engine.uploader.pinned_bytes) as ram:
                job, output = self._persist(job, runs, resume, options, listener)
            files = list(output.files)
            if save_latents and (latents := output.latents()):
                files.append(out / "latents.safetensors")
                save_tensors(files[-1], latents)
            result = self._result(job, runs, [path.relative_to(out).as_posix() for path in files], ram.peak_bytes)
            notices = [*job.notices, *self.engine.notices, *resume.notices, *output.notices]
            result |= {"warnings": notices, **output.facts}
            write_json(out / RESULT_FILE, result)
        except DeadEnd:
            resume.forget_seed()
            raise
        except OSError as error:
            if isinstance(error, NotSaved):
                self._unsaved = {error.path.relative_to(resume.folder): error.tensors}
            with naming_full_disk(error.filename or out):
                raise
        resume.finish()
        if len(runs) == 1 and not resume.has_begun:
            self._timings.learn(self.machine(options), job.task.request, job.counted_seconds, runs[0].seconds)
        return result

    def machine(self, options: MemoryOptions, speed: str = "exact", listener: Listener | None = None) -> Machine:
        """As it is now. The first call on a card calibrates it, and the first for a lossy speed tries its kernels."""
        machine = this_machine(self.engine.device.card(), options)
        if self._timings.wants_calibration(machine):
            self.engine.drop()
            try:
                self._timings.calibrate(self.engine, machine)
            except (RuntimeError, MemoryError) as error:
                if not short_of(error):  # On a card that is too full, the nominal speeds serve until next time.
                    raise
        machine = self._timings.applied_to(machine)
        holds = machine.low_precision.is_tried and machine.low_precision.tried_with in (None, self.engine.kernels.name)
        if speed == "exact" or holds:
            return machine
        if listener:
            listener.progress(Progress("trial"))
        self.engine.drop()
        try:
            return replace(machine, low_precision=self._timings.autotune_kernels(self.engine, machine))
        except (RuntimeError, MemoryError) as error:
            if not short_of(error):
                raise
        return replace(
            machine, low_precision=LowPrecision(products_notice="The card was too full to try its 8-bit kernels.")
        )

    def _first_plan(self, resume: Resume, options: MemoryOptions, listener: Listener) -> PlannedJob:
        job = self._plan(resume, options, listener)
        job.require_runnable()
        while downloads := job.task.downloads:  # One file can show that another is needed, such as a tokenizer.
            hub.fetch(downloads, listener)
            job = self._plan(resume, options, listener)
            job.require_runnable()
            if set(job.task.downloads) & set(downloads):
                raise JobFailed(f"{downloads[0].repo} is still incomplete after downloading. Run the job again.")
        return job

    def _plan(
        self, resume: Resume, options: MemoryOptions, listener: Listener, shortages: Sequence[Shortage] = ()
    ) -> PlannedJob:
        task = prepare(resume.request, options, self._home, self._guardrail)
        machine = self.machine(options, task.request.used_speed, listener)
        machine = replace(machine, held=self.engine.held(task.weights_key(), machine.dtype))
        if choices := resume.choices(options.wanted_quantization, machine.dtype):
            return plan_again(task, options, machine, choices, shortages)
        return plan_task(task, options, machine)

    def _persist(
        self, job: PlannedJob, runs: list[Run], resume: Resume, options: MemoryOptions, listener: Listener
    ) -> tuple[PlannedJob, Output]:
        """Runs the job, and again under a new plan for as long as that may help. Each try is added to `runs`."""
        shortages: list[Shortage] = []
        while True:
            scratch, shortage = self._begin(job, resume, options), None
            try:
                with self.engine.run(job.plan, listener, job.task.weights_key()) as run:
                    runs.append(run)
                    run.remark = "after running out of memory" * bool(shortages)
                    return job, job.task.run(run, resume.folder.parent, scratch)
            except PlanOutdated:
                if len(runs) - len(shortages) > MAX_OUTDATED_PLANS:
                    raise
            except Exception as error:
                if not (memory := short_of(error)):
                    raise
                shortage = Shortage(memory, runs[-1].latest_phase)
                if any(map(shortage.is_no_smaller_than, shortages)):
                    if isinstance(error, JobFailed):
                        raise
                    raise JobFailed(
                        f"{shortage.cause}, even at its smallest. Lower {job.task.request.size_fields}, or close "
                        f"other programs. {GOING_ON}"
                    ) from error
                shortages.append(shortage)
            self.engine.drop()  # Only now is the error gone, and with it the tensors in its frames.
            job = self._plan_when_there_is_room(resume, options, shortages, listener)
            resume.notices.extend([shortage.notice(job)] if shortage else [])

    def _begin(self, job: PlannedJob, resume: Resume, options: MemoryOptions) -> Path:
        """Records the plan, and returns the job's scratch folder."""
        self.planned_bytes, scratch = job.plan.vram_bytes, resume.scratch(job.task, job.plan)
        try:
            resume.keep(job.plan, options.wanted_quantization)
        except DiskFull:
            raise
        except OSError as error:
            out = resume.folder.parent
            raise BadInput(f"Cannot write to {out}: {error.strerror}. Choose another output folder.") from error
        for place in [place for place in self._unsaved if place.parts[0] == scratch.name]:
            save_state(resume.folder / place, self._unsaved.pop(place))
        return scratch

    def _plan_when_there_is_room(
        self, resume: Resume, options: MemoryOptions, shortages: Sequence[Shortage], listener: Listener
    ) -> PlannedJob:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (job := self._plan(resume, options, listener, shortages)).problem:
            if not shortages:
                raise BadInput(job.problem)
            if time.monotonic() >= deadline:
                raise JobFailed(f"{shortages[-1].cause}, and too little is free. Close other programs. {GOING_ON}")
            listener.progress(Progress(shortages[-1].phase.name, "waiting for other programs to free memory"))
            time.sleep(1)
        return job

    def _result(self, job: PlannedJob, runs: Sequence[Run], outputs: list[str], ram_bytes: int) -> dict[str, Any]:
        phases = dict.fromkeys(name for run in runs for name in run.seconds)
        peaks = {name: max(run.peak_vram_bytes.get(name, 0) for run in runs) for name in phases}
        attention = {name: backend for run in runs for name, backend in run.attention.items()}
        replayed = [name for run in runs for name in run.replayed]
        return {
            "version": RESULT_VERSION,
            "status": "done",
            "outputs": outputs,
            "request": job.task.request.model_dump(mode="json"),
            "plan": job.plan.to_json()
            | {"kernels": self.engine.kernels.name, "attention": attention, "replayed": replayed},
            "seconds": {name: round(sum(run.seconds.get(name, 0) for run in runs), 3) for name in phases},
            "peak_vram_gib": gib(max(peaks.values(), default=0)),
            "phase_peak_vram_gib": {name: gib(peak) for name, peak in peaks.items()},
            "peak_ram_gib": gib(ram_bytes),
            "lossy": list(job.plan.lossy),
        }
