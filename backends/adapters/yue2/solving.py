"""A song's latents on their way from noise, one chunk after another, saved as they go."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from backends.adapters.yue2.acoustics import load_field, midpoint_times
from backends.adapters.yue2.weights import Model
from backends.engine.decoding.cache import KeyValueCache
from backends.engine.planning.demand import chunks
from backends.engine.runtime import Phase
from backends.engine.sampling import solver
from backends.engine.sampling.saver import Saver
from backends.engine.savepoint import load_tensors, save_state
from backends.errors import DeadEnd


@dataclass(frozen=True)
class Chunk:
    """Frames that are solved together, and their steps that are still to do, counted over the whole song."""

    frames: slice
    steps: range


class Solution:
    """The frames of an earlier take are solved along with the new ones, but held to their old latents.

    So the new frames see them at every noise level, and the decoder meets no seam.
    """

    def __init__(self, frames: int, kept: Tensor, chunk_frames: int, steps: int, seed: int, savepoint: Path) -> None:
        """`kept` is the first frames' latents, [frames, channels], and may be empty."""
        noise = torch.randn(frames, kept.shape[1], generator=torch.Generator("cpu").manual_seed(seed))
        self._kept = kept
        self._held_velocity = noise[: len(kept)] - kept
        self._steps = steps
        self._savepoint = savepoint
        self._parts = [part for part in chunks(0, frames, chunk_frames) if part.stop > len(kept)]
        self.total_steps = steps * len(self._parts)
        saved = load_tensors(savepoint)
        self._latents = saved["latents"].clone() if saved else noise
        self.resumed_after = int(saved["done"]) if saved else 0

    def chunks(self) -> Iterator[Chunk]:
        """Those that are not solved yet."""
        for number, part in enumerate(self._parts):
            if left := range(max(self.resumed_after, number * self._steps), (number + 1) * self._steps):
                yield Chunk(part, left)

    def solve(self, phase: Phase, model: Model, chunk: Chunk, cache: KeyValueCache, prompt_tokens: int) -> None:
        """`cache` holds the prompt, the chunk's codes and the end token."""

        def report(fraction: float) -> None:
            phase.report((step + fraction) / self.total_steps, f"step {step + 1} of {self.total_steps}")

        latents = self._latents
        frames = len(latents[chunk.frames])
        with (
            load_field(phase, model, cache, prompt_tokens + frames + 1, frames, midpoint_times(self._steps)) as field,
            Saver(solver.SAVE_EVERY_SECONDS) as saver,
        ):
            state = latents[chunk.frames].to(phase.device.torch)
            held = self._held_velocity[chunk.frames].to(phase.device.torch)
            for step in chunk.steps:
                state = field.midpoint_step(state, step % self._steps, report, held)
                latents[chunk.frames] = state
                if not latents[chunk.frames].isfinite().all():
                    raise DeadEnd(
                        f"Solver step {step + 1} gave NaN. Try --dtype bfloat16, or download the model again."
                    )
                saved = {"latents": latents.clone(), "done": torch.tensor(step + 1)}
                saver.offer(partial(save_state, self._savepoint, saved))

    def result(self) -> Tensor:
        """[frames, channels], once every chunk is solved. The kept frames are exactly what they were."""
        self._latents[: len(self._kept)] = self._kept
        return self._latents
