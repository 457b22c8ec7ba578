"""Makes sure that the dependencies are there, installing only into a `.venv` of our own making.

Standard library only.
"""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from backends.engine.devices import torch_build
from ui.cli import pythons

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv"
MARKER = "made-by-shoehorn"
"""In the environment. It has a line for each finished step, so that an interrupted set-up goes on where it stopped."""
NO_SETUP = "SHOEHORN_NO_SETUP"
LOCKED_BYTE = 2**30
"""Past the file's end, since on Windows nobody else can read a locked byte."""


class SetupError(Exception):
    """Its message names the cause and the fix."""


def requirement_lists(for_tests: bool) -> list[Path]:
    """The files that say what a command needs."""
    return [ROOT / "requirements.txt", *([ROOT / "requirements-dev.txt"] if for_tests else [])]


def is_ready(lists: list[Path]) -> bool:
    """Whether the command can run in this Python as it is."""
    if os.environ.get(NO_SETUP):
        return True
    is_ours = _is_running_in(VENV) and (VENV / MARKER).exists()
    return not unmet_requirements(lists) and not (is_ours and _untried_triton(VENV))


def run_in_own_environment(argv: list[str], lists: list[Path]) -> int:
    """Sets it up if need be, and runs the command there. Returns the exit status."""
    try:
        with _alone(lists[0]):
            python = prepare_venv(VENV, lists)
    except SetupError as error:
        _say(f"error: {error}")
        return 1
    except OSError as error:
        _say(f"error: {VENV} cannot be written: {error.strerror}. Move Shoehorn to a folder of yours, with free space.")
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
    if venv.exists() and any(venv.iterdir()) and not (venv / MARKER).exists():
        if _satisfies(python, lists):
            return python
        raise SetupError(
            f"{venv} lacks some dependencies, and Shoehorn did not make it, so it will not install there. "
            f"Delete or rename that folder, or run: {python} -m pip install {' '.join(f'-r {path}' for path in lists)}"
        )
    if not _is_worth_keeping(venv, python):
        _make(venv)
    pip = [str(python), "-m", "pip", "install", "--disable-pip-version-check"]
    if "torch" not in _finished_steps(venv):
        if not any(_succeeds([*pip, *command]) for command in torch_build.install_commands(_say)):
            raise SetupError(
                "Installing torch failed; pip's message is above. Check the network, and that the disk has 15 GB free, "
                "and start again."
            )
        _finish(venv, "torch")
    stamps = [hashlib.sha256(path.read_bytes()).hexdigest() for path in lists]
    if not set(stamps) <= set(_finished_steps(venv)) or (_is_running_in(venv) and unmet_requirements(lists)):
        if not _succeeds([*pip, *(word for path in lists for word in ("-r", str(path)))]):
            raise SetupError("Installing the dependencies failed; pip's message is above. Mend that and start again.")
        _finish(venv, *stamps)
    if triton := _untried_triton(venv):
        if torch_build.has_card_for_triton() and not _succeeds([*pip, "--only-binary=:all:", triton]):
            _say("Triton could not be installed, so jobs will be slower. `doctor` says how to try again.")
        _finish(venv, triton)
    return python


@contextmanager
def _alone(shared_file: Path) -> Iterator[None]:
    """A second start, as from one click too many, waits for the first one's set-up. The file is only locked."""
    with shared_file.open("rb", buffering=0) as file:
        file.seek(LOCKED_BYTE)
        if _is_locked_elsewhere(file.fileno()):
            _say("Another start of Shoehorn is setting it up. Waiting for that.")
            while _is_locked_elsewhere(file.fileno()):
                time.sleep(0.2)
        yield


def _is_locked_elsewhere(descriptor: int) -> bool:
    """If not, the lock is now ours, where the file system has locks."""
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, PermissionError | BlockingIOError)
    return False


def _is_worth_keeping(venv: Path, python: Path) -> bool:
    """Not if its Python was removed or upgraded since, nor if another Python began it and never finished."""
    if _is_running_in(venv):
        return not pythons.problem()
    done = set(_finished_steps(venv))
    kind = _kind_of(python) if "venv" in done else None
    if kind is None:
        return False
    has_ever_worked = bool(done - {"venv", "torch"})
    return has_ever_worked or (kind == _kind_of(Path(sys.executable)) and not pythons.problem())


def _kind_of(python: Path) -> str | None:
    """Its version and platform. None if it does not start, or has lost sight of its packages."""
    script = "import importlib.util, sys, sysconfig; print(sys.version_info[:2], sysconfig.get_platform()); "
    script += "sys.exit(sys.prefix != sys.base_prefix and not importlib.util.find_spec('pip'))"
    try:
        asked = subprocess.run([str(python), "-I", "-c", script], capture_output=True, text=True, errors="replace")
    except OSError:
        return None
    return None if asked.returncode else asked.stdout


def _make(venv: Path) -> None:
    if problem := pythons.problem():
        raise SetupError(problem)
    if (venv / MARKER).exists():
        _say(f"{venv} is unfinished, or its Python has changed, so it is made again.")
    else:
        _say(f"Making {venv}. This happens once and takes a few minutes.")
    venv.mkdir(exist_ok=True)
    (venv / MARKER).write_text("")  # It stays throughout, or the rest would pass for someone else's.
    for path in venv.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != MARKER:
            path.unlink()
    if not _succeeds([sys.executable, "-m", "venv", str(venv)]):
        raise SetupError("Python could not make an environment. On Debian or Ubuntu, install python3-venv.")
    _finish(venv, "venv")


def _finished_steps(venv: Path) -> list[str]:
    return (venv / MARKER).read_text().split() if (venv / MARKER).exists() else []


def _finish(venv: Path, *steps: str) -> None:
    (venv / MARKER).write_text("\n".join(dict.fromkeys([*_finished_steps(venv), *steps])))


def _untried_triton(venv: Path) -> str | None:
    """The requirement that suits the torch in a Windows environment, until set-up has tried it once."""
    torch = next(iter(importlib.metadata.distributions(name="torch", path=[str(venv / "Lib/site-packages")])), None)
    triton = torch_build.triton_for_windows(torch.version) if torch and sys.platform == "win32" else None
    return None if triton in _finished_steps(venv) else triton


def _is_running_in(venv: Path) -> bool:
    return Path(sys.prefix).resolve() == venv.resolve()


def _satisfies(python: Path, lists: list[Path]) -> bool:
    check = "import sys, ui.cli.environment as e; sys.exit(bool(e.unmet_requirements([*map(e.Path, sys.argv[1:])])))"
    return python.exists() and subprocess.run([str(python), "-c", check, *map(str, lists)], cwd=ROOT).returncode == 0


def _succeeds(command: list[str]) -> bool:
    # Standard output is kept for the command's own result. Packages on PYTHONPATH must not pass as installed.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PYTHONIOENCODING"] = "utf-8"  # On a Windows pipe, pip cannot print every folder's name otherwise.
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
