"""Carries out a parsed command line. Each command imports only what it needs."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from PIL.Image import Image

from backends.engine.planning.low_precision import wanted_matmul
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress, Throttle
from backends.errors import BadInput, JobFailed
from backends.files import read_json_object
from backends.store.home import Home
from backends.store.user_presets import Presets
from backends.store.versions import refuse_newer
from ui.cli.arguments import parse_arguments
from ui.cli.environment import ROOT
from ui.wording import plan_text, progress_text

if TYPE_CHECKING:
    from backends.adapters.request import Request


def installed_main() -> int:
    """The `shoehorn` command. pip has already installed the dependencies."""
    arguments = parse_arguments(sys.argv[1:], "shoehorn")
    if arguments.command == "test" and not (ROOT / "app.py").exists():
        print("error: The tests are not installed. Run `python app.py test` in a checkout.", file=sys.stderr)
        return 2
    return main(arguments)


def main(arguments: argparse.Namespace) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A Windows pipe cannot encode most file names.
            stream.reconfigure(errors="backslashreplace")
    if arguments.command == "test":
        # The test models are too small to gain from threads, so the cores go to whole files.
        command = [sys.executable, "-m", "pytest", "-n", "2", "--dist", "loadfile", *arguments.pytest]
        return subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode
    try:
        names = {field.name for field in dataclasses.fields(MemoryOptions)}
        given = {name: value for name, value in vars(arguments).items() if name in names - {"preset"}}
        wanted_matmul()  # A wrong value is refused here, and not by a thread of the page.
        home = Home.find(getattr(arguments, "home", None))
        options = Presets(home.root).options(getattr(arguments, "preset", None), given)
        COMMANDS[arguments.command](arguments, options, home)
    except (BadInput, JobFailed, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the last saved step.", file=sys.stderr)
        return 1
    return 0


def _request(arguments: argparse.Namespace) -> "Request":
    from backends.jobs.planning import MAX_REQUEST_BYTES, read_request

    flags = {name: value for name, value in vars(arguments).items() if name in ("cot", "cfg_scale", "kv_cache")}
    if "config" in arguments:
        flags["config"] = read_json_object(arguments.config, MAX_REQUEST_BYTES)
    return read_request(arguments.request, flags)


def _plan(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.planning import machine_to_plan_for, plan_task, prepare

    task = prepare(_request(arguments), options, home)
    job = plan_task(task, options, machine_to_plan_for(options, home))
    print(json.dumps(job.to_json(), indent=2) if arguments.json else plan_text(job))


def _run(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.planning import prepare

    request = _request(arguments)
    task = prepare(request, options, home)  # Bad input is refused before the seconds that torch takes to import.
    _warn(*task.notices)
    from backends.jobs.runner import RESULT_FILE, RESULT_VERSION, Runner

    out = arguments.out.absolute()
    refuse_newer(out / RESULT_FILE, RESULT_VERSION, "choose another --out")
    result = Runner(home, options.device).run(request, options, out, _Console(), arguments.save_latents)
    _warn(*(warning for warning in result["warnings"] if warning not in task.notices))
    _warn(*(f"Lossy: {entry}." for entry in result["lossy"]))
    print(out / result["outputs"][0])


def _batch(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.batch.driver import run_batch
    from backends.jobs.batch.execution import Assignment
    from backends.jobs.batch.items import read_items
    from backends.jobs.batch.manifest import FILE_NAME

    items, out = read_items(arguments.source, arguments.template), arguments.out.absolute()
    outcomes = run_batch(items, Assignment(home, options, out, progress_text), _say, arguments.ray)
    print(out / FILE_NAME)
    summary = ", ".join(f"{count} {status}" for status, count in sorted(outcomes.items()))
    if outcomes.keys() - {"done", "skipped"}:
        raise (BadInput if outcomes.keys() == {"refused"} else JobFailed)(
            f"{summary}. The same command tries those again."
        )
    _say(f"{summary}.")


def _compare(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.compare.driver import compare
    from backends.jobs.compare.report import markdown
    from backends.jobs.compare.sides import Job

    out = (arguments.out or Path(f"{arguments.request.stem}-compared")).absolute()
    facts = compare(Job(_request(arguments), options, home), out, _Console(), _say)
    _say(f"Both results and the report are in {out}.")
    print(json.dumps(facts, indent=2) if arguments.json else markdown(facts))


def _models(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from ui.cli.maintenance import models

    models(arguments, options, home, _Console())


def _doctor(_: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from ui.cli.maintenance import doctor

    doctor(options, home)


def _serve(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.queue.studio import Studio
    from ui.web.access import Access
    from ui.web.server import serve

    access = Access.of(arguments.listen, arguments.share, arguments.auth)
    studio = Studio(home, options, access.is_remote, getattr(arguments, "preset", None), arguments.demo)
    serve(studio, access, arguments.port, open_browser=not arguments.no_browser)


COMMANDS = {
    "run": _run, "plan": _plan, "batch": _batch, "compare": _compare, "models": _models, "doctor": _doctor,
    None: _serve,
}  # fmt: skip


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _warn(*warnings: str) -> None:
    for warning in warnings:
        _say(f"warning: {warning}")


class _Console:
    """A line on standard error for each phase, and every few seconds within one."""

    INTERVAL_SECONDS = 5.0

    def __init__(self) -> None:
        self._throttle = Throttle(self.INTERVAL_SECONDS)

    def progress(self, progress: Progress) -> None:
        if self._throttle.passes(progress):
            _say(f"{progress.fraction:4.0%}  {progress_text(progress)}")

    def preview(self, picture: Image) -> None:
        """A terminal has nowhere to show it."""
