"""A Cosmos 3 request through diffusers' own pipelines. Its video to video is given the controls that our job made."""

from typing import TYPE_CHECKING, Any

from PIL import Image

from backends.adapters.chain import Chain
from backends.adapters.cosmos3.controlled.task import ControlledCosmosTask
from backends.adapters.cosmos3.official import CONTROLS
from backends.adapters.cosmos3.task import CosmosTask
from backends.adapters.reference import Checker, ReferenceResult, StepWatcher, as_frames, call_arguments, refuse_any
from backends.adapters.request import given
from backends.adapters.video.controls.frames import stored_frames
from backends.adapters.video.controls.reference import joined_latents, reference_problems
from backends.media.images import open_image
from backends.media.video_input import end_frames

if TYPE_CHECKING:
    import torch

OWN_NAMES = {"fps": "fps", "sound": "enable_sound", "video_keep": "condition_video_keep"}
CONTROL_NAMES = {
    "fps": "fps",
    "control_guidance": "control_guidance",
    "chunk_frames": "num_video_frames_per_chunk",
    "overlap": "num_conditional_frames",
}


def check(task: CosmosTask | ControlledCosmosTask | Chain) -> None:
    """Refuses what the pipelines cannot reproduce."""
    refuse_any([(isinstance(task, Chain), 'It makes one new clip. Leave out "shots", "join" and "finish".')])
    assert not isinstance(task, Chain)
    transformer = task.components.transformer.file
    problems = [
        (any(path for _, path in task.request.files), 'It reads only a whole folder. Leave out "files".'),
        (transformer and not task.components.action_heads.keys() <= transformer.weights.keys(),
         'It needs a "checkpoint" that has its own action heads.'),
    ]  # fmt: skip
    refuse_any([*problems, *(reference_problems(task.controls) if isinstance(task, ControlledCosmosTask) else ())])


def load(task: CosmosTask | ControlledCosmosTask, dtype: "torch.dtype") -> Any:
    """The pipeline, as diffusers' own loaders read it."""
    from diffusers import Cosmos3OmniPipeline, Cosmos3OmniTransformer

    from backends.adapters.components.reference_vae import ReferenceVae

    folder = given(task.components.folder)
    names = given(task.components.transformer.file).weights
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


def generate(task: CosmosTask | ControlledCosmosTask, pipeline: Any) -> ReferenceResult:
    """Runs the pipeline between the guardrail's two checks."""
    checker = Checker(task.is_guarded, task.guardrail_double)
    checker.check_text_safety(task.request.prompt)
    if isinstance(task, ControlledCosmosTask):
        video = modular_pipeline(pipeline)(**control_arguments(task), output_type="np", output="videos")
        frames = checker.check_video_safety(as_frames(video))
        return ReferenceResult(frames, joined_latents(task.controls, pipeline.vae.decoded_latents()))
    watcher = StepWatcher()
    made = pipeline(**clip_arguments(task), output_type="np", callback_on_step_end=watcher)
    decoder = task.components.sound
    sound = (made.sound.float().cpu().numpy(), decoder.config.sample_rate) if decoder else None
    return ReferenceResult(checker.check_video_safety(as_frames(made.video)), watcher.chunks[0], sound)


def modular_pipeline(pipeline: Any) -> Any:
    """The same networks in the only pipeline of diffusers' that follows controls."""
    from diffusers import Cosmos3OmniBlocks

    modular = Cosmos3OmniBlocks().init_pipeline()
    modular.update_components(
        **{name: getattr(pipeline, name) for name in ("transformer", "text_tokenizer", "vae", "scheduler")}
    )
    modular.disable_safety_checker()
    return modular


def clip_arguments(task: CosmosTask) -> dict[str, Any]:
    """The job as a call of the ordinary pipeline."""
    import torch
    from diffusers import CosmosActionCondition

    request = task.request
    arguments = call_arguments(dict(request), **OWN_NAMES)
    if clip := task.actions:
        actions = given(request.actions)
        arguments["action"] = CosmosActionCondition(
            actions.mode,
            clip.count,
            actions.domain,
            int(actions.resolution),
            torch.tensor(clip.rows) if clip.rows else None,
            video=[Image.fromarray(frame) for frame in clip.footage.frames(range(clip.given_frames))],
            view_point=actions.view_point,
        )
        return arguments | dict.fromkeys(("width", "height", "num_frames"))
    if request.image:
        arguments["image"] = open_image(request.image)
    if request.video:
        arguments["video"] = end_frames(request.video, task.given_frames, given(request.video_keep), "video")
    return arguments


def control_arguments(task: ControlledCosmosTask) -> dict[str, Any]:
    """The job as a call of the modular pipeline, once its controls are in the cache."""
    signals = task.controls.signals.controls
    videos = {
        theirs: [Image.fromarray(frame) for frame in stored_frames(signals[ours], range(task.controls.frames))]
        for theirs, ours in CONTROLS.items()
        if ours in signals
    }
    return call_arguments(dict(task.request), **CONTROL_NAMES) | {"control_videos": videos}
