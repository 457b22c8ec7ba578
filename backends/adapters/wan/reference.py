"""A Wan request through diffusers' own pipeline."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.chain import Chain
from backends.adapters.reference import ReferenceResult, as_frames, call_arguments, refuse_any
from backends.adapters.request import given
from backends.adapters.wan.task import WanTask
from backends.engine.weights.stored import GGML_TYPES
from backends.media.images import open_image

if TYPE_CHECKING:
    import torch


def check(task: WanTask | Chain) -> None:
    """Refuses what the reference pipeline cannot reproduce."""
    refuse_any([(isinstance(task, Chain), 'It makes one new clip. Leave out "shots", "video" and "finish".')])
    assert isinstance(task, WanTask)
    request = task.request
    files = request.files
    official = task.variant.hub_id
    single = [expert for name, expert in task.components.experts.items() if getattr(files, name)]
    vae = task.components.vae.file
    is_other_layout = vae and not files.vae and not (vae.path.parent / "model_index.json").is_file()
    paths = [expert.file.path for expert in task.components.experts.values() if expert.file]
    problems = (
        (not request.checkpoint and not task.variant.folder,
         f'It cannot read the default files. Set "checkpoint" to "{official}" or to a copy of that folder; a GGUF '
         'or 16-bit transformer that you have can stay in "files".'),
        (request.checkpoint and is_other_layout,
         f'It reads only diffusers folders. Set "checkpoint" to "{official}" or to a copy of that folder.'),
        (len(set(paths)) < len(paths), 'It takes a transformer for each expert. Name both in "files".'),
        (files.text_encoder or files.vae,
         'It takes the text encoder and the VAE from the checkpoint. Leave out "files.text_encoder" and "files.vae".'),
        (any(weight.scale or weight.nf4 for expert in single for weight in expert.weights.values()),
         'It drops the scales of an FP8, int8 or NF4 file. Name a GGUF or 16-bit transformer in "files".'),
        (request.loras or request.lightning_loras,
         'It reads only some kinds of LoRA, and in part. Leave out "loras" and "lightning_loras".'),
        (request.sampler, 'It takes the checkpoint\'s scheduler. Leave out "sampler".'),
        (request.boundary in (0, 1), 'It loads both experts. Set "boundary" between 0 and 1, or leave it out.'),
    )  # fmt: skip
    refuse_any(problems)


def load(task: WanTask, dtype: "torch.dtype") -> Any:
    """The pipeline, as diffusers' own loaders read it."""
    import diffusers
    import torch

    from backends.adapters.components.reference_vae import ReferenceVae

    folder = given(task.components.vae.file).path.parent
    parts = {"vae": ReferenceVae.from_pretrained(folder / "vae", dtype=torch.float32)}  # As diffusers' manual advises.
    for name, expert in task.components.experts.items():
        if path := getattr(task.request.files, name):
            is_gguf = any(weight.data.type in GGML_TYPES for weight in expert.weights.values())
            parts[name] = _single_transformer(path, folder / name, dtype, is_gguf)
    kind = diffusers.WanImageToVideoPipeline if task.request.image else diffusers.WanPipeline
    pipeline = kind.from_pretrained(folder, **parts, dtype=dtype, use_safetensors=True)
    if task.request.boundary is not None:
        pipeline.register_to_config(boundary_ratio=task.request.boundary)
    return pipeline


def _single_transformer(path: Path, config: Path, dtype: "torch.dtype", is_gguf: bool) -> Any:
    from diffusers import GGUFQuantizationConfig, WanTransformer3DModel

    if path.is_dir():
        return WanTransformer3DModel.from_pretrained(path, dtype=dtype, use_safetensors=True)
    quantization = GGUFQuantizationConfig(compute_dtype=dtype) if is_gguf else None
    return WanTransformer3DModel.from_single_file(
        str(path), config=str(config), quantization_config=quantization, torch_dtype=dtype
    )


def generate(task: WanTask, pipeline: Any) -> ReferenceResult:
    """The reference pipeline's frames and latents."""
    fields = dict(task.request)
    pictures = {name: open_image(fields[name]) for name in ("image", "last_image") if fields[name]}
    [video] = pipeline(**call_arguments(fields, guidance_2="guidance_scale_2"), **pictures, output_type="np").frames
    return ReferenceResult(as_frames(video), pipeline.vae.last_latents())
