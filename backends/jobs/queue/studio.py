"""What the page may do: check a request, queue it, and look at the card. It never imports torch."""

import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import presets
from backends.adapters import ADAPTERS, parse_request
from backends.adapters.paths import PathAllowlist, locate, restricted_to
from backends.adapters.request import Request
from backends.adapters.wan.variants import STARTER
from backends.engine.devices.card import CONTEXT_BYTES
from backends.engine.devices.survey import gpus, read_gpu, survey
from backends.engine.planning.machine import Machine, nominal_machine, this_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.files import fingerprint
from backends.jobs import results
from backends.jobs.demo import demo_fields, demo_folder
from backends.jobs.form_defaults import FormDefaults
from backends.jobs.library import Library
from backends.jobs.nearest_fit import Fix, nearest_fit
from backends.jobs.planning import PlannedJob, plan_task, plan_with, prepare
from backends.jobs.queue.database import Queue, WorkerUsage
from backends.jobs.queue.history import History
from backends.jobs.queue.inputs import Inputs
from backends.jobs.queue.job import Memo
from backends.store.catalogue import Catalogue
from backends.store.home import Home
from backends.store.page_state import PageState
from backends.store.preferences import Preferences
from backends.store.timings import Timings
from backends.store.user_presets import TABS, Preset, Presets
from backends.units import GIB

MAX_YIELD_SECONDS = 0.3


@dataclass(frozen=True)
class Prediction:
    """A job as this machine would run it, and as the preset's card would if this machine has no GPU."""

    here: PlannedJob
    on_card: PlannedJob | None = None

    @property
    def shown(self) -> PlannedJob:
        """The one that the memory settings are chosen for."""
        return self.on_card or self.here


