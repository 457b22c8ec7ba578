"""Makes a controlled video chunk by chunk. Each goes to disk when it is done, and its last frames open the next."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from backends.adapters.components import guardrail
from backends.adapters.contract import Output
from backends.adapters.request import given
from backends.adapters.steps import StepRun
from backends.adapters.video.controls import preparation
from backends.adapters.video.controls.chunk_store import ChunkStore
from backends.adapters.video.controls.frame_map import frame_map
from backends.adapters.video.controls.job import ControlledJob
from backends.adapters.video.controls.outputs import export_signals, write_result
from backends.adapters.video.preview import preview
from backends.engine.sampling.solver import Solver
from backends.engine.vae import codec
from backends.media.spool import Spool
from backends.media.video import Frame


class ControlledPipeline(ABC):
    """A method for each phase. A family adds how a chunk is begun, encoded and denoised."""

    solver: Solver
    """Of the chunk in hand."""

    def __init__(self, job: ControlledJob, step: StepRun) -> None:
        self._job = job
        self._step = step
        self.run = step.run
        self.controls = job.controls
        self.chunks = ChunkStore(job.controls, step.scratch)
        self.generator = torch.Generator("cpu").manual_seed(job.controls.request.seed or 0)
        self.index = 0
        self.carried: Sequence[Tensor] = []
        """The last frames of the chunk before, unrounded."""
        self._unchecked: Spool | None = None
        self._notices: list[str] = []

    @abstractmethod
    def quantize(self) -> None:
        """Gets the denoiser's weights under the plan's quantization."""

    @abstractmethod
    def read_prompts(self) -> None:
        """From the cache, or through the text model."""

    @abstractmethod
    def begin_chunk(self) -> Solver:
        """Draws the next chunk's noise. It is called for finished chunks too, so that the generator keeps step."""

    @abstractmethod
    def encode(self) -> None:
        """The chunk's controls and its carried frames, unless it `is_denoised`."""

    @abstractmethod
    def denoise(self) -> None:
        """Takes the solver through its remaining steps."""

    @property
    def has_chunks_left(self) -> bool:
        return self.chunks.finished() < self.chunks.count

    @property
    def is_denoised(self) -> bool:
        """Whether an interrupted run took all of this chunk's steps."""
        return self.solver.done == len(self.solver.schedule.timesteps)

    def check_text(self) -> None:
        """The guardrail reads the prompt."""
        with self.run.phase("check_text") as phase:
            guardrail.check_text(self._job.checked_text, self._job.guardrail_double, phase.report)

    def make_controls(self) -> None:
        """Those that need no estimator."""
        self._notices += preparation.make_plain(self.controls, self.run)

    def estimate_depth(self) -> None:
        """Unless the depth control is supplied or cached."""
        preparation.estimate_depth(self.controls, self.run)

    def detect(self) -> None:
        """Finds the objects of the seg control and of masks."""
        preparation.detect_objects(self.controls, self.run)

    def track(self) -> None:
        """Follows them through the clip."""
        self._notices += preparation.track_objects(self.controls, self.run)

    def each_chunk(self) -> Iterator[int]:
        """Goes on after the last finished chunk."""
        first = self.chunks.finished()
        if first:
            self._notices.append(f"Resumed after chunk {first} of {self.chunks.count}.")
        if first == self.chunks.count:
            return
        for index in range(self.chunks.count):
            self.index = index
            self.solver = self.begin_chunk()
            if index == first - 1 and self.controls.request.overlap:
                deque(self._decoded(self.chunks.latents_of(index)), maxlen=0)
            if index >= first:
                resumed = self.solver.keep_in(self._step.scratch / str(index))
                self._notices += [f"Chunk {index + 1}: {notice}" for notice in resumed]
                yield index
                self.solver.forget()

    def encode_frames(
        self, frames: Iterable[Tensor | Frame], count: int, number: int, noise: Tensor | None = None
    ) -> Tensor:
        """One of a chunk's clips: the controls by their `number`, and last of all the given frames."""
        vae = self._job.vae
        per_chunk = len(self.controls.signals.controls) + 1
        with self.run.phase("encode", self.index * per_chunk + number, self.chunks.count * per_chunk) as phase:
            return codec.encode(phase, vae.config, vae.weights, frames, count, noise)

    def encode_given(self, frames: Sequence[Tensor | Frame], noise: Tensor | None = None) -> Tensor | None:
        """The encoder is causal, so frames past the last whole latent frame would change nothing."""
        if not frames:
            return None
        whole = frames[: len(frames) - (len(frames) - 1) % self._job.vae.config.time_stride]
        return self.encode_frames(whole, len(whole), len(self.controls.signals.controls), noise)

    def show(self, estimate: Tensor) -> None:
        """Nothing is shown unchecked."""
        if not self._job.is_guarded:
            self.run.listener.preview(preview(estimate))

    def decode(self) -> None:
        """Stores the chunk, or holds its frames for the guardrail."""
        self.chunks.save_latents(self.index, self.solver.latents)
        frames = self._decoded(self.solver.latents)
        if self._job.is_guarded:
            self._unchecked = Spool(frames)
        else:
            self.chunks.save_frames(self.index, frames)

    def check_frames(self) -> None:
        """Stores what the guardrail passes."""
        before = self.controls.starts[self.index]
        with self.run.phase("check_frames", self.index, self.chunks.count) as phase:
            passed = guardrail.check_frames(given(self._unchecked), self._job.guardrail_double, phase.report, before)
            self.chunks.save_frames(self.index, passed)

    def write_controls(self) -> Output:
        """The end of a job that makes only controls."""
        with self.run.phase("finish") as phase:
            files = export_signals(self.controls, self._step.out, phase.report)
        return Output(files, dict, self._notices, self._facts())

    def write_result(self) -> Output:
        """Joins the chunks, and scores and writes the result."""
        step = self._step
        with self.run.phase("finish") as phase:
            files, structure = write_result(self.controls, self.chunks.frames(), step.sink, step.out, phase.report)
        count = self.chunks.count
        facts = {"chunks": count, "structure": structure, **self._job.passes.facts(count)}
        return Output(files, self.chunks.latents, self._notices, self._facts() | facts)

    def _facts(self) -> dict[str, Any]:
        return {"frames": self.controls.frames, "frame_map": frame_map(self.controls, self._job.delivered)}

    def _decoded(self, latents: Tensor) -> Iterator[Frame]:
        """The chunk's frames without their padding. On the way, its last ones become `carried`."""
        vae = self._job.vae
        count = self.chunks.length_of(self.index)
        first_carried = self.controls.chunk.frames - given(self.controls.request.overlap)
        carried: list[Tensor] = []

        def frames() -> Iterator[Tensor]:
            needed = latents[:, : 1 + -(-(count - 1) // vae.config.time_stride)]
            for offset, frame in enumerate(codec.decode(phase, vae.config, vae.weights, needed)):
                if offset >= first_carried:
                    carried.append(frame.to("cpu", copy=True))
                if offset < count:
                    yield frame

        with self.run.phase("decode", self.index, self.chunks.count) as phase:
            yield from codec.to_pixels(frames(), phase.device)
        self.carried = carried
