"""NVIDIA's Cosmos guardrail, on the CPU, as two phases: the prompt first, the frames before anyone sees them."""

import importlib.metadata
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from backends.engine.planning.demand import PhaseDemand, Setup, Source
from backends.errors import BadInput, JobFailed
from backends.media.spool import Spool
from backends.media.video import Frame
from backends.units import GIB

PACKAGE = "cosmos_guardrail==0.3.2"
WEIGHTS = "nvidia/Cosmos-1.0-Guardrail"
SLICE_FRAMES = 8
"""The checker makes a float32 copy of all that it is given."""
RAM_BYTES = 2 * GIB
"""An estimate for its 0.6B language model and its face detector."""
SWALLOWED_ERROR = "Unexpected error"
"""Its language model answers "safe", with these words, when it has failed."""


def how_to_get() -> str:
    torch = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"  # Or pip may replace it.
    return (
        f'Run: "{sys.executable}" -m pip install {PACKAGE} {torch}. Then accept the terms at '
        f"huggingface.co/{WEIGHTS}, whose weights are gated, and set HF_TOKEN."
    )


def require_package(double: Callable[[], Any] | None, licence: str) -> None:
    """`licence` says whether the model's lets it be switched off."""
    if double is None and importlib.util.find_spec("cosmos_guardrail") is None:
        raise BadInput(f"The guardrail is on, but it is not installed. {how_to_get()} {licence}")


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
        verdicts = [model.is_safe(prompt) for model in _checker(double).text_guardrail.safety_models]
        if not verdicts or any(is_safe and SWALLOWED_ERROR in reason for is_safe, reason in verdicts):
            raise RuntimeError("its text check gave no verdict")
    for is_safe, reason in verdicts:
        if not is_safe:
            raise BadInput(f'The guardrail blocked the "prompt": {reason[:500]}. Change the prompt.')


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
            raise JobFailed(
                f"The guardrail's frame check blocked frames {before + start + 1} to {before + start + len(frames)}, "
                "so no video was saved. Change the prompt or the seed."
            )
        yield from passed
        report((start + len(frames)) / held.count)
