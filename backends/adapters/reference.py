"""What a family's `reference.py` gives `compare`. Only `load` and `generate` need torch."""

import importlib
import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from backends.adapters.components import guardrail
from backends.adapters.request import Request
from backends.engine.sampling.schedule import SHIFT_NAMES
from backends.errors import BadInput
from backends.media.spool import Spool
from backends.media.video import Frame

if TYPE_CHECKING:
    import torch

ARGUMENT_NAMES = {
    "prompt": "prompt", "negative_prompt": "negative_prompt", "width": "width", "height": "height",
    "frames": "num_frames", "steps": "num_inference_steps", "guidance": "guidance_scale",
}  # fmt: skip


@dataclass(frozen=True)
class ReferenceResult:
    """What diffusers made of a request."""

    frames: Sequence[Frame]
    latents: "torch.Tensor"
    sound: tuple[NDArray[np.float32], int] | None = None
    """The wave and its rate."""


class Reference(Protocol):
    """Its functions take the family's own task, under the `diffusers` recipe."""

    def check(self, task: Any) -> None:
        """Refuses what the reference pipeline cannot reproduce."""

    def load(self, task: Any, dtype: "torch.dtype") -> Any:
        """The pipeline, as diffusers' own loaders read it."""

    def generate(self, task: Any, pipeline: Any) -> ReferenceResult:
        """Runs the task on the pipeline that `load` gave."""


def reference_for(request: Request) -> Reference:
    """The `reference` module of the request's family."""
    name = f"{type(request).__module__.rpartition('.')[0]}.reference"
    if importlib.util.find_spec(name) is None:
        raise BadInput(f"diffusers has no pipeline for {request.model}. Compare an image or video model instead.")
    return cast(Reference, importlib.import_module(name))


def refuse_any(problems: Iterable[tuple[object, str]]) -> None:
    """Each problem is a condition and a message. All that hold are named at once."""
    if found := [message for applies, message in problems if applies]:
        raise BadInput(f"Stock diffusers cannot run this request. {' '.join(found)}")


def call_arguments(fields: Mapping[str, Any], **own_names: str) -> dict[str, Any]:
    """A request's fields under the pipeline's names for them, and its seed as a generator."""
    import torch

    names = ARGUMENT_NAMES | own_names
    arguments = {names[name]: value for name, value in fields.items() if name in names and value is not None}
    return arguments | {"generator": torch.Generator("cpu").manual_seed(fields["seed"])}


def set_shift(pipeline: Any, shift: float) -> None:
    """A pipeline has no argument for it."""
    kind = type(pipeline.scheduler)
    pipeline.scheduler = kind.from_config(pipeline.scheduler.config, **{SHIFT_NAMES[kind.__name__]: shift})


def as_frames(video: NDArray[np.float32]) -> list[Frame]:
    """From [frames, height, width, 3] between 0 and 1, to 8 bits."""
    return [(frame * 255).round().astype(np.uint8) for frame in video]


class StepWatcher:
    """A `callback_on_step_end` that keeps each chunk's last latents. A pipeline returns those or frames, never both."""

    def __init__(self) -> None:
        self.chunks: list[torch.Tensor] = []

    def __call__(self, _pipeline: Any, step: int, _timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        if step:
            self.chunks.pop()
        self.chunks.append(tensors["latents"])
        return tensors


@dataclass(frozen=True)
class Checker:
    """NVIDIA's guardrail as a pipeline calls it. As in our own jobs, it stays on the CPU and fails closed."""

    is_on: bool
    double: Callable[[], Any] | None

    def to(self, *_: object) -> None: ...

    def check_text_safety(self, prompt: str) -> bool:
        if self.is_on:
            guardrail.check_text(prompt, self.double)
        return True

    def check_video_safety(self, frames: Iterable[Frame]) -> list[Frame]:
        return list(guardrail.check_frames(Spool(frames), self.double, lambda _: None) if self.is_on else frames)
