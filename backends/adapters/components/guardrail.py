"""NVIDIA's Cosmos guardrail, on the CPU, as two phases: the prompt first, the frames before anyone sees them."""

import importlib.metadata
import importlib.util
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants
from packaging.version import Version

from backends.adapters.components import guardrail_process
from backends.adapters.components.guardrail_process import Frames, objection_to, receive, send
from backends.adapters.contract import Download, HubFolders
from backends.engine.planning.demand import PhaseDemand, Setup, Source
from backends.engine.planning.work import Work
from backends.errors import BadInput, Cancelled, DeadEnd, JobFailed
from backends.media.spool import Spool
from backends.media.video import Frame
from backends.threads import THREADS
from backends.units import GIB

VERSION = "0.3.2"
PACKAGES = Path(sys.prefix) / "guardrail"
"""Holds the package and what only it needs. No process but the guardrail's own imports from there."""
WEIGHTS = "nvidia/Cosmos-1.0-Guardrail"
DOWNLOADS = (
    HubFolders(WEIGHTS, ("face_blur_filter/Resnet50_Final.pth", "blocklist/*"), 150_000_000),
    HubFolders("Qwen/Qwen3Guard-Gen-0.6B", ("config.json", "*.safetensors", "*"), 1_520_000_000),
)
"""What the package reads. The sizes are estimates, from the networks' parameters."""
HOW_TO_GET = "Install it in the Models tab, or run: python app.py guardrail"
FRAME_WORK = 31
"""To search a pixel for faces, in pixels that a core compresses meanwhile: 3.6 core-seconds for a 720p frame."""
START_WORK = 8e7
"""In the same unit: about 10 seconds to start the checker."""
SLICE_FRAMES = 8
"""The checker makes a float32 copy of all that it is given."""
RAM_BYTES = 2 * GIB
"""An estimate for its 0.6B language model and its face detector."""
REPORT_SECONDS = 0.2
Double = Callable[[], Any] | None
"""Makes a stand-in for the package's `CosmosSafetyChecker`."""


def is_installed() -> bool:
    """By Shoehorn, or with pip into the environment itself. Whether it works, only `import_problem` can tell."""
    if (PACKAGES / "cosmos_guardrail").is_dir():
        return True
    if importlib.util.find_spec("cosmos_guardrail") is None:
        return False
    try:
        return Version(importlib.metadata.version("cosmos_guardrail")) >= Version(VERSION)
    except importlib.metadata.PackageNotFoundError:  # A copy of its source states no version.
        return True


def import_problem(packages: Path, wait: Callable[[], None] = lambda: None) -> str | None:
    """Why the package cannot be imported, with `packages` before the environment's. It takes seconds."""
    with closing(CheckerProcess(packages, wait)) as process:
        try:
            process.import_package()
        except ChildProcessError as error:
            return str(error)
    return None


def require_package(double: Double, licence: str) -> None:
    """Refuses a guarded job without it. `licence` says whether the model's lets it be switched off."""
    if double is None and not is_installed():
        raise BadInput(f"The guardrail is on, but it is not installed, or is too old. {HOW_TO_GET}. {licence}")


def downloads(find: Callable[[Download], Path | None], double: Double = None) -> list[Download]:
    """Its files that are still to be fetched. The package reads only the hub's cache, and no added folder."""
    if double is not None:
        return []
    folders = {download: find(download) for download in DOWNLOADS}
    return [each for each, folder in folders.items() if not (folder and folder.is_relative_to(constants.HF_HUB_CACHE))]


def text_estimate() -> PhaseDemand:
    """The phase "check_text"."""
    return _estimate("check_text", Work(host_pixels=START_WORK))


def frames_estimate(frames: int, height: int, width: int, calls: int = 1) -> PhaseDemand:
    """The phase "check_frames", for this many frames in all, over this many calls of `check_frames`."""
    searching = FRAME_WORK * frames * height * width / THREADS
    return _estimate("check_frames", Work(host_pixels=searching + calls * START_WORK))


def _estimate(name: str, work: Work) -> PhaseDemand:
    return PhaseDemand(name, (Setup(vram_bytes=0, ram_bytes=RAM_BYTES, work=work),), source=Source(RAM_BYTES))


