"""A Cosmos 3 request through diffusers' own pipeline."""

from typing import TYPE_CHECKING, Any

from backends.adapters.cosmos3.task import CosmosTask
from backends.adapters.reference import Checker, ReferenceResult, StepWatcher, as_frames, call_arguments, refuse_any
from backends.adapters.request import given
from backends.media.images import open_image
from backends.media.video_input import end_frames

if TYPE_CHECKING:
    import torch

OWN_NAMES = {"fps": "fps", "sound": "enable_sound", "video_keep": "condition_video_keep"}


def check(task: CosmosTask) -> None:
    refuse_any([(any(path for _, path in task.request.files), 'It reads only a whole folder. Leave out "files".')])


def load(task: CosmosTask, dtype: "torch.dtype") -> Any:
    from diffusers import Cosmos3OmniPipeline, Cosmos3OmniTransformer

    from backends.adapters.components.reference_vae import ReferenceVae

    folder, names = given(task.components.folder), given(task.components.transformer.file).weights
    # The NF4 edition's config claims action layers that its files lack.
    changes = {} if any(name.startswith("action_") for name in names) else {"action_gen": False}
    parts = {
        "transformer": Cosmos3OmniTransformer.from_pretrained(folder / "transformer", dtype=dtype, **changes),
        "vae": ReferenceVae.from_pretrained(folder / "vae", dtype=dtype),
    }
    parts |= {} if task.request.sound else {"sound_tokenizer": None}
    # Its own checker would take the card's memory and pass a prompt on an error, so `generate` runs the guardrail.
    return Cosmos3OmniPipeline.from_pretrained(
        folder, **parts, dtype=dtype, use_safetensors=True, enable_safety_checker=False
    )


def generate(task: CosmosTask, pipeline: Any) -> ReferenceResult:
    request, watcher = task.request, StepWatcher()
    checker = Checker(request.guardrail, task.guardrail_double)
    checker.check_text_safety(request.prompt)
    arguments = call_arguments(dict(request), **OWN_NAMES)
    if request.image:
        arguments["image"] = open_image(request.image)
    if request.video:
        arguments["video"] = end_frames(request.video, task.given_frames, given(request.video_keep), "video")
    made = pipeline(**arguments, output_type="np", callback_on_step_end=watcher)
    decoder = task.components.sound
    sound = (made.sound.float().cpu().numpy(), decoder.config.sample_rate) if decoder else None
    return ReferenceResult(checker.check_video_safety(as_frames(made.video)), watcher.chunks[0], sound)