class Studio:
    """One home folder, with its queue, history, presets and models."""

    def __init__(
        self,
        home: Home,
        options: MemoryOptions,
        is_remote: bool = False,
        preset: str | None = None,
        is_demo: bool = False,
    ) -> None:
        """`options` are those of the command line, which the page starts from. `preset` is the name given there."""
        self.home = home
        self.options = options
        self.preset = preset
        self.is_remote = is_remote
        self.queue = Queue(home.database)
        self.history = History(home, self.queue)
        self.inputs = Inputs(home)
        self.library = Library(home, self.queue, is_remote)
        self.preferences = Preferences(home.preferences)
        self.presets = Presets(home.root)
        self.page_state = PageState(home.root / "page.json")
        cards = gpus() if read_gpu(options.device) else {}
        self.gpus = cards if len(cards) > 1 else {}
        """The cards to choose from, by device; none if there is no choice."""
        self.demo = demo_fields(home) if is_demo else {}
        """By model, the fields that run its random-weight checkpoint."""
        self._opens_with_starter = is_demo or not self._has_real_video_model()
        self._unhurried = threading.Event()
        self._unhurried.set()

    def device_name(self, device: str | None) -> str | None:
        """As `gpus` spells it."""
        return card.device if self.gpus and (card := survey(device or self.options.device)) else None

    def detected_preset(self, device: str | None = None) -> str | None:
        """The class of this machine's card. None without a GPU."""
        card = survey(device or self.options.device)
        if card is None:
            return "arc"
        return presets.class_of(card.vendor, card.total_bytes / GIB).name if card.is_gpu else None

    def form_defaults(self, preset: Preset, device: str | None) -> FormDefaults:
        """Asked when the page loads and for each verdict. A tab that the preset leaves out takes the card's."""
        detected = self.detected_preset(device) if preset.defaults.keys() < set(TABS) else None
        tabs = {**(self.presets.get(detected).defaults if detected else {}), **preset.defaults}
        is_own_choice = preset.path is not None and "video" in preset.defaults
        return FormDefaults(
            tabs, self.demo, {"video": STARTER.name} if self._opens_with_starter and not is_own_choice else {}
        )

    def worker_on(self, device: str | None) -> WorkerUsage | None:
        """The worker's reading, if it is on that card."""
        usage = self.queue.worker_usage()
        return usage if usage is None or not self.gpus or usage.device == self.device_name(device) else None

    def allowlist(self) -> PathAllowlist | None:
        """Where others can reach the page, a request may name only uploads, results and added models."""
        if not self.is_remote:
            return None
        home = self.home
        folders = [home.uploads, home.inputs, home.outputs, demo_folder(home), *self.library.store.folders()]
        return PathAllowlist(folders, [name for adapter in ADAPTERS for name in adapter.hub_ids])

    def parse(self, fields: dict[str, Any]) -> Request:
        """Checks a request's fields, with its paths inside the allowlist."""
        with restricted_to(self.allowlist()):
            return parse_request(fields, Path.cwd())

    def locate(self, typed: str) -> Path:
        """A path that was typed outside any request, inside the allowlist."""
        try:
            with restricted_to(self.allowlist()):
                return locate(typed, Path.cwd())
        except ValueError as error:
            raise BadInput(f"That {error}.") from error

    def plan(self, fields: dict[str, Any], options: MemoryOptions) -> PlannedJob:
        """For this machine as the next job will find it."""
        return plan_task(prepare(self.parse(fields), options, self.home), options, self._machine(options))

    def predict(self, fields: dict[str, Any], options: MemoryOptions) -> Prediction:
        """For a verdict. Threads share one core, so `alternative` and `nearest_fit` let it go first."""
        self._unhurried.clear()
        try:
            here = self.plan(fields, options)
            card = self._imagined_machine(options)
            return Prediction(here, plan_task(here.task, options, card) if card else None)
        finally:
            self._unhurried.set()

    def alternative(self, fields: dict[str, Any], options: MemoryOptions) -> PlannedJob:
        """What `predict` would show for other settings."""
        self._unhurried.wait(MAX_YIELD_SECONDS)
        task = prepare(self.parse(fields), options, self.home)
        return plan_task(task, options, self._imagined_machine(options) or self._machine(options))

    def nearest_fit(self, fields: dict[str, Any], options: MemoryOptions) -> Fix | None:
        """The smallest change after which the job fits this machine, and the preset's card too."""
        prediction = self.predict(fields, options)
        is_for_card = prediction.on_card is not None and prediction.here.plan.fits

        def plan(fields: dict[str, Any], options: MemoryOptions) -> Plan:
            self._unhurried.wait(MAX_YIELD_SECONDS)
            machine = nominal_machine(options) if is_for_card else self._machine(options)
            task = prepare(self.parse(fields), options, self.home)
            return plan_with(task, machine, options.wanted_offload, options.wanted_quantization)

        return nearest_fit(prediction.shown if is_for_card else prediction.here, fields, options, plan)

    def submit(
        self, requests: Sequence[dict[str, Any]], options: MemoryOptions, memos: Sequence[Memo] = ()
    ) -> list[int]:
        """Queues none of them unless all can run. `memos` are one for each, if any."""
        self.queue.require_room(len(requests))
        known = []
        for fields, memo in zip(requests, memos or [Memo()] * len(requests), strict=True):
            job = self.plan(fields, options)
            job.require_runnable()
            known.append(replace(memo, seconds=job.plan.seconds, media=media_of(job)))
        return [self._add(fields, options, memo) for fields, memo in zip(requests, known, strict=True)]

    def submit_folder(
        self, requests: Sequence[dict[str, Any]], options: MemoryOptions, memos: Sequence[Memo]
    ) -> list[int]:
        """A dataset's clips are neither opened nor copied now. One that cannot be used fails in its turn."""
        self.queue.require_room(len(requests))
        first = self.plan(requests[0], options)
        first.require_runnable()
        clips = {path for fields in requests for path in self.parse(fields).inputs()}
        clips -= set(first.task.request.inputs()) & set(self.parse(requests[-1]).inputs())
        timed = (replace(memo, seconds=first.plan.seconds) for memo in memos)
        return [self._add(fields, options, memo, clips) for fields, memo in zip(requests, timed, strict=True)]

    def cancel(self, job: int) -> None:
        """A waiting job ends now, with what it had saved before a pause. A running one ends within moments."""
        if not self.withdraw(job):
            self.queue.cancel(job)

    def withdraw(self, job: int) -> bool:
        """Cancels a job only if it is still waiting, and says whether it was."""
        if is_waiting := self.queue.withdraw(job):
            results.remove(self.home.output_of(job))
        return is_waiting

    def delete(self, jobs: Iterable[int]) -> None:
        """Deletes jobs that have ended, and the uploads that neither a job nor a form still has."""
        for job in jobs:
            self.history.delete(job)
        self.inputs.sweep_forms(self.page_state.text())

    def free_card(self) -> None:
        """With work left, that means pausing."""
        self.queue.set_switch("paused" if self.queue.current() else "free_card", True)

    def _has_real_video_model(self) -> bool:
        """Downloaded, in an added folder, or run before from a path of the user's."""
        models = [name for adapter in ADAPTERS if adapter.defaults for name in adapter.models if name != STARTER.name]
        demo = str(demo_folder(self.home))
        if any(not (job.request.get("checkpoint") or "").startswith(demo) for job in self.queue.done(models, 1)):
            return True
        catalogue = Catalogue(self.home, self.options.wanted_quantization)
        try:
            return bool(self.library.store.folders()) or any(not catalogue.entry(name).missing for name in models)
        except (BadInput, OSError):  # The Models tab says what is wrong.
            return False

    def _add(self, fields: dict[str, Any], options: MemoryOptions, memo: Memo, in_place: Collection[Path] = ()) -> int:
        request = self.parse(fields)
        # An upload lives in a temporary folder, and the job may run long after that is cleared.
        files = [path for path in request.inputs() if path.is_file() and path not in in_place]
        kept = {str(path): str(self.inputs.keep_for_job(path)) for path in files}
        folders = {str(path): fingerprint([path]) for path in request.inputs() if path.exists() and path not in files}
        stored = _with_paths(request.model_dump(mode="json"), kept)
        return self.queue.add(
            stored, asdict(options), replace(memo, folders=folders, source=self._name_of(request.inputs()))
        )

    def _name_of(self, inputs: Sequence[Path]) -> str:
        for path in inputs[:1]:
            is_result = path.parent.parent == self.home.outputs and path.parent.name.isdecimal()
            maker = self.queue.get(int(path.parent.name[:18])) if is_result else None
            return maker.title if maker else path.stem
        return ""

    def _imagined_machine(self, options: MemoryOptions) -> Machine | None:
        card = survey(options.device)
        return nominal_machine(options) if options.preset and card and not card.is_gpu else None

    def _machine(self, options: MemoryOptions) -> Machine:
        """The machine as the next job will find it, with what the worker holds given back."""
        card = survey(options.device)
        usage = self.worker_on(options.device)
        timings = Timings(self.home)
        if card is None:
            machine = timings.newest_applied_to(nominal_machine(replace(options, preset=options.preset or "arc")))
        else:
            if usage:
                card = replace(card, usable_bytes=card.usable_bytes + _held_bytes(usage, options.device))
            machine = timings.applied_to(this_machine(card, options, usage.ram_bytes if usage else 0))
        return replace(machine, held=None) if usage else machine


def media_of(job: PlannedJob) -> dict[str, Any]:
    """The width, height, frames and fps of the clip that it will make. Empty for a task that does not say."""
    media = getattr(job.task, "media", None)
    return {name: getattr(media, name) for name in ("width", "height", "frames", "fps")} if media else {}


def _held_bytes(usage: WorkerUsage, device: str | None) -> int:
    """The worker's reading may be a second old, and it cannot hold more than the driver counts in all."""
    if not usage.is_gpu:
        return usage.ram_bytes
    held = usage.reserved_bytes + CONTEXT_BYTES
    reading = read_gpu(device)
    return min(held, reading.used_bytes) if reading else held


def _with_paths(value: Any, paths: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_paths(inner, paths) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_paths(inner, paths) for inner in value]
    return paths.get(value, value) if isinstance(value, str) else value
