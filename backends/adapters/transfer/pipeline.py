"""The phases of a Transfer job that need its own networks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.request import given
from backends.adapters.steps import StepRun
from backends.adapters.transfer.config import PATCH
from backends.adapters.transfer.distilled_sampler import DistilledSolver, distilled_times
from backends.adapters.transfer.job import TransferJob
from backends.adapters.transfer.text_encoder import embed_prompts
from backends.adapters.transfer.transformer import EPS, Conditions, Context, load_network, project_contexts
from backends.adapters.video.controls.frames import source_frames, stored_frames
from backends.adapters.video.controls.pipeline import ControlledPipeline
from backends.adapters.video.held import HeldFrames
from backends.adapters.video.windows import padded_chunk
from backends.engine.prompt_cache import read_prompts
from backends.engine.runtime import Phase
from backends.engine.sampling.schedule import TRAIN_STEPS
from backends.engine.sampling.solver import Solver
from backends.errors import JobFailed
from backends.media.framing import resize
from backends.media.images import open_image
from backends.media.video import Frame

REFERENCE_GIVEN_TIME = 0.1
"""diffusers tells the model that the given frames are nearly clean. NVIDIA's code gives them the others' time."""
REFERENCE_QK_EPS = 1e-5
"""diffusers' epsilon for the norms of queries and keys. The model was trained with that of its other norms."""


