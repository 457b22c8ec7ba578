"""What each phase of a Wan job does. `task.py` lists them."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backends.adapters.contract import Output
from backends.adapters.request import given
from backends.adapters.steps import StepRun
from backends.adapters.video.held import HeldFrames
from backends.adapters.video.preview import preview
from backends.adapters.wan.config import TEXT_TOKENS
from backends.adapters.wan.job import WanJob
from backends.adapters.wan.text_encoder import encode_prompts
from backends.adapters.wan.tokenizer import END_OF_TEXT, clean, load_tokenizer
from backends.adapters.wan.transformer import Conditions, load_transformer
from backends.engine.prompt_cache import read_prompts
from backends.engine.runtime import Phase
from backends.engine.sampling.solver import Solver
from backends.engine.vae import codec
from backends.engine.weights.stored import Weight
from backends.errors import BadInput
from backends.media.images import load_image


class Pipeline:
    """Latents are [channels, frames, rows, columns], on the host."""

    def __init__(self, job: WanJob, step: StepRun) -> None:
        self._job = job
        self._step = step
        self._run = step.run
        self._notices: list[str] = []
        self._blocks: dict[str, dict[str, Weight]] = {}
        self._prompts: list[Tensor] = []
        self._held = HeldFrames(None)
        """The 5B's given frames."""
        self._condition: Tensor | None = None
        """A14B's further input channels."""

    def quantize(self) -> None:
        """Makes or finds each expert's blocks under the plan's quantization."""
        self._blocks = self._run.quantized(self._job.block_weights())

    def read_prompts(self) -> None:
        """Embeds the prompts that are not cached."""
        entries = read_prompts(self._run, self._job.prompts(), self._job.prompt_path, self._embed)
        self._prompts = [entry["embedding"] for entry in entries]
        self._notices += [
            f"The {name} has {int(entry['tokens'])} tokens; Wan reads only the first {TEXT_TOKENS}."
            for name, entry in zip(("prompt", "negative prompt"), entries, strict=False)
            if entry["tokens"] > TEXT_TOKENS
        ]

    def encode(self) -> None:
        """Makes the 5B's first latent frame, or A14B's mask of the given frames stacked on their latents."""
        request = self._job.request
        vae = self._job.components.vae
        frames = [self._pixels(given(request.image))]
        frames += [torch.zeros_like(frames[0])] * (self._job.condition_frames - 1)
        if request.last_image:
            frames[-1] = self._pixels(request.last_image)
        with self._run.phase("encode") as phase:
            latents = codec.encode(phase, vae.config, vae.weights, frames, len(frames))
        if not self._job.variant.needs_image:
            self._held = HeldFrames(latents)
            return
        mask = torch.zeros(vae.config.time_stride, *latents.shape[1:])  # A channel for each frame of a latent frame.
        mask[:, 0] = 1
        if request.last_image:
            mask[-1, -1] = 1
        self._condition = torch.cat([mask, latents])

    def denoise(self, expert: str) -> None:
        """Takes what is left of the expert's steps."""
        job = self._job
        solver = self._solver
        steps = job.steps_of_experts[expert]
        if not steps or solver.done >= steps.stop:
            return
        conditions = Conditions(
            job.request.clip.latent_shape(job.variant.vae)[1:],
            solver.schedule.timesteps[steps.start : steps.stop],
            self._prompts[: max(job.passes.of_steps[steps.start : steps.stop])],
            self._held.count,
        )
        config = job.components.experts[expert].config
        weights = job.components.experts[expert].weights | self._blocks[expert]
        with (
            self._run.phase(job.phase_of(expert)) as phase,
            load_transformer(phase, config, weights, conditions) as model,
        ):

            def predict(latents: Tensor, *how: Any) -> list[Tensor]:
                return model.predict(
                    latents if self._condition is None else torch.cat([latents, self._condition]), *how
                )

            solver.advance(
                phase, steps, self._held.holding(predict, self._noise()), job.guidance_of(expert), self._show
            )

    def decode(self) -> Output:
        """Writes each frame as it comes."""
        vae = self._job.components.vae
        latents = self._held.put_into(self._solver.latents)
        with self._run.phase("decode") as phase:
            frames = codec.to_pixels(codec.decode(phase, vae.config, vae.weights, latents), phase.device)
            files = self._step.sink.write(frames)
        return Output(files, lambda: {"latents": latents[None]}, self._notices, self._job.passes.facts())

    @cached_property
    def _solver(self) -> Solver:
        solver = Solver(self._job.schedule, self._noise(), self._job.passes)
        self._notices += solver.keep_in(self._step.scratch)
        return solver

    def _noise(self) -> Tensor:
        request = self._job.request
        generator = torch.Generator("cpu").manual_seed(given(request.seed))
        return torch.randn(request.clip.latent_shape(self._job.variant.vae), generator=generator)

    def _show(self, estimate: Tensor) -> None:
        self._run.listener.preview(preview(estimate))

    def _pixels(self, path: Path) -> Tensor:
        request = self._job.request
        picture = load_image(path, (request.clip.width, request.clip.height), crop=request.recipe != "diffusers")
        return torch.from_numpy(np.array(picture)) / 255 * 2 - 1

    def _embed(self, phase: Phase, prompts: list[str]) -> list[dict[str, Tensor]]:
        text = self._job.components.text_encoder
        tokenize = load_tokenizer(self._job.components.tokenizer, given(text.file))
        ids = [tokenize(clean(prompt)) for prompt in prompts]
        if any(token >= text.config.vocabulary for tokens in ids for token in tokens):
            raise BadInput(f"The tokenizer has more tokens than {given(text.file).path}. Use files of one model.")
        cut = [[*tokens[: TEXT_TOKENS - 1], END_OF_TEXT] for tokens in ids]
        embeddings = zip(ids, encode_prompts(phase, text.config, text.weights, cut), strict=True)
        return [{"embedding": embedding, "tokens": torch.tensor(len(tokens) + 1)} for tokens, embedding in embeddings]
