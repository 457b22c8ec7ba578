"""What the page may do: check a request, queue it, and look at the card. It never imports torch."""

import hashlib
import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import presets
from backends.adapters import ADAPTERS, parse_request
from backends.adapters.paths import PathAllowlist, restricted_to
from backends.adapters.request import Request
from backends.adapters.wan.variants import STARTER
from backends.engine.devices.card import CONTEXT_BYTES
from backends.engine.devices.survey import gpus, read_gpu, survey
from backends.engine.planning.machine import Machine, nominal_machine, this_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.files import digest, replacing
from backends.jobs.demo import demo_fields, demo_folder
from backends.jobs.form_defaults import FormDefaults
from backends.jobs.library import Library
from backends.jobs.nearest_fit import Fix, nearest_fit
from backends.jobs.planning import PlannedJob, plan_task, plan_with, prepare
from backends.jobs.queue.database import Queue, WorkerUsage
from backends.jobs.queue.history import History
from backends.store.catalogue import Catalogue
from backends.store.home import Home
from backends.store.preferences import Preferences
from backends.store.timings import Timings
from backends.store.user_presets import TAB_FIELDS, Preset, Presets
from backends.units import GIB

MAX_YIELD_SECONDS = 0.3


class Studio:
    def __init__(
        self,
        home: Home,
        options: MemoryOptions,
        is_remote: bool = False,
        preset: str | None = None,
        is_demo: bool = False,
    ) -> None:
        """`options` are those of the command line, which the page starts from. `preset` is the name given there."""
        self.home, self.options, self.preset, self.queue = home, options, preset, Queue(home.database)
        self.preferences, self.presets = Preferences(home.preferences), Presets(home.root)
        self.history, self.library = History(home, self.queue), Library(home, self.queue, is_remote)
        self._is_remote, self._unhurried = is_remote, threading.Event()
        self._unhurried.set()
        cards = gpus() if read_gpu(options.device) else {}
        self.gpus = cards if len(cards) > 1 else {}
        """The cards to choose from, by device; none if there is no choice."""
        self.demo = demo_fields(home) if is_demo else {}
        """By model, the fields that run its random-weight checkpoint."""
        self._opens_with_starter = is_demo or not self._has_real_video_model()

    def device_name(self, device: str | None) -> str | None:
        """As `gpus` spells it."""
        return card.device if self.gpus and (card := survey(device or self.options.device)) else None

    def detected_preset(self, device: str | None = None) -> str | None:
        card = survey(device or self.options.device)
        if card is None:
            return "arc"
        return presets.class_of(card.vendor, card.total_bytes / GIB).name if card.is_gpu else None

    def form_defaults(self, preset: Preset, device: str | None) -> FormDefaults:
        """Asked when the page loads and for each verdict. A tab that the preset leaves out takes the card's."""
        detected = self.detected_preset(device) if preset.defaults.keys() < TAB_FIELDS.keys() else None
        tabs = {**(self.presets.get(detected).defaults if detected else {}), **preset.defaults}
        is_own_choice = preset.path is not None and "video" in preset.defaults
        return FormDefaults(
            tabs, self.demo, {"video": STARTER.name} if self._opens_with_starter and not is_own_choice else {}
        )

    def worker_on(self, device: str | None) -> WorkerUsage | None:
        usage = self.queue.worker_usage()
        return usage if usage is None or not self.gpus or usage.device == self.device_name(device) else None

    def parse(self, fields: dict[str, Any]) -> Request:
        """Where others can reach the page, a request may name only uploads, results and added models."""
        allowlist, home = None, self.home
        if self._is_remote:
            folders = [home.uploads, home.inputs, home.outputs, demo_folder(home), *self.library.store.folders()]
            allowlist = PathAllowlist(folders, [name for adapter in ADAPTERS for name in adapter.hub_ids])
        with restricted_to(allowlist):
            return parse_request(fields, Path.cwd())

    def plan(self, fields: dict[str, Any], options: MemoryOptions) -> PlannedJob:
        self._unhurried.clear()
        try:
            task = prepare(self.parse(fields), options, self.home)
            return plan_task(task, options, self._machine(options))
        finally:
            self._unhurried.set()

    def plans(self, fields: dict[str, Any], options: MemoryOptions, offloads: Sequence[str]) -> Iterator[Plan]:
        """For searches and tables. Threads share one core, so each of these lets a verdict go first."""
        self._unhurried.wait(MAX_YIELD_SECONDS)
        task, machine = prepare(self.parse(fields), options, self.home), self._machine(options)
        for offload in offloads:
            self._unhurried.wait(MAX_YIELD_SECONDS)
            yield plan_with(task, machine, offload, options.wanted_quantization)

    def nearest_fit(self, fields: dict[str, Any], options: MemoryOptions) -> Fix | None:
        def plan(fields: dict[str, Any], options: MemoryOptions) -> Plan:
            return next(self.plans(fields, options, [options.wanted_offload]))

        return nearest_fit(self.plan(fields, options), fields, options, plan)

    def submit(self, requests: Sequence[dict[str, Any]], options: MemoryOptions) -> list[int]:
        """Queues none of them unless all can run."""
        for fields in requests:
            self.plan(fields, options).require_runnable()
        return [self._add(fields, options) for fields in requests]

    def showable(self, name: str | None) -> str | None:
        """A copy of a kept upload or a result that the page may serve. Any other path gives None, and is not read."""
        if (
            name is None
            or not PathAllowlist([self.home.inputs, self.home.outputs], ()).holds(path := Path(name))
            or not path.is_file()
        ):
            return None
        folder = self.home.uploads / digest(name)
        folder.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(path, folder))

    def free_card(self) -> None:
        """With work left, that means pausing."""
        self.queue.set_switch("paused" if self.queue.current() else "free_card", True)

    def _has_real_video_model(self) -> bool:
        """Downloaded, in an added folder, or run before from a path of the user's."""
        models = [name for adapter in ADAPTERS if adapter.defaults for name in adapter.models if name != STARTER.name]
        demo, catalogue = str(demo_folder(self.home)), Catalogue(self.home, self.options.wanted_quantization)
        if any(not (job.request.get("checkpoint") or "").startswith(demo) for job in self.queue.done(models, 1)):
            return True
        try:
            return bool(self.library.store.folders()) or any(not catalogue.entry(name).missing for name in models)
        except (BadInput, OSError):  # The Models tab says what is wrong.
            return False

    def _add(self, fields: dict[str, Any], options: MemoryOptions) -> int:
        request = self.parse(fields)
        # An upload lives in a temporary folder, and the job may run long after that is cleared.
        kept = {str(path): str(self._keep(path)) for path in request.inputs() if path.is_file()}
        return self.queue.add(_with_paths(request.model_dump(mode="json"), kept), asdict(options))

    def _keep(self, path: Path) -> Path:
        with path.open("rb") as file:
            suffix = path.suffix.lower() if re.fullmatch(r"\.\w{1,8}", path.suffix) else ""
            kept = self.home.inputs / f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}{suffix}"
        if not kept.exists():
            with replacing(kept) as partial:
                shutil.copyfile(path, partial)
        return kept

    def _machine(self, options: MemoryOptions) -> Machine:
        """The machine as the next job will find it, with what the worker holds given back."""
        card, usage = survey(options.device), self.worker_on(options.device)
        if card is None:
            machine = Timings(self.home).newest_applied_to(
                nominal_machine(replace(options, preset=options.preset or "arc"))
            )
        else:
            if usage:
                held = usage.reserved_bytes + CONTEXT_BYTES if usage.is_gpu else usage.ram_bytes
                card = replace(card, usable_bytes=card.usable_bytes + held)
            machine = Timings(self.home).applied_to(this_machine(card, options, usage.ram_bytes if usage else 0))
        return replace(machine, held=None) if usage else machine


def _with_paths(value: Any, paths: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_paths(inner, paths) for name, inner in value.items()}
    return paths.get(value, value) if isinstance(value, str) else value
