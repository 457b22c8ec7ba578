"""Plans and runs jobs in this process, for the command line and `import shoehorn`. Only a run imports torch."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.request import Request
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Listener
from backends.jobs.planning import PlannedJob, machine_to_plan_for, plan_task, prepare
from backends.jobs.results import check_output_folder
from backends.store.home import Home

if TYPE_CHECKING:
    from backends.jobs.runner import Runner


class Workbench:
    """Its engine starts with the first job and stays warm until `close`."""

    def __init__(self, home: Home, options: MemoryOptions) -> None:
        self._home = home
        self._options = options
        self._runner: Runner | None = None

    def plan(self, request: Request) -> PlannedJob:
        """For the preset's class of card, else for this machine."""
        task = prepare(request, self._options, self._home)
        if self._runner and not self._options.preset:  # Only the engine knows that the memory it holds is free.
            return plan_task(task, self._options, self._runner.machine(self._options))
        return plan_task(task, self._options, machine_to_plan_for(self._options, self._home))

    def run(
        self,
        request: Request,
        out: Path,
        listener: Listener,
        save_latents: bool = False,
        warn: Callable[[str], object] = lambda _: None,
    ) -> dict[str, Any]:
        """Returns the job's result. `warn` gets each of its warnings once, as soon as it is known."""
        # Bad input is refused before the seconds that torch takes to import.
        early = prepare(request, self._options, self._home).notices
        check_output_folder(out, request)
        self._home.require_writable()
        for warning in early:
            warn(warning)
        if self._runner is None:
            from backends.jobs.runner import Runner

            self._runner = Runner(self._home, self._options.device)
        result = self._runner.run(request, self._options, out, listener, save_latents)
        self._runner.engine.tidy()
        for warning in result["warnings"]:
            if warning not in early:
                warn(warning)
        return result

    def close(self) -> None:
        """Frees the card."""
        if self._runner:
            self._runner.engine.close()
            self._runner = None
