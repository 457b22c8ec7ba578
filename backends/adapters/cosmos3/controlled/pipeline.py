"""The phases of a chunk that need Cosmos 3's own networks."""

import torch
from torch import Tensor

from backends.adapters.cosmos3.conditions import Conditions, StateLayout
from backends.adapters.cosmos3.controlled.job import ControlledCosmosJob
from backends.adapters.cosmos3.towers import Towers
from backends.adapters.request import given
from backends.adapters.steps import StepRun
from backends.adapters.video.controls.frames import stored_frames
from backends.adapters.video.controls.pipeline import ControlledPipeline
from backends.adapters.video.held import HeldFrames
from backends.adapters.video.windows import padded_chunk
from backends.engine.sampling.solver import Solver


class Pipeline(ControlledPipeline):
    def __init__(self, job: ControlledCosmosJob, step: StepRun) -> None:
        super().__init__(job, step)
        self._cosmos = job
        self._towers = Towers(job, step.run)
        self._encoded: list[Tensor] = []
        self._held = HeldFrames(None)

    def quantize(self) -> None:
        """Gets the generation tower's weights under the plan's quantization."""
        if self.has_chunks_left:
            self._towers.quantize()

    def read_prompts(self) -> None:
        """From the cache, or through the text tower."""
        if self.has_chunks_left:
            self._towers.read_prompts()

    def begin_chunk(self) -> Solver:
        """Draws the chunk's noise."""
        job = self._cosmos
        return Solver(job.schedule, torch.randn(job.sequence.latent_shape, generator=self.generator), job.prompt_passes)

    def encode(self) -> None:
        """The chunk's controls, and the frames that it shares with the one before."""
        if self.is_denoised:
            return
        controls = self.controls
        picks = padded_chunk(controls.starts[self.index], controls.frames, controls.chunk.frames, mirrors=True)
        self._encoded = [
            self.encode_frames(stored_frames(signal, picks), len(picks), number)
            for number, signal in enumerate(controls.signals.controls.values())
        ]
        self._held = HeldFrames(self.encode_given(self.carried))

    def denoise(self) -> None:
        """Takes the solver through the chunk's remaining steps."""
        if self.is_denoised:
            return
        job = self._cosmos
        conditions = Conditions(
            job.sequence,
            StateLayout(job.sequence.latent_shape),
            self._held.count,
            given(job.request.fps),
            self.solver.schedule.timesteps,
            self._towers.texts,
            self._encoded,
        )
        with self.run.phase("denoise", self.index, self.chunks.count) as phase:
            self._towers.denoise(phase, self.solver, conditions, self._held, self.show)