class Pipeline(ControlledPipeline):
    def __init__(self, job: TransferJob, step: StepRun) -> None:
        super().__init__(job, step)
        self._transfer = job
        self._is_reference = job.request.recipe == "diffusers"
        self._shape = job.controls.chunk.latent_shape(job.vae.config)
        self._grid = job.controls.chunk.token_grid(job.vae.config, PATCH)
        self._nets = job.nets
        self._styles: Sequence[Tensor] = ()
        self._prompts: Sequence[Tensor] = ()
        self._contexts: Mapping[str, Context] = {}

    def read_style(self) -> None:
        """The style picture's features for the prompt's branch, and a mid-grey picture's for the negative one."""
        job = self._transfer
        if not (job.request.has_style and self.has_chunks_left):
            return
        from backends.adapters.video.controls import estimators  # Importing transformers' models takes seconds.

        config = self._nets.config
        with self.run.phase("style") as phase:
            self._styles = estimators.style_features(
                phase, given(job.style_encoder), self._style_picture(), config.img_context_num_tokens
            )
        if self._styles[0].shape[1] != config.img_context_dim_in:
            raise JobFailed(f'{job.style_encoder} was not made for this transformer. Correct "estimators.style".')

    def quantize(self) -> None:
        """Gets the blocks' weights under the plan's quantization."""
        if self.has_chunks_left:
            self._nets = self._nets.replacing(self.run.quantized(self._nets.quantizable()))

    def read_prompts(self) -> None:
        """From the cache, or through the text encoder."""
        job = self._transfer
        text = job.components.text_encoder

        def compute(phase: Phase, prompts: list[list[int]]) -> list[dict[str, Tensor]]:
            return [{"embedding": each} for each in embed_prompts(phase, text.config, text.weights, prompts)]

        if self.has_chunks_left:
            entries = read_prompts(
                self.run, job.token_ids, lambda ids: job.text_path(ids, self.run.plan.dtype), compute
            )
            self._prompts = [entry["embedding"] for entry in entries]

    def begin_chunk(self) -> Solver:
        """Draws as diffusers does: the start, then the posterior's noise for the given frames and for each control."""
        job = self._transfer
        self._noise = torch.randn(self._shape, generator=self.generator)
        self._posterior: list[Tensor | None] = [
            torch.randn(self._shape, generator=self.generator) if self._is_reference else None
            for _ in range(1 + len(self.controls.signals.controls))
        ]
        solver_type = DistilledSolver if job.request.is_distilled else Solver
        return solver_type(job.schedule, self._noise, job.passes)

    def encode(self) -> None:
        """NVIDIA's code drops a control that shows nothing. The distilled model gets zeros for it."""
        if self.is_denoised:
            return
        controls = self.controls
        start = controls.starts[self.index]
        picks = padded_chunk(start, controls.frames, controls.chunk.frames, mirrors=not self._is_reference)
        encoded = {}
        for number, (name, signal) in enumerate(controls.signals.controls.items()):
            if self._is_reference or any(frame.any() for frame in stored_frames(signal, picks)):
                frames = stored_frames(signal, picks)
                encoded[name] = self.encode_frames(frames, len(picks), number, self._posterior[1 + number])
            elif self._transfer.request.is_distilled:
                encoded[name] = torch.zeros(self._shape)
        self._held = HeldFrames(self.encode_given(self.carried, self._posterior[0]))
        strengths = self._strengths(encoded, picks)
        qk_eps = REFERENCE_QK_EPS if self._is_reference else EPS
        self._conditions = Conditions(self._grid, self._held.count, self._times(), encoded, strengths, qk_eps)

    def denoise(self) -> None:
        """Guidance is `cond + g * (cond - uncond)`, which is one more than the solver's."""
        if self.is_denoised:
            return
        request = self._transfer.request
        steps = range(len(self.solver.schedule.timesteps))
        with self.run.phase("denoise", self.index, self.chunks.count) as phase:
            if not self._contexts:
                self._contexts = project_contexts(phase, self._nets, self._prompts, self._styles)
                self._prompts = ()
            with load_network(phase, self._nets, self._contexts, self._conditions, request.has_style) as network:
                predict = self._held.holding(network.predict, self._noise)
                self.solver.advance(phase, steps, predict, 1 + given(request.guidance), self.show)

    def _style_picture(self) -> Frame:
        """At the working size, as in NVIDIA's code: SigLIP's grid of patches follows the proportions."""
        request = self._transfer.request
        if request.style_frame is not None:
            track = replace(self.controls.source, picks=(request.style_frame,))
            return next(source_frames(request, track, normalized=False))
        chunk = self.controls.chunk
        return resize(np.array(open_image(given(request.style_image))), (chunk.width, chunk.height), "lanczos")

    def _times(self) -> list[tuple[float, float]]:
        schedule = self.solver.schedule
        if self._transfer.request.is_distilled:
            return distilled_times(schedule)
        if self._is_reference:
            return [(REFERENCE_GIVEN_TIME, sigma) for sigma in schedule.sigmas[:-1]]
        return [(timestep / TRAIN_STEPS, timestep / TRAIN_STEPS) for timestep in schedule.timesteps]

    def _strengths(self, names: Iterable[str], picks: Sequence[int]) -> dict[str, Tensor]:
        """As in NVIDIA's code, weights are scaled to sum to at most 1 only if there is a mask."""
        masks = self.controls.signals.masks
        weights = {name: control.weight for name, control in self._transfer.request.used_controls.items()}
        strengths = {}
        for name in names:
            if name in masks:
                strengths[name] = _token_mask(stored_frames(masks[name], picks), self._grid) * weights[name]
            else:
                strengths[name] = torch.full((math.prod(self._grid),), weights[name])
        if not strengths.keys() & masks.keys():
            return strengths
        total = torch.stack(list(strengths.values())).sum(dim=0).clamp_min(1)
        return {name: strength / total for name, strength in strengths.items()}


def _token_mask(frames: Iterable[Frame], grid: tuple[int, int, int]) -> Tensor:
    """[tokens]. Trilinear, with the first frame on its own, as it is in the latents."""
    greys = (torch.from_numpy(frame).float().mean(2)[None, None] for frame in frames)
    small = torch.cat([F.interpolate(grey, grid[1:], mode="bilinear") for grey in greys])  # [frames, 1, rows, columns]
    if grid[0] == 1:
        return small.flatten() / 255
    rest = F.interpolate(small[None, None, 1:, 0], (grid[0] - 1, *grid[1:]), mode="trilinear")
    return torch.cat([small[0].flatten(), rest.flatten()]) / 255
