"""Plans a whole batch before any of it runs: its time, its disk, and every item that would be refused."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.adapters import parse_request
from backends.adapters.chain import Chain
from backends.adapters.contract import Download, Task
from backends.adapters.phases import specs_of
from backends.engine.planning.machine import Machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.files import digest, disk_free_bytes
from backends.jobs.batch.items import Item
from backends.jobs.batch.manifest import Manifest
from backends.jobs.batch.output_size import output_bytes
from backends.jobs.planning import machine_to_plan_for, plan_task, prepare
from backends.jobs.results import check_output_folder
from backends.store.home import Home
from backends.units import gib, size_text

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Outlook:
    """What would become of one item."""

    status: str
    """One of "planned", "skipped" and "refused"."""
    error: str | None = None
    seconds: float = 0.0
    hoped_saving: float = 0.0
    output_bytes: int = 0
    vram_bytes: int = 0
    ram_bytes: int = 0


@dataclass
class Forecast:
    """Times are for one card, and leave out downloading."""

    device: str
    free_bytes: int
    items: list[tuple[Item, Outlook]] = field(default_factory=list)
    downloads: set[Download] = field(default_factory=set)
    notices: Counter[str] = field(default_factory=Counter)
    """With the number of items that each holds for."""

    def total(self, figure: str) -> float:
        """Of one of `Outlook`'s figures."""
        return float(sum(getattr(outlook, figure) for _, outlook in self.items))

    @property
    def counts(self) -> Counter[str]:
        return Counter(outlook.status for _, outlook in self.items)

    @property
    def seconds_range(self) -> tuple[float, float]:
        return self.total("seconds") - self.total("hoped_saving"), self.total("seconds")

    @property
    def download_bytes(self) -> int:
        return sum(download.nbytes for download in self.downloads)

    @property
    def warnings(self) -> list[str]:
        """The disk's first, then the items', the commonest first."""
        warnings = [notice for notice, _ in self.notices.most_common()]
        if self.total("output_bytes") > self.free_bytes:
            sizes = f"about {size_text(self.total('output_bytes'))}, and {size_text(self.free_bytes)} is free"
            warnings.insert(0, f"The outputs may not fit on the disk: they take {sizes}.")
        return warnings

    def to_json(self) -> dict[str, Any]:
        """As `batch --plan --json` prints it."""
        least, most = (round(seconds, 3) for seconds in self.seconds_range)
        return {
            "version": FORMAT_VERSION,
            "device": self.device,
            **{status: self.counts[status] for status in ("planned", "skipped", "refused")},
            "seconds": most,
            "seconds_range": [least, most] if least < most else None,
            "peak_vram_gib": gib(max(outlook.vram_bytes for _, outlook in self.items)),
            "peak_ram_gib": gib(max(outlook.ram_bytes for _, outlook in self.items)),
            "disk_gib": gib(self.total("output_bytes")),
            "free_disk_gib": gib(self.free_bytes),
            "download_gib": gib(self.download_bytes),
            "warnings": self.warnings,
            "items": [
                {
                    "name": item.name,
                    "origin": item.origin,
                    "status": outlook.status,
                    "error": outlook.error,
                    "seconds": round(outlook.seconds, 3),
                    "varied": dict(item.varied),
                }
                for item, outlook in self.items
            ],
        }


def forecast_batch(
    items: Sequence[Item],
    out: Path,
    options: MemoryOptions,
    home: Home,
    report: Callable[[float], object] = lambda _: None,
) -> Forecast:
    """Writes nothing into `out`, and loads and downloads nothing. `report` gets the share that is planned."""
    manifest = Manifest(out)
    machine = machine_to_plan_for(options, home)
    forecast = Forecast(machine.name, disk_free_bytes(out))
    planner = _Planner(forecast, options, home, machine)
    for number, item in enumerate(manifest.placed(items)):
        report(number / len(items))
        forecast.notices.update(item.notices)
        if item.problem:
            outlook = Outlook("refused", item.problem)
        elif manifest.is_done(item):
            outlook = Outlook("skipped")
        else:
            outlook = planner.outlook(item, out)
        forecast.items.append((item, outlook))
    return forecast


class _Planner:
    """Counts once what one item leaves in a cache for the next, such as a clip's controls."""

    def __init__(self, forecast: Forecast, options: MemoryOptions, home: Home, machine: Machine) -> None:
        self._forecast = forecast
        self._options = options
        self._home = home
        self._machine = machine
        self._cached: set[str] = set()
        self._takes: dict[str, list[tuple[Outlook, Sequence[str]]]] = {}

    def outlook(self, item: Item, out: Path) -> Outlook:
        """Of items that differ only in their seed, the second stands for all the later ones."""
        takes = self._takes.setdefault(digest(item.request | {"seed": None}), [])
        if len(takes) < 2:
            try:
                takes.append(self._planned(item, out))
            except (BadInput, OSError) as error:
                takes.append((Outlook("refused", str(error)), ()))
        outlook, notices = takes[-1]
        self._forecast.notices.update(notices)
        return outlook

    def _planned(self, item: Item, out: Path) -> tuple[Outlook, Sequence[str]]:
        request = parse_request(item.request, out)
        check_output_folder(out / item.name, request)
        task = prepare(request, self._options, self._home)
        job = plan_task(task, self._options, self._machine)
        if job.problem:
            raise BadInput(job.problem)
        keys = _cache_keys(task, job.plan)
        phases = [phase for phase in job.plan.phases if keys.get(phase.name) not in self._cached]
        self._cached.update(keys.values())
        self._forecast.downloads.update(task.downloads)
        try:
            task.require_tools()
            error = None
        except BadInput as lack:  # Still counted: one install mends every such item.
            error = str(lack)
        outlook = Outlook(
            status="refused" if error else "planned",
            error=error,
            seconds=sum(phase.seconds for phase in phases),
            hoped_saving=sum(phase.hoped_saving for phase in phases),
            output_bytes=output_bytes(task),
            vram_bytes=job.plan.vram_bytes,
            ram_bytes=job.plan.ram_bytes,
        )
        return outlook, job.notices


def _cache_keys(task: Task, plan: Plan) -> dict[str, str]:
    """By a phase's name, what it leaves in a cache. An adapter need not list its phases."""
    steps: list[tuple[str, Any]] = [("", task)]
    if isinstance(task, Chain):
        steps = [(link.prefix, link.step) for link in task.links]
    return {
        prefix + spec.estimate.name: spec.caches
        for prefix, step in steps
        if hasattr(step, "phases")
        for spec in specs_of(step.phases(plan.quantization, plan.dtype))
        if spec.estimate and spec.caches
    }
