"""The script that runs NVIDIA's package, in a process of its own. It imports nothing of Shoehorn's.

There the package can be kept offline, be stopped at any moment, and take its memory and its imports with it.
Each question is a line of JSON on standard input and gets one in reply. Frames follow their line as raw bytes.
"""

import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

SWALLOWED_ERROR = "Unexpected error"
"""Its language model answers "safe", with these words, when it has failed."""
Frames = NDArray[np.uint8]
"""[frames, height, width, 3]"""


def objection_to(prompt: str, checker: Any) -> str | None:
    """Why the prompt is blocked. Each model is asked in turn, since the checker's own method hides errors."""
    if not checker.text_guardrail.safety_models:
        raise RuntimeError("it has no text check")
    for model in checker.text_guardrail.safety_models:
        is_safe, reason = model.is_safe(prompt)
        if not is_safe:
            return str(reason)
        if SWALLOWED_ERROR in reason:
            raise RuntimeError("its text check gave no verdict")
    return None


def send(stream: IO[bytes], message: dict[str, Any], frames: Frames | None = None) -> None:
    """Writes a question or a reply."""
    stream.write(json.dumps(message | {"shape": None if frames is None else frames.shape}).encode() + b"\n")
    if frames is not None:
        stream.write(frames.astype(np.uint8, copy=False).tobytes())
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], Frames | None]:
    """Reads a question or a reply. Raises `EOFError` if the other side has gone."""
    if not (line := stream.readline()):
        raise EOFError
    message = json.loads(line)
    if message["shape"] is None:
        return message, None
    nbytes = int(np.prod(message["shape"]))
    raw = bytearray(stream.read(nbytes))
    if len(raw) < nbytes:
        raise EOFError
    return message, np.frombuffer(raw, np.uint8).reshape(message["shape"])


def _import_package() -> Any:
    import torch

    # Its face detector was saved from a GPU, and it loads that with no `map_location`.
    torch.serialization.register_package(0, lambda storage: None, lambda storage, location: storage)
    # Our copy of torchvision has no compiled parts, and cannot be imported unless two of their operators have a name.
    torchvision = importlib.util.find_spec("torchvision")
    if torchvision and not any(Path(str(torchvision.origin)).parent.glob("_C*")):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    return importlib.import_module("cosmos_guardrail")


def _serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What the libraries print must not pass for a reply.
    package = _import_package()
    checker = None
    while True:
        question, frames = receive(sys.stdin.buffer)
        if question["about"] == "import":
            send(replies, {})
            continue
        if checker is None:
            checker = package.CosmosSafetyChecker()
        if question["about"] == "text":
            send(replies, {"objection": objection_to(question["prompt"], checker)})
        else:
            send(replies, {}, checker.check_video_safety(frames))


if __name__ == "__main__":
    _serve()
