"""Makes a video chunk by chunk. Each goes to disk when it is finished, and opens the next with its last frames."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.components import guardrail
from backends.adapters.request import given
from backends.adapters.transfer.config import PATCH
from backends.adapters.transfer.controls import stored_frames
from backends.adapters.transfer.distilled_sampler import DistilledSolver, distilled_times
from backends.adapters.transfer.task import TransferTask
from backends.adapters.transfer.timeline import padded_chunk
from backends.adapters.transfer.transformer import Conditions, Context, load_network, project_contexts
from backends.adapters.transfer.weights import Nets
from backends.adapters.video.preview import preview
from backends.engine.runtime import Run
from backends.engine.sampling.schedule import TRAIN_STEPS
from backends.engine.sampling.solver import Predict, Solver
from backends.engine.savepoint import load_tensors, save_tensors
from backends.engine.vae import codec
from backends.errors import PlanOutdated
from backends.files import replacing
from backends.media.spool import Spool
from backends.media.video import Frame

STOCK_GIVEN_TIME = 0.1
"""diffusers tells the model that the given frames are nearly clean. NVIDIA's code gives them the others' time."""


class Chunks:
    def __init__(self, task: TransferTask, run: Run, scratch: Path) -> None:
        self._task, self._run, self._scratch = task, run, scratch
        request, self._vae = task.request, task.components.vae
        self._is_reference, self._overlap, self._count = (
            request.recipe == "diffusers",
            given(request.overlap),
            len(task.starts),
        )
        self._shape, self._grid = (
            task.clip.latent_shape(self._vae.config),
            task.clip.token_grid(self._vae.config, PATCH),
        )
        self._given_latents = -(-self._overlap // self._vae.config.time_stride)
        self._schedule, self._solver = task.schedule, DistilledSolver if request.is_distilled else Solver
        self._contexts: Mapping[str, Context] = {}

    def finished(self) -> int:
        return next((index for index in range(self._count) if not self._frames_path(index).exists()), self._count)

    def make(self, nets: Nets, prompts: list[Tensor], style: Tensor | None) -> list[str]:
        """Goes on after the last finished chunk. Empties `prompts` once they are projected. Returns notices."""
        generator, first, notices = (
            torch.Generator("cpu").manual_seed(given(self._task.request.seed)),
            self.finished(),
            [],
        )
        carried = self._decode(first - 1, self._latents(first - 1), is_kept=True) if first and self._overlap else []
        for index in range(self._count):
            # As stock draws them: the start, then the posterior's noise for the given frames and for each control.
            draws = 2 + len(self._task.signals.controls) if self._is_reference else 1
            noise, *posterior = (torch.randn(self._shape, generator=generator) for _ in range(draws))
            if index < first:
                continue
            solver = self._solver(self._schedule, noise, self._task.passes)
            notices += [f"Chunk {index + 1}: {notice}" for notice in solver.keep_in(self._scratch / str(index))]
            if solver.done < len(self._schedule.timesteps):
                start, conditions = self._encode(index, carried, posterior)
                with self._run.phase("denoise", index, self._count) as phase:
                    self._contexts = self._contexts or project_contexts(phase, nets, prompts, style)
                    prompts.clear()
                    with load_network(phase, nets, self._contexts, conditions, style is not None) as network:
                        predict = _holding_start(network.predict, start, noise)
                        steps, guidance = range(len(self._schedule.timesteps)), 1 + given(self._task.request.guidance)
                        solver.advance(phase, steps, predict, guidance, self._show)
                    del network, predict
            save_tensors(self._scratch / f"{index}.safetensors", {"latents": solver.latents})
            carried = self._decode(index, solver.latents)
            solver.forget()
        return notices

    def frames(self) -> Iterator[Frame]:
        """The whole video. Frames that two chunks share come from the earlier, or fade into the later."""
        waiting: deque[Frame] = deque()
        for index in range(self._count):
            for offset, frame in enumerate(self._stored(index)):
                if not index or offset >= self._overlap:
                    waiting.append(frame)
                elif self._task.request.crossfade:
                    share = (offset + 1) / (self._overlap + 1)
                    waiting[offset] = (waiting[offset] * (1 - share) + frame * share).round().astype(np.uint8)
                if len(waiting) > self._overlap:
                    yield waiting.popleft()
        yield from waiting

    def latents(self) -> dict[str, Tensor]:
        """As the stock pipeline joins them."""
        parts = [self._latents(index)[:, self._given_latents * (index > 0) :] for index in range(self._count)]
        return {
            "latents": torch.cat(parts, dim=1)[
                None, :, : (len(self._task.source.picks) - 1) // self._vae.config.time_stride + 1
            ]
        }

    def _show(self, estimate: Tensor) -> None:
        if not self._task.is_guarded:  # Nothing is shown unchecked.
            self._run.listener.preview(preview(estimate))

    def _encode(
        self, index: int, carried: Sequence[Tensor], posterior: Sequence[Tensor]
    ) -> tuple[Tensor | None, Conditions]:
        task, vae = self._task, self._vae
        picks = padded_chunk(
            task.starts[index], len(task.source.picks), task.clip.frames, mirrors=not self._is_reference
        )
        noises: Sequence[Tensor | None] = posterior or [None] * (1 + len(task.signals.controls))
        start, controls = None, {}
        for number, (name, signal) in enumerate(task.signals.controls.items()):
            # NVIDIA's code drops a control that shows nothing. The distilled model gets zeros for it.
            if self._is_reference or any(frame.any() for frame in stored_frames(signal, picks)):
                with self._run.phase("encode", index * len(noises) + number, self._count * len(noises)) as phase:
                    frames = stored_frames(signal, picks)
                    controls[name] = codec.encode(
                        phase, vae.config, vae.weights, frames, len(picks), noises[1 + number]
                    )
            elif task.request.is_distilled:
                controls[name] = torch.zeros(self._shape)
        if carried:  # The encoder is causal, so frames past the last whole latent frame would change nothing.
            whole = carried[: 1 + (self._given_latents - 1) * vae.config.time_stride]
            with self._run.phase("encode", (index + 1) * len(noises) - 1, self._count * len(noises)) as phase:
                start = codec.encode(phase, vae.config, vae.weights, whole, len(whole), noises[0])
        return start, Conditions(
            self._grid, self._given_latents * bool(carried), self._times(), controls, self._strengths(controls, picks)
        )

    def _times(self) -> list[tuple[float, float]]:
        if self._task.request.is_distilled:
            return distilled_times(self._schedule)
        if self._is_reference:
            return [(STOCK_GIVEN_TIME, sigma) for sigma in self._schedule.sigmas[:-1]]
        return [(timestep / TRAIN_STEPS,) * 2 for timestep in self._schedule.timesteps]

    def _strengths(self, names: Iterable[str], picks: Sequence[int]) -> dict[str, Tensor]:
        """As in NVIDIA's code, weights are scaled to sum to at most 1 only if there is a mask."""
        masks, controls, strengths = self._task.signals.masks, self._task.request.used_controls, {}
        for name in names:
            mask = (
                _token_mask(stored_frames(masks[name], picks), self._grid)
                if name in masks
                else torch.ones(math.prod(self._grid))
            )
            strengths[name] = mask * controls[name].weight
        total = torch.stack(list(strengths.values())).sum(dim=0).clamp_min(1) if strengths.keys() & masks.keys() else 1
        return {name: strength / total for name, strength in strengths.items()}

    def _decode(self, index: int, latents: Tensor, is_kept: bool = False) -> list[Tensor]:
        """Stores the chunk's checked frames unless it `is_kept` already, and returns its last ones unrounded."""
        task, carried = self._task, deque[Tensor](maxlen=self._overlap)
        count = min(task.clip.frames, len(task.source.picks) - task.starts[index])

        def decoded() -> Iterator[Tensor]:
            needed = latents[:, : self._latent_frames(count)]
            for offset, frame in enumerate(codec.decode(phase, self._vae.config, self._vae.weights, needed)):
                if offset >= task.clip.frames - self._overlap:
                    carried.append(frame.to("cpu", copy=True))
                if offset < count:
                    yield frame

        with self._run.phase("decode", index, self._count) as phase:
            pixels = codec.to_pixels(decoded(), phase.device)
            if task.is_guarded or is_kept:
                held = Spool(pixels)
            else:
                self._store(index, pixels)
        if task.is_guarded and not is_kept:
            with self._run.phase("check_frames", index, self._count) as phase:
                self._store(
                    index, guardrail.check_frames(held, task.guardrail_double, phase.report, task.starts[index])
                )
        return list(carried)

    def _latent_frames(self, frames: int) -> int:
        return 1 + -(-(frames - 1) // self._vae.config.time_stride)

    def _frames_path(self, index: int) -> Path:
        return self._scratch / f"{index}.rgb"

    def _store(self, index: int, frames: Iterable[Frame]) -> None:
        with replacing(self._frames_path(index)) as partial, partial.open("wb") as file:
            for frame in frames:
                file.write(np.ascontiguousarray(frame).data)

    def _stored(self, index: int) -> Iterator[Frame]:
        clip, path = self._task.clip, self._frames_path(index)
        with path.open("rb") as file:
            for _ in range(min(clip.frames, len(self._task.source.picks) - self._task.starts[index])):
                frame = np.empty((clip.height, clip.width, 3), np.uint8)
                if file.readinto(frame.data) < frame.nbytes:
                    break
                yield frame
            else:
                return
        raise self._damaged(index)

    def _latents(self, index: int) -> Tensor:
        if saved := load_tensors(self._scratch / f"{index}.safetensors"):
            return saved["latents"]
        raise self._damaged(index)

    def _damaged(self, index: int) -> PlanOutdated:
        self._frames_path(index).unlink(missing_ok=True)
        return PlanOutdated(f"The saved chunk {index + 1} was damaged and has been removed. Run the job again.")


def _holding_start(predict: Predict, start: Tensor | None, noise: Tensor) -> Predict:
    """The model sees the given frames clean, while the solver's own go straight from noise to them."""
    if start is None:
        return predict
    count = start.shape[1]

    def held(latents: Tensor, *how: Any) -> Sequence[Tensor]:
        velocities = predict(torch.cat([start, latents[:, count:]], dim=1), *how)
        for velocity in velocities:
            velocity[:, :count] = noise[:, :count] - start
        return velocities

    return held


def _token_mask(frames: Iterable[Frame], grid: tuple[int, int, int]) -> Tensor:
    """Trilinear, with the first frame on its own, as it is in the latents."""
    small = torch.cat(
        [
            F.interpolate(torch.from_numpy(frame).float().mean(2)[None, None], grid[1:], mode="bilinear")
            for frame in frames
        ]
    )
    rest = F.interpolate(small[None, None, 1:, 0], (grid[0] - 1, *grid[1:]), mode="trilinear")
    return torch.cat([small[0].flatten(), rest.flatten()]) / 255