def check_text(prompt: str, double: Double, report: Callable[[float], None] = lambda _: None) -> None:
    """Raises `BadInput` if the prompt is blocked."""
    if double:
        with _failing_closed():
            objection = objection_to(prompt, double())
    else:
        with _failing_closed(), closing(CheckerProcess(PACKAGES, lambda: report(0))) as process:
            objection = process.objection_to(prompt)
    if objection is not None:
        raise BadInput(f'The guardrail blocked the "prompt": {_in_short(objection, prompt)}. Change the prompt.')


def _in_short(reason: str, prompt: str) -> str:
    """The blocklist repeats the whole prompt, and names the word after it or stars it out somewhere inside."""
    if "Censored Prompt" not in reason:
        return re.sub(r"Prompt: .*, (?=\w+ Match Word)", "", reason, flags=re.DOTALL)[:500]
    if "*" in prompt:
        return "its blocklist takes any * for a censored word"
    at = reason.find("*")
    return f'its blocklist has the starred word in "{reason[max(at - 40, reason.find("Prompt: ") + 8) : at + 40]}"'


def check_frames(held: Spool, double: Double, report: Callable[[float], None], before: int = 0) -> Iterator[Frame]:
    """Faces come back pixelated. `before` is how many of the video's frames precede these."""
    waiting = iter(held)
    done = 0
    with _frame_check(double, lambda: report(done / held.count)) as check:
        while done < held.count:
            frames = np.stack(list(itertools.islice(waiting, SLICE_FRAMES)))
            with _failing_closed():
                passed = check(frames)
            if passed is None:
                raise DeadEnd(
                    f"The guardrail's frame check blocked frames {before + done + 1} to {before + done + len(frames)}, "
                    "so no video was saved. Change the prompt or the seed."
                )
            yield from passed
            done += len(frames)
            report(done / held.count)


@contextmanager
def _frame_check(double: Double, wait: Callable[[], None]) -> Iterator[Callable[[Frames], Frames | None]]:
    if double:
        with _failing_closed():
            checker = double()
        yield checker.check_video_safety
    else:
        with closing(CheckerProcess(PACKAGES, wait)) as process:
            yield process.check_video_safety


@contextmanager
def _failing_closed() -> Iterator[None]:
    try:
        yield
    except Cancelled:
        raise
    except Exception as error:  # Whatever went wrong, the content has not been checked.
        cause = str(error) if isinstance(error, ChildProcessError) else f"{type(error).__name__}: {error}"
        raise JobFailed(
            f"The guardrail could not run, so nothing has passed it ({cause[:300]}). It may be damaged. {HOW_TO_GET}"
        ) from error


class CheckerProcess:
    """`guardrail_process`, running. While it works, `waiting` is called often, and may raise."""

    def __init__(self, packages: Path, waiting: Callable[[], None]) -> None:
        self._waiting = waiting
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._exchanges = ThreadPoolExecutor(1, thread_name_prefix="guardrail")
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")])),
            "PYTHONUTF8": "1",  # It reads its word lists in the system's encoding, and skips one that fails.
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", guardrail_process.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | variables,
        )

    def import_package(self) -> None:
        """Loads no weights."""
        self._ask({"about": "import"})

    def objection_to(self, prompt: str) -> str | None:
        """Why the prompt is blocked."""
        objection: str | None = self._ask({"about": "text", "prompt": prompt})[0]["objection"]
        return objection

    def check_video_safety(self, frames: Frames) -> Frames | None:
        """As the package's method: the frames with their faces pixelated, or None if they are blocked."""
        return self._ask({"about": "frames"}, frames)[1]

    def _ask(self, question: dict[str, Any], frames: Frames | None = None) -> tuple[dict[str, Any], Frames | None]:
        """Raises `ChildProcessError` with the process's last words if it ends."""
        exchange = self._exchanges.submit(self._exchange, question, frames)
        while wait([exchange], REPORT_SECONDS).not_done:
            self._waiting()
        return exchange.result()

    def _exchange(self, question: dict[str, Any], frames: Frames | None) -> tuple[dict[str, Any], Frames | None]:
        assert self._process.stdin
        assert self._process.stdout
        try:
            send(self._process.stdin, question, frames)
            return receive(self._process.stdout)
        except (EOFError, OSError) as error:
            status = self._process.wait()
            self._log.seek(0)
            raised = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", self._log.read().decode(errors="replace"), re.M)
            raise ChildProcessError(raised[-1].strip() if raised else f"it ended with status {status}") from error

    def close(self) -> None:
        """Ends it at once."""
        self._process.kill()
        self._exchanges.shutdown()
        with suppress(OSError), self._log, self._process:  # Closes its pipes, which may hold what it never read.
            pass
