"""What each phase of a Wan job does. `task.py` lists them."""

import itertools
from collections.abc import Sequence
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
from backends.adapters.video.shots import ShotInputs
from backends.adapters.wan.config import TEXT_TOKENS
from backends.adapters.wan.job import WanJob
from backends.adapters.wan.text_encoder import encode_prompts
from backends.adapters.wan.tokenizer import END_OF_TEXT, clean, load_tokenizer
from backends.adapters.wan.transformer import Conditions, load_transformer
from backends.engine.prompt_cache import read_prompts
from backends.engine.runtime import Phase
from backends.engine.sampling.solver import Solver
from backends.engine.savepoint import load_tensors
from backends.engine.vae import codec
from backends.engine.weights.stored import Weight
from backends.errors import BadInput
from backends.media.images import load_image
from backends.media.video import Frame


class Pipeline:
    """Latents are [channels, frames, rows, columns], on the host."""

    def __init__(self, job: WanJob, step: StepRun, inputs: ShotInputs) -> None:
        self._job = job
        self._step = step
        self._inputs = inputs
        self._run = step.run
        self._notices: list[str] = []
        self._blocks: dict[str, dict[str, Weight]] = {}
        self._prompts: list[Tensor] = []
        self._held = HeldFrames(None)
        self._condition: Tensor | None = None
        """A14B's further input channels."""
        self._footage: Tensor | None = None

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
        """Makes the first latent frames that are held, or A14B's mask of the given frames stacked on their latents."""
        job = self._job
        variant = job.variant
        with self._run.phase("encode") as phase:
            if not variant.needs_image:
                self._held = HeldFrames(self._encoded(phase, self._opening()), are_seen_clean=variant.takes_image)
                return
            latents = self._svi_latents(phase) if job.is_svi else self._first_and_last_latents(phase)
        mask = torch.zeros(variant.vae.time_stride, *latents.shape[1:])  # A channel for each frame of a latent frame.
        mask[:, 0] = 1
        if job.request.last_image:
            mask[-1, -1] = 1
        self._condition = torch.cat([mask, latents])

    def encode_video(self) -> None:
        """Makes the latents of the footage that is restyled."""
        vae = self._job.components.vae
        frames = given(self._inputs.restyled)()
        with self._run.phase("encode_video") as phase:
            self._footage = codec.encode(phase, vae.config, vae.weights, frames, self._job.request.clip.frames)

    def denoise(self, expert: str) -> None:
        """Takes what is left of the expert's steps."""
        job = self._job
        solver = self._solver
        steps = job.steps_of_experts[expert]
        if solver.done >= steps.stop:
            return
        conditions = Conditions(
            job.request.clip.latent_shape(job.variant.vae)[1:],
            solver.schedule.timesteps[steps.start : steps.stop],
            self._prompts[: max(job.passes.of_steps[steps.start : steps.stop])],
            self._held.count if self._held.are_seen_clean else 0,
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
            if self._job.is_svi and self._inputs.carried:  # Its first frame shows the anchor, out of its time.
                frames = itertools.chain(self._inputs.carried[:1], itertools.islice(frames, 1, None))
            files = self._step.sink.write(frames)
        return Output(files, lambda: {"latents": latents[None]}, self._notices, self._job.passes.facts())

    @cached_property
    def _solver(self) -> Solver:
        job = self._job
        start = self._noise()
        if self._footage is not None:
            start = torch.lerp(self._held.put_into(self._footage), start, job.schedule.sigmas[0])
        solver = Solver(job.schedule, start, job.passes, given(job.request.seed))
        self._notices += solver.keep_in(self._step.scratch)
        return solver

    def _noise(self) -> Tensor:
        request = self._job.request
        generator = torch.Generator("cpu").manual_seed(given(request.seed))
        return torch.randn(request.clip.latent_shape(self._job.variant.vae), generator=generator)

    def _show(self, estimate: Tensor) -> None:
        self._run.listener.preview(preview(estimate))

    def _picture(self, path: Path) -> Frame:
        request = self._job.request
        return np.array(load_image(path, (request.clip.width, request.clip.height), request.recipe != "diffusers"))

    def _opening(self) -> Sequence[Frame]:
        """The frames that the clip starts with."""
        if image := self._job.request.image:
            return [self._picture(image)]
        return self._inputs.carried or [next(given(self._inputs.restyled)())]

    def _encoded(self, phase: Phase, frames: Sequence[Frame | Tensor]) -> Tensor:
        vae = self._job.components.vae
        scaled = [frame if isinstance(frame, Tensor) else torch.from_numpy(frame) / 255 * 2 - 1 for frame in frames]
        return codec.encode(phase, vae.config, vae.weights, scaled, len(scaled))

    def _first_and_last_latents(self, phase: Phase) -> Tensor:
        request = self._job.request
        [first] = self._opening()
        frames: list[Frame | Tensor] = [first, *[torch.zeros(first.shape)] * (request.clip.frames - 1)]
        if request.last_image:
            frames[-1] = self._picture(request.last_image)
        return self._encoded(phase, frames)

    def _svi_latents(self, phase: Phase) -> Tensor:
        """The scene's first picture, then the last latent frame of the clip before, then zeros."""
        inputs = self._inputs
        latents = torch.zeros(self._job.request.clip.latent_shape(self._job.variant.vae))
        latents[:, :1] = self._encoded(phase, [inputs.anchor()] if inputs.anchor else self._opening())
        if inputs.carried:
            saved = load_tensors(inputs.latents_file) if inputs.latents_file else None
            before = saved["latents"][0] if saved else None
            if before is None or len(before) != len(latents):  # It is footage, or came from another VAE.
                before = self._encoded(phase, inputs.carried)
            latents[:, 1] = before[:, -1]
        return latents

    def _embed(self, phase: Phase, prompts: list[str]) -> list[dict[str, Tensor]]:
        text = self._job.components.text_encoder
        tokenize = load_tokenizer(self._job.components.tokenizer, given(text.file))
        ids = [tokenize(clean(prompt)) for prompt in prompts]
        if any(token >= text.config.vocabulary for tokens in ids for token in tokens):
            raise BadInput(f"The tokenizer has more tokens than {given(text.file).path}. Use files of one model.")
        cut = [[*tokens[: TEXT_TOKENS - 1], END_OF_TEXT] for tokens in ids]
        embeddings = zip(ids, encode_prompts(phase, text.config, text.weights, cut), strict=True)
        return [{"embedding": embedding, "tokens": torch.tensor(len(tokens) + 1)} for tokens, embedding in embeddings]
