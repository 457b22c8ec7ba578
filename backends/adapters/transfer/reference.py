"""A Transfer request through diffusers' own pipeline, which is given the control that our job made."""

import importlib.metadata
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from PIL import Image

from backends.adapters.chain import Chain
from backends.adapters.reference import Checker, ReferenceResult, StepWatcher, as_frames, call_arguments, refuse_any
from backends.adapters.request import given
from backends.adapters.transfer.task import TransferTask
from backends.adapters.video.controls.frames import stored_frames
from backends.adapters.video.controls.reference import joined_latents, reference_problems
from backends.engine.devices.torch_build import PYTORCH_INDEX

if TYPE_CHECKING:
    import torch

OWN_NAMES = {"chunk_frames": "num_frames_per_chunk", "overlap": "num_ar_conditional_frames"}


def check(task: TransferTask | Chain) -> None:
    """Refuses what the pipeline cannot reproduce."""
    refuse_any([(isinstance(task, Chain), 'It does no finishing. Leave out "finish".')])
    assert not isinstance(task, Chain)
    request = task.request
    extras = [name for name in ("style_image", "style_frame") if getattr(request, name) is not None]
    if any(path for _, path in request.files):
        extras.append("files")
    version, _, build = importlib.metadata.version("torch").partition("+")
    index = f" --extra-index-url {PYTORCH_INDEX}/{build}" if build else ""
    problems = (
        *reference_problems(task.controls, extras),
        (len(request.used_controls) != 1, 'It takes exactly one control. Keep one in "controls".'),
        (task.controls.signals.masks, 'It has no masks. Leave out "mask" and "mask_prompt".'),
        (request.chunk_frames == 1, 'It makes at least five frames. Raise "chunk_frames".'),
        (task.controls.frames <= given(request.overlap), 'It needs more frames than the "overlap". Lower that.'),
        (find_spec("torchvision") is None,
         f'It needs torchvision. Run: "{sys.executable}" -m pip install torchvision torch=={version}{index}'),
    )  # fmt: skip
    refuse_any(problems)


def load(task: TransferTask, dtype: "torch.dtype") -> Any:
    """The pipeline, as diffusers' own loaders read it."""
    from diffusers import Cosmos2_5_TransferPipeline, CosmosControlNetModel

    from backends.adapters.components.reference_vae import ReferenceVae

    folder = given(task.components.folder)
    [controlnet] = task.components.controlnets.values()
    return Cosmos2_5_TransferPipeline.from_pretrained(
        folder,
        controlnet=CosmosControlNetModel.from_pretrained(given(controlnet.file).path, dtype=dtype),
        vae=ReferenceVae.from_pretrained(folder / "vae", dtype=dtype),
        safety_checker=Checker(task.is_guarded, task.guardrail_double),
        dtype=dtype,
        use_safetensors=True,
    )


def generate(task: TransferTask, pipeline: Any) -> ReferenceResult:
    """Runs the pipeline, and joins its chunks' latents."""
    request = task.request
    count = task.controls.frames
    watcher = StepWatcher()
    [signal] = task.controls.signals.controls.values()
    [control] = request.used_controls.values()
    [video] = pipeline(
        [Image.fromarray(frame) for frame in stored_frames(signal, range(count))],
        control.weight,
        **call_arguments(dict(request), **OWN_NAMES),
        output_type="np",
        callback_on_step_end=watcher,
    ).frames
    return ReferenceResult(as_frames(video), joined_latents(task.controls, watcher.chunks))
