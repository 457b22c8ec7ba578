"""Carries out a parsed command line. Each command imports only what it needs."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from backends.engine.planning.low_precision import wanted_matmul
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress, Throttle
from backends.errors import BadInput, JobFailed
from backends.files import hidden_beside, read_json_object
from backends.jobs.system_errors import explained
from backends.store.home import Home
from backends.store.user_presets import Presets
from ui.cli.arguments import parse_arguments
from ui.cli.console import Console, answer, is_closed_pipe, say, set_up_streams, silence, stopping_as_ctrl_c, warn
from ui.cli.environment import ROOT
from ui.wording import plan_text, progress_text

if TYPE_CHECKING:
    from backends.adapters.request import Request
    from backends.jobs.batch.items import Item


def installed_main() -> int:
    """The `shoehorn` command. pip has already installed the dependencies."""
    arguments = parse_arguments(sys.argv[1:], "shoehorn")
    if arguments.command == "test" and not (ROOT / "app.py").exists():
        say("error: The tests are not installed. Run `python app.py test` in a checkout.")
        return 2
    return main(arguments)


def main(arguments: argparse.Namespace) -> int:
    """Runs the command, and returns its exit status."""
    set_up_streams()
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
        sys.stdout.flush()
    except (BadInput, JobFailed) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, BadInput) else 1
    except Exception as error:
        if isinstance(error, OSError) and is_closed_pipe(error):
            silence(sys.stdout)
        elif cause := explained(error):
            say(f"error: {cause}")
        else:
            raise
        return 1
    except KeyboardInterrupt:
        say("Stopped. The same command goes on from the last saved step.")
        return 1
    return 0


def _request(arguments: argparse.Namespace) -> "Request":
    from backends.jobs.planning import MAX_REQUEST_BYTES, read_request

    flags = {name: value for name, value in vars(arguments).items() if name in ("cot", "cfg_scale", "kv_cache")}
    if "config" in arguments:
        flags["config"] = read_json_object(arguments.config, MAX_REQUEST_BYTES)
    return read_request(arguments.request, flags)


def _plan(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.workbench import Workbench

    job = Workbench(home, options).plan(_request(arguments))
    answer(json.dumps(job.to_json(), indent=2) if arguments.json else plan_text(job))


@stopping_as_ctrl_c()
def _run(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.workbench import Workbench

    out = Path(os.path.abspath(arguments.out))
    result = Workbench(home, options).run(_request(arguments), out, Console(), arguments.save_latents, warn)
    for entry in result["lossy"]:
        warn(f"Lossy: {entry}.")
    answer(out / result["outputs"][0])


@stopping_as_ctrl_c()
def _batch(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.batch.driver import run_batch
    from backends.jobs.batch.execution import Assignment
    from backends.jobs.batch.items import read_items
    from backends.jobs.batch.manifest import FILE_NAME

    items = read_items(arguments.source, arguments.template)
    if arguments.plan:
        _plan_batch(items, arguments, options, home)
        return
    out = Path(os.path.abspath(arguments.out))
    outcomes = run_batch(items, Assignment(home, options, out, progress_text), say, arguments.ray)
    answer(out / FILE_NAME)
    summary = ", ".join(f"{count} {status}" for status, count in sorted(outcomes.items()))
    if outcomes.keys() - {"done", "skipped"}:
        raise (BadInput if outcomes.keys() == {"refused"} else JobFailed)(
            f"{summary}. The same command tries those again."
        )
    say(f"{summary}.")


def _plan_batch(items: "list[Item]", arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.batch.forecast import forecast_batch
    from ui.cli.batch_plan import forecast_text

    throttle = Throttle(Console.INTERVAL_SECONDS)

    def report(share: float) -> None:
        if throttle.passes(Progress("plan")) and share:
            say(f"{share:4.0%}  Planning")

    # With no folder named, one that does not exist stands in, so that nothing counts as done.
    out = Path(os.path.abspath(arguments.out or hidden_beside(Path("out"))))
    forecast = forecast_batch(items, out, options, home, report)
    answer(json.dumps(forecast.to_json(), indent=2) if arguments.json else forecast_text(forecast))
    if refused := forecast.counts["refused"]:
        raise BadInput(f"{refused:,} of {len(items):,} items would be refused.")


@stopping_as_ctrl_c()
def _compare(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.compare.driver import compare
    from backends.jobs.compare.report import markdown
    from backends.jobs.compare.sides import Job

    out = (arguments.out or Path(f"{arguments.request.stem}-compared")).absolute()
    facts = compare(Job(_request(arguments), options, home), out, Console(), say)
    say(f"Both results and the report are in {out}.")
    answer(json.dumps(facts, indent=2) if arguments.json else markdown(facts))


def _models(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from ui.cli.maintenance import models

    models(arguments, options, home, Console())


def _guardrail(_: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from ui.cli.maintenance import guardrail

    guardrail(Console())


def _doctor(_: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from ui.cli.maintenance import doctor

    doctor(options, home)


def _serve(arguments: argparse.Namespace, options: MemoryOptions, home: Home) -> None:
    from backends.jobs.queue.studio import Studio
    from ui.web.access import Access
    from ui.web.server import serve

    home.require_writable()
    access = Access.of(arguments.listen, arguments.share, arguments.auth)
    studio = Studio(home, options, access.is_remote, getattr(arguments, "preset", None), arguments.demo)
    serve(studio, access, arguments.port, open_browser=not arguments.no_browser)


COMMANDS = {
    "run": _run,
    "plan": _plan,
    "batch": _batch,
    "compare": _compare,
    "models": _models,
    "guardrail": _guardrail,
    "doctor": _doctor,
    None: _serve,
}
