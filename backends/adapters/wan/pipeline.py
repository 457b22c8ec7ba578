"""A Wan job from top to bottom: quantize, read the prompt, encode the images, denoise, decode."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backends.adapters.contract import Output
from backends.adapters.request import given
from backends.adapters.video.preview import preview
from backends.adapters.wan.config import TEXT_TOKENS
from backends.adapters.wan.task import WanTask
from backends.adapters.wan.text_encoder import encode_prompts
from backends.adapters.wan.tokenizer import END_OF_TEXT, clean, load_tokenizer
from backends.adapters.wan.transformer import Conditions, load_transformer
from backends.engine.prompt_cache import read_prompts
from backends.engine.runtime import Phase, Run
from backends.engine.sampling.solver import Solver
from backends.engine.vae import codec
from backends.engine.weights.stored import Weights
from backends.errors import BadInput
from backends.media.images import load_image
from backends.media.video import write_frames


def generate(task: WanTask, run: Run, out: Path, scratch: Path) -> Output:
    request, found = task.request, task.components
    blocks = run.quantized({name: task.block_weights(name) for name in found.experts})
    prompts, notices = _embed_prompts(task, run)
    images = _encode_images(task, run) if request.image else None

    generator = torch.Generator("cpu").manual_seed(given(request.seed))
    noise = torch.randn(task.request.clip.latent_shape(task.variant.vae), generator=generator)
    solver = Solver(task.schedule, noise, task.passes)
    notices += solver.keep_in(scratch)
    for name, steps in zip(found.experts, task.schedule.steps_of_experts(found.boundary), strict=True):
        if steps and solver.done < steps.stop:
            _denoise(task, run, name, found.experts[name].weights | blocks[name], solver, steps, prompts, images)
    latents = solver.latents if task.variant.needs_image else _model_input(task, solver.latents, images)

    with run.phase("decode") as phase:
        frames = codec.to_pixels(codec.decode(phase, found.vae.config, found.vae.weights, latents), phase.device)
        path = write_frames(frames, out, request.video_format, given(request.fps), comment=request.tag)
    return Output([path], lambda: {"latents": latents[None]}, notices, task.passes.facts())


def _embed_prompts(task: WanTask, run: Run) -> tuple[list[Tensor], list[str]]:
    text = task.components.text_encoder

    def embed(phase: Phase, prompts: list[str]) -> list[dict[str, Tensor]]:
        tokenize = load_tokenizer(task.components.tokenizer, given(text.file))
        ids = [tokenize(clean(prompt)) for prompt in prompts]
        if any(token >= text.config.vocabulary for tokens in ids for token in tokens):
            raise BadInput(f"The tokenizer has more tokens than {given(text.file).path}. Use files of one model.")
        cut = [[*tokens[: TEXT_TOKENS - 1], END_OF_TEXT] for tokens in ids]
        embeddings = zip(ids, encode_prompts(phase, text.config, text.weights, cut), strict=True)
        return [{"embedding": embedding, "tokens": torch.tensor(len(tokens) + 1)} for tokens, embedding in embeddings]

    entries = read_prompts(run, task.prompts(), task.prompt_path, embed)
    notices = [
        f"The {name} has {int(entry['tokens'])} tokens; Wan reads only the first {TEXT_TOKENS}."
        for name, entry in zip(("prompt", "negative prompt"), entries, strict=False)
        if entry["tokens"] > TEXT_TOKENS
    ]
    return [entry["embedding"] for entry in entries], notices


def _encode_images(task: WanTask, run: Run) -> Tensor:
    """The 5B's first latent frame, or A14B's mask of the given frames stacked on their latents."""
    request, clip, vae = task.request, task.request.clip, task.components.vae

    def pixels(path: Path) -> Tensor:
        picture = load_image(path, (clip.width, clip.height), crop=request.recipe != "diffusers")
        return torch.from_numpy(np.array(picture)) / 255 * 2 - 1

    frames = [pixels(given(request.image))]
    frames += [torch.zeros_like(frames[0])] * (task.condition_frames - 1)
    if request.last_image:
        frames[-1] = pixels(request.last_image)
    with run.phase("encode") as phase:
        latents = codec.encode(phase, vae.config, vae.weights, frames, len(frames))
    if not task.variant.needs_image:
        return latents
    mask = torch.zeros(vae.config.time_stride, *latents.shape[1:])  # A channel for each frame of a latent frame.
    mask[:, 0] = 1
    if request.last_image:
        mask[-1, -1] = 1
    return torch.cat([mask, latents])


def _model_input(task: WanTask, latents: Tensor, images: Tensor | None) -> Tensor:
    if images is None:
        return latents
    return torch.cat([latents, images]) if task.variant.needs_image else torch.cat([images, latents[:, 1:]], dim=1)


def _denoise(
    task: WanTask, run: Run, expert: str, weights: Weights, solver: Solver, steps: range, prompts: list[Tensor],
    images: Tensor | None,
) -> None:  # fmt: skip
    guidance = task.guidance_of(expert)
    conditions = Conditions(
        grid=task.request.clip.latent_shape(task.variant.vae)[1:],
        timesteps=solver.schedule.timesteps[steps.start : steps.stop],
        prompts=prompts[: max(task.passes.of_steps[steps.start : steps.stop])],
        first_frame_is_clean=images is not None and not task.variant.needs_image,
    )
    config = task.components.experts[expert].config
    with run.phase(task.phase_of(expert)) as phase, load_transformer(phase, config, weights, conditions) as model:

        def predict(latents: Tensor, *how: Any) -> list[Tensor]:
            return model.predict(_model_input(task, latents, images), *how)

        solver.advance(phase, steps, predict, guidance, lambda estimate: run.listener.preview(preview(estimate)))
