"""What a batch's worker does, in a process of this machine or in a Ray actor."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL.Image import Image

from backends.adapters import adapter_for, parse_request
from backends.engine.devices import ram
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress, Throttle
from backends.errors import BadInput, JobFailed
from backends.jobs.batch.items import Item
from backends.jobs.batch.manifest import FILE_NAME
from backends.jobs.planning import prepare
from backends.jobs.system_errors import explained
from backends.store.home import Home
from backends.units import GIB

REPORT_SECONDS = 30.0
RESULT_FACTS = ("request", "lossy", "structure")
"""What the manifest repeats of a result."""


@dataclass(frozen=True)
class Assignment:
    """What every worker of a batch is told once."""

    home: Home
    options: MemoryOptions
    out: Path
    describe: Callable[[Progress], str]
    guardrail: Callable[[], Any] | None = None
    workers_on_machine: int = 1


class _Console:
    def __init__(self, name: str, describe: Callable[[Progress], str]) -> None:
        self._name = name
        self._describe = describe
        self._throttle = Throttle(REPORT_SECONDS)

    def progress(self, progress: Progress) -> None:
        if self._throttle.passes(progress):
            line = f"{self._name}: {progress.fraction:4.0%}  {self._describe(progress)}"
            encoding = sys.stderr.encoding
            with suppress(OSError):  # The item goes on when nobody reads this.
                print(line.encode(encoding, "backslashreplace").decode(encoding), file=sys.stderr, flush=True)

    def preview(self, picture: Image) -> None:
        """A terminal has nowhere to show it."""


class BatchWorker:
    """`prepare` and `run` are called on two threads, for two items."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._options = assignment.options
        self._runner: Any = None
        if assignment.workers_on_machine > 1 and not self._options.ram_budget_gib:
            self._options = replace(
                self._options, ram_budget_gib=ram.usable_bytes() / GIB / assignment.workers_on_machine
            )

    def prepare(self, item: Item) -> None:
        """Checks the item's files, and does its work that needs no GPU."""
        with suppress(Exception):  # Its own run meets the same fault, and reports it.
            request = parse_request(item.request, self._assignment.out)
            task = prepare(request, self._options, self._assignment.home)
            if work_ahead := adapter_for(request.model).work_ahead:
                work_ahead(task)

    def run(self, item: Item) -> dict[str, Any]:
        """The item's status and facts for the manifest."""
        job = self._assignment
        try:
            from backends.jobs.runner import Runner  # Imports torch, which the batch's own process never does.

            if not (job.out / FILE_NAME).exists():
                raise JobFailed(f"This worker cannot see {job.out}. Put --out on storage that every machine shares.")
            self._runner = self._runner or Runner(job.home, self._options.device, job.guardrail)
            request = parse_request(item.request, job.out)
            result = self._runner.run(request, self._options, job.out / item.name, _Console(item.name, job.describe))
        except (BadInput, JobFailed) as error:
            return {"status": "refused" if isinstance(error, BadInput) else "failed", "error": str(error)}
        except Exception as error:
            if not (cause := explained(error)):
                traceback.print_exc()
            is_unfit = not isinstance(error, OSError)
            return {"status": "failed", "error": cause or f"{type(error).__name__}: {error}", "is_unfit": is_unfit}
        self._runner.engine.tidy()
        return {
            "status": "done",
            "outputs": [f"{item.name}/{path}" for path in result["outputs"]],
            "warnings": [*item.notices, *result["warnings"]],
            **{name: result[name] for name in RESULT_FACTS if name in result},
            "sources": self._runner.sources.without(item.inputs).paths,  # The inputs are in the item's key.
        }
