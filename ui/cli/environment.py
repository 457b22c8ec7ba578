"""Makes sure that the dependencies are there, installing only into a `.venv` of our own making.

Standard library only.
"""

import hashlib
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

from backends.engine.devices.torch_build import install_commands
from ui.cli.arguments import parse_arguments

ROOT = Path(__file__).resolve().parents[2]
MARKER = "made-by-shoehorn"
NO_SETUP = "SHOEHORN_NO_SETUP"


class SetupError(Exception):
    pass


def run_in_environment(argv: list[str]) -> int:
    arguments = parse_arguments(argv)
    lists = [ROOT / "requirements.txt", *([ROOT / "requirements-dev.txt"] if arguments.command == "test" else [])]
    if os.environ.get(NO_SETUP) or not unmet_requirements(lists):
        from ui.cli.commands import main

        return main(arguments)
    try:
        python = prepare_venv(ROOT / ".venv", lists)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1
    return _hand_over([str(python), str(ROOT / "app.py"), *argv])


def unmet_requirements(lists: list[Path]) -> list[str]:
    """What the running Python lacks, or has in the wrong version."""
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return ["packaging"]
    lines = (line.partition("#")[0].strip() for path in lists for line in path.read_text("utf-8").splitlines())
    unmet = []
    for requirement in map(Requirement, filter(None, lines)):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        try:
            if not requirement.specifier.contains(importlib.metadata.version(requirement.name), prereleases=True):
                unmet.append(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            unmet.append(requirement.name)
    return unmet


def prepare_venv(venv: Path, lists: list[Path]) -> Path:
    """The environment's Python, once it has everything in `lists`."""
    python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    marker = venv / MARKER
    if venv.exists() and any(venv.iterdir()) and not marker.exists():
        if _satisfies(python, lists):
            return python
        raise SetupError(
            f"{venv} lacks some dependencies, and Shoehorn did not make it, so it will not install there. "
            f"Delete or rename that folder, or run: {python} -m pip install {' '.join(f'-r {path}' for path in lists)}"
        )
    # The marker holds a line for each finished step, so that an interrupted set-up goes on where it stopped.
    done = marker.read_text().split() if marker.exists() and python.exists() else []
    stamps = [hashlib.sha256(path.read_bytes()).hexdigest() for path in lists]
    if set(stamps) <= set(done) and not _is_running_in(venv):
        return python

    def finish(*steps: str) -> None:
        done.extend(steps)
        marker.write_text("\n".join(dict.fromkeys(done)))

    venv.mkdir(exist_ok=True)
    finish()
    if "venv" not in done:
        _say(f"Making {venv}. This happens once and takes a few minutes.")
        if not _succeeds([sys.executable, "-m", "venv", str(venv)]):
            raise SetupError("Python could not make an environment. On Debian or Ubuntu, install python3-venv.")
        finish("venv")
    pip = [str(python), "-m", "pip", "install", "--disable-pip-version-check"]
    if "torch" not in done:
        if not any(_succeeds([*pip, *command]) for command in install_commands(_say)):
            raise SetupError("Installing torch failed; pip's message is above. Check the network and start again.")
        finish("torch")
    if not _succeeds([*pip, *(word for path in lists for word in ("-r", str(path)))]):
        raise SetupError("Installing the dependencies failed; pip's message is above. Mend that and start again.")
    finish(*stamps)
    return python


def _is_running_in(venv: Path) -> bool:
    return Path(sys.prefix).resolve() == venv.resolve()


def _satisfies(python: Path, lists: list[Path]) -> bool:
    check = "import sys, ui.cli.environment as e; sys.exit(bool(e.unmet_requirements([*map(e.Path, sys.argv[1:])])))"
    return python.exists() and subprocess.run([str(python), "-c", check, *map(str, lists)], cwd=ROOT).returncode == 0


def _succeeds(command: list[str]) -> bool:
    # Standard output is kept for the command's own result. Packages on PYTHONPATH must not pass as installed.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, stdout=sys.stderr, env=environment).returncode == 0


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _hand_over(command: list[str]) -> int:
    environment = os.environ | {NO_SETUP: "1"}
    if os.name != "nt":
        os.execve(command[0], command, environment)
    child = subprocess.Popen(command, env=environment)  # Windows' exec would hand the console back at once.
    while True:
        try:
            return child.wait()
        except KeyboardInterrupt:  # The child got it too, and is closing.
            continue
