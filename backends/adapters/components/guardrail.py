"""NVIDIA's Cosmos guardrail, on the CPU, as two phases: the prompt first, the frames before anyone sees them."""

import importlib.metadata
import importlib.util
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants
from packaging.version import Version

from backends.adapters.contract import Download, HubFolders
from backends.engine.devices.torch_build import PYTORCH_INDEX
from backends.engine.planning.demand import PhaseDemand, Setup, Source
from backends.engine.planning.work import Work
from backends.errors import BadInput, DeadEnd, JobFailed
from backends.media.spool import Spool
from backends.media.video import Frame
from backends.threads import THREADS
from backends.units import GIB

VERSION = "0.3.2"
PACKAGE = f"cosmos_guardrail=={VERSION}"
WEIGHTS = "nvidia/Cosmos-1.0-Guardrail"
DOWNLOADS = (
    HubFolders(WEIGHTS, ("face_blur_filter/Resnet50_Final.pth", "blocklist/*"), 150_000_000),
    HubFolders("Qwen/Qwen3Guard-Gen-0.6B", ("config.json", "*.safetensors", "*"), 1_520_000_000),
)
"""What the package reads. The sizes are estimates, from the networks' parameters."""
FRAME_WORK = 31
"""To search a pixel for faces, in pixels that a core compresses meanwhile: 3.6 core-seconds for a 720p frame."""
START_WORK = 8e7
"""In the same unit: about 10 seconds to start the checker."""
SLICE_FRAMES = 8
"""The checker makes a float32 copy of all that it is given."""
RAM_BYTES = 2 * GIB
"""An estimate for its 0.6B language model and its face detector."""
SWALLOWED_ERROR = "Unexpected error"
"""Its language model answers "safe", with these words, when it has failed."""


def how_to_get() -> str:
    version, _, build = importlib.metadata.version("torch").partition("+")
    # Unless it is told, pip may replace torch, or fetch a torchvision that was built for another.
    torch = f"torch=={version}" + (f" --extra-index-url {PYTORCH_INDEX}/{build}" if build else "")
    return (
        f'Run: "{sys.executable}" -m pip install {PACKAGE} {torch}. Then accept the terms at '
        f"huggingface.co/{WEIGHTS}, whose weights are gated, and set HF_TOKEN."
    )


def require_package(double: Callable[[], Any] | None, licence: str) -> None:
    """`licence` says whether the model's lets it be switched off."""
    if double is not None:
        return
    if importlib.util.find_spec("cosmos_guardrail") is None:
        raise BadInput(f"The guardrail is on, but it is not installed. {how_to_get()} {licence}")
    with suppress(importlib.metadata.PackageNotFoundError):  # A copy of its source states no version.
        if Version(found := importlib.metadata.version("cosmos_guardrail")) < Version(VERSION):
            raise BadInput(f"The guardrail is on, but its version {found} is too old. {how_to_get()} {licence}")


def downloads(find: Callable[[Download], Path | None], double: Callable[[], Any] | None = None) -> list[Download]:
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


def demand(name: str) -> PhaseDemand:
    return PhaseDemand(name, (Setup(vram_bytes=0, ram_bytes=RAM_BYTES),), source=Source(RAM_BYTES))


@contextmanager
def _failing_closed() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever went wrong, the content has not been checked.
        raise JobFailed(
            f"The guardrail could not run, so nothing has passed it ({type(error).__name__}: {str(error)[:300]}). "
            f"If it is not set up: {how_to_get()}"
        ) from error


def _checker(double: Callable[[], Any] | None) -> Any:
    return double() if double else importlib.import_module("cosmos_guardrail").CosmosSafetyChecker()


def check_text(prompt: str, double: Callable[[], Any] | None) -> None:
    # Each model is asked in turn, because the checker's own method drops the reason, and with it any error.
    with _failing_closed():
        is_safe, reason = True, SWALLOWED_ERROR
        for model in _checker(double).text_guardrail.safety_models:
            is_safe, reason = model.is_safe(prompt)
            if not is_safe or SWALLOWED_ERROR in reason:
                break
        if is_safe and SWALLOWED_ERROR in reason:
            raise RuntimeError("its text check gave no verdict")
    if not is_safe:
        raise BadInput(f'The guardrail blocked the "prompt": {_in_short(reason, prompt)}. Change the prompt.')


def _in_short(reason: str, prompt: str) -> str:
    """The blocklist repeats the whole prompt, and names the word after it or stars it out somewhere inside."""
    if "Censored Prompt" not in reason:
        return re.sub(r"Prompt: .*, (?=\w+ Match Word)", "", reason, flags=re.DOTALL)[:500]
    if "*" in prompt:
        return "its blocklist takes any * for a censored word"
    at = reason.find("*")
    return f'its blocklist has the starred word in "{reason[max(at - 40, reason.find("Prompt: ") + 8) : at + 40]}"'


def check_frames(
    held: Spool, double: Callable[[], Any] | None, report: Callable[[float], None], before: int = 0
) -> Iterator[Frame]:
    """Faces come back pixelated. `before` is how many of the video's frames precede these."""
    with _failing_closed():
        checker = _checker(double)
    waiting = iter(held)
    for start in range(0, held.count, SLICE_FRAMES):
        frames = np.stack(list(itertools.islice(waiting, SLICE_FRAMES)))
        with _failing_closed():
            passed = checker.check_video_safety(frames)
        if passed is None:
            raise DeadEnd(
                f"The guardrail's frame check blocked frames {before + start + 1} to {before + start + len(frames)}, "
                "so no video was saved. Change the prompt or the seed."
            )
        yield from passed
        report((start + len(frames)) / held.count)
