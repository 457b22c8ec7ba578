"""Runs one job from its request to `result.json`. The Python API, batches and the page's worker all come here."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from backends.adapters.contract import Download, HubFile, Output
from backends.adapters.request import Request
from backends.engine.devices.device import open_device
from backends.engine.devices.ram import PeakMeter
from backends.engine.devices.shortage import short_of
from backends.engine.devices.survey import installed_build
from backends.engine.devices.torch_build import mismatch_notice
from backends.engine.planning.low_precision import LowPrecision
from backends.engine.planning.machine import Machine, this_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.precompile import precompiling
from backends.engine.progress import Listener, Progress
from backends.engine.runtime import Engine, Run
from backends.engine.savepoint import NotSaved, save_state, save_tensors
from backends.engine.video_attention import sparsity_facts
from backends.errors import BadInput, DeadEnd, JobFailed, PlanOutdated, SourceChanged
from backends.files import DiskFull, naming_full_disk
from backends.jobs.output_folder import holding
from backends.jobs.planning import PlannedJob, plan_task
from backends.jobs.publishing import content_hash, publish, publish_record
from backends.jobs.replanning import Shortage, plan_again
from backends.jobs.results import RESULT_FILE, RESULT_VERSION, check_output_folder, claims_of_result
from backends.jobs.resume import Resume, remove_abandoned_files, remove_state
from backends.jobs.sources import Sources, Watch, prepare_with_sources
from backends.store import hub
from backends.store.home import Home
from backends.store.timings import Timings
from backends.units import gib

__all__ = ["RESULT_FILE", "Runner"]

LATENTS_FILE = "latents.safetensors"
MAX_OUTDATED_PLANS = 4
PATIENCE_SECONDS = 60
"""How long a job waits for another program to give back the least memory that it can run in."""
GOING_ON = "Run the job again: it goes on from where it stopped."


@dataclass
class _Attempts:
    """One job's tries, each under a plan of its own."""

    resume: Resume
    options: MemoryOptions
    listener: Listener
    runs: list[Run] = field(default_factory=list)
    shortages: list[Shortage] = field(default_factory=list)


@dataclass(frozen=True)
class _Unsaved:
    """A state that a full disk refused."""

    place: Path
    """Relative to the hidden folder, which the queue moves to the job's next number."""
    tensors: Mapping[str, torch.Tensor]
    sources: Sources


class Runner:
    """Holds one device's engine, and runs one job at a time on it."""

    def __init__(self, home: Home, device: str | None = None, guardrail: Callable[[], Any] | None = None) -> None:
        home.require_writable()
        self._home = home
        self._guardrail = guardrail
        self._timings = Timings(home)
        self._unsaved: _Unsaved | None = None
        self.engine = Engine(open_device(device), home.cache)
        self.planned_bytes = 0
        self.sources = Sources({})
        """The files that shaped the latest job."""
        self._model_sources = self.sources
        if device is None and not self.engine.device.is_gpu and (notice := mismatch_notice(installed_build())):
            self.engine.notices.append(notice)

    def run(
        self, request: Request, options: MemoryOptions, out: Path, listener: Listener, save_latents: bool = False
    ) -> dict[str, Any]:
        """Plans, downloads and runs the job, or goes on with it. Returns what it wrote to `result.json` in `out`."""
        out = Path(os.path.abspath(out))
        check_output_folder(out, request)
        remove_abandoned_files(self._home.cache)
        with holding(out) as folder:
            resume = Resume(folder, request)
            attempts = _Attempts(resume, options, listener)
            try:
                job, result = self._make(attempts, save_latents)
            except DeadEnd:
                resume.forget_seed()
                raise
            except SourceChanged:
                resume.forget_state()  # Its last steps may have read the new file at the old one's offsets.
                self.engine.drop()
                raise
            except OSError as error:
                if isinstance(error, NotSaved):
                    self._unsaved = _Unsaved(error.path.relative_to(folder.hidden), error.tensors, self.sources)
                with naming_full_disk(error.filename or out):
                    raise
            remove_state(folder)
        if len(attempts.runs) == 1 and not resume.has_begun:
            self._timings.learn(self.machine(options), job.task.request, job.counted_seconds, attempts.runs[0].seconds)
        return result

    def machine(self, options: MemoryOptions, speed: str = "exact", listener: Listener | None = None) -> Machine:
        """As it is now. The first call on a card calibrates it, and the first for a lossy speed autotunes it."""
        machine = this_machine(self.engine.device.card(), options)
        if self._timings.wants_calibration(machine):
            self.engine.drop()
            try:
                self._timings.calibrate(self.engine, machine)
            except (RuntimeError, MemoryError) as error:
                if not short_of(error):  # On a card that is too full, the nominal speeds serve until next time.
                    raise
        machine = self._timings.applied_to(machine)
        tuned = machine.low_precision
        if speed == "exact" or (tuned.is_tried and tuned.tried_with in (None, self.engine.kernels.name)):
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

    def _make(self, attempts: _Attempts, save_latents: bool) -> tuple[PlannedJob, dict[str, Any]]:
        folder = attempts.resume.out
        if self._model_sources.first_changed():
            self.engine.drop()  # The weights that are kept may hold a LoRA's old scale.
        job, self.sources = self._first_plan(attempts)
        self._model_sources = self.sources.without(job.task.request.inputs())
        attempts.listener = watch = Watch(self.sources, attempts.listener)
        with watch.guarding(self._home.cache):
            with PeakMeter(lambda: self.engine.uploader.pinned_bytes) as ram:
                job, output = self._persist(job, attempts)
            files = list(output.files)
            if save_latents and (latents := output.latents()):
                files.append(folder.staging / LATENTS_FILE)
                save_tensors(files[-1], latents)

        claims = claims_of_result(folder.path)
        if attempts.resume.was_begun_by_0_1:  # It wrote some outputs, such as a score, in place before it ended.
            claims += [(path.name, str(content_hash(path))) for path in folder.staging.iterdir()]
        published = publish(folder, claims, self.sources.paths)
        notices = [*job.notices, *self.engine.notices, *attempts.resume.notices, *output.notices, *published.notices]
        result = self._result(job, attempts.runs, published.relative(files), ram.peak_bytes)
        result |= {"warnings": notices, **published.relative(output.facts), "sha256": published.hashes}
        publish_record(folder, RESULT_FILE, result)
        return job, result

    def _first_plan(self, attempts: _Attempts) -> tuple[PlannedJob, Sources]:
        job, sources = self._plan(attempts)
        job.require_runnable()
        while downloads := job.task.downloads:  # One file can show that another is needed, such as a tokenizer.
            with precompiling(self.engine, job.plan):
                _fetch(downloads, attempts)
            job, sources = self._plan(attempts)
            job.require_runnable()
            if set(job.task.downloads) & set(downloads):
                raise JobFailed(f"{downloads[0].repo} is still incomplete after downloading. Run the job again.")
        return job, sources

    def _plan(self, attempts: _Attempts) -> tuple[PlannedJob, Sources]:
        options = attempts.options
        resume = attempts.resume
        task, sources = prepare_with_sources(resume.request, options, self._home, self._guardrail, resume.unreachable)
        machine = self.machine(options, task.request.used_speed, attempts.listener)
        held = self.engine.held(task.weights_key(), machine.dtype)
        machine = replace(machine, held=held, is_new_process=not self.engine.has_run)
        if choices := resume.choices(options.wanted_quantization, machine.dtype):
            return plan_again(task, options, machine, choices, attempts.shortages), sources
        return plan_task(task, options, machine), sources

    def _persist(self, job: PlannedJob, attempts: _Attempts) -> tuple[PlannedJob, Output]:
        """Runs the job, and again under a new plan for as long as that may help."""
        while True:
            scratch = self._begin(job, attempts)
            staging = attempts.resume.out.empty_staging()
            shortage = None
            try:
                with (
                    self.engine.run(job.plan, attempts.listener, job.task.weights_key()) as run,
                    precompiling(self.engine, job.plan),
                ):
                    attempts.runs.append(run)
                    if attempts.shortages:
                        run.remark = "after running out of memory"
                    return job, job.task.run(run, staging, scratch)
            except PlanOutdated:
                if len(attempts.runs) - len(attempts.shortages) > MAX_OUTDATED_PLANS:
                    raise
            except Exception as error:
                if not (memory := short_of(error)):
                    raise
                shortage = Shortage(memory, attempts.runs[-1].latest_phase)
                if any(map(shortage.is_no_smaller_than, attempts.shortages)):
                    if isinstance(error, JobFailed):
                        raise
                    raise JobFailed(
                        f"{shortage.cause}, even at its smallest. Lower {job.task.request.size_fields}, or close "
                        f"other programs. {GOING_ON}"
                    ) from error
                attempts.shortages.append(shortage)
            self.engine.drop()  # Only now is the error gone, and with it the tensors in its frames.
            job = self._plan_when_there_is_room(attempts)
            if shortage:
                attempts.resume.notices.append(shortage.notice(job))

    def _begin(self, job: PlannedJob, attempts: _Attempts) -> Path:
        """Records the plan, and returns the job's scratch folder."""
        self.planned_bytes = job.plan.vram_bytes
        scratch = attempts.resume.begin(job.task, job.plan, self.sources, attempts.options.wanted_quantization)
        unsaved = self._unsaved
        if unsaved and unsaved.place.parts[0] == scratch.name:
            self._unsaved = None
            if not unsaved.sources.first_changed():
                save_state(scratch.parent / unsaved.place, unsaved.tensors)
        return scratch

    def _plan_when_there_is_room(self, attempts: _Attempts) -> PlannedJob:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            job, _ = self._plan(attempts)
            if not job.problem:
                return job
            if not attempts.shortages:
                raise BadInput(job.problem)
            shortage = attempts.shortages[-1]
            if time.monotonic() >= deadline:
                raise JobFailed(f"{shortage.cause}, and too little is free. Close other programs. {GOING_ON}")
            attempts.listener.progress(Progress(shortage.phase.name, "waiting for other programs to free memory"))
            time.sleep(1)

    def _result(self, job: PlannedJob, runs: list[Run], outputs: list[str], ram_bytes: int) -> dict[str, Any]:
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
            **sparsity_facts([run.sparsity for run in runs]),
        }


def _fetch(downloads: Sequence[Download], attempts: _Attempts) -> None:
    """The required ones go together, so that every gate is met before a byte moves."""
    optional = [each for each in downloads if isinstance(each, HubFile) and each.is_optional]
    if required := [each for each in downloads if each not in optional]:
        hub.fetch(required, attempts.listener)
    for download in optional:
        try:
            hub.fetch([download], attempts.listener)
        except DiskFull:
            raise
        except (BadInput, JobFailed):
            attempts.resume.unreachable.append(download.repo)
