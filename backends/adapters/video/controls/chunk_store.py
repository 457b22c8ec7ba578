"""A job's finished chunks on disk: their latents, and their frames as raw RGB."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from backends.adapters.request import given
from backends.adapters.video.controls.clip import ControlledClip
from backends.adapters.video.controls.reference import joined_latents
from backends.engine.savepoint import load_tensors, save_tensors
from backends.errors import PlanOutdated
from backends.files import replacing
from backends.media.video import Frame


class ChunkStore:
    def __init__(self, controls: ControlledClip, folder: Path) -> None:
        self._controls = controls
        self._folder = folder
        self._overlap = given(controls.request.overlap)
        self.count = len(controls.starts)

    def finished(self) -> int:
        """How many chunks, from the first on, are stored."""
        return next((index for index in range(self.count) if not self._frames_path(index).exists()), self.count)

    def length_of(self, index: int) -> int:
        """A chunk's frames, without the padding of a short one."""
        return min(self._controls.chunk.frames, self._controls.frames - self._controls.starts[index])

    def save_latents(self, index: int, latents: Tensor) -> None:
        """Before its frames, which mark a chunk as finished."""
        save_tensors(self._folder / f"{index}.safetensors", {"latents": latents})

    def save_frames(self, index: int, frames: Iterable[Frame]) -> None:
        """Marks the chunk as finished."""
        with replacing(self._frames_path(index)) as partial, partial.open("wb") as file:
            for frame in frames:
                file.write(np.ascontiguousarray(frame).data)

    def latents_of(self, index: int) -> Tensor:
        """[channels, frames, rows, columns]."""
        if saved := load_tensors(self._folder / f"{index}.safetensors"):
            return saved["latents"]
        raise self._damaged(index)

    def latents(self) -> dict[str, Tensor]:
        """Of the whole video."""
        chunks = [self.latents_of(index)[None] for index in range(self.count)]
        return {"latents": joined_latents(self._controls, chunks)}

    def frames(self) -> Iterator[Frame]:
        """The whole video. Frames that two chunks share come from the earlier, or fade into the later."""
        waiting: deque[Frame] = deque()
        for index in range(self.count):
            for offset, frame in enumerate(self._stored(index)):
                if not index or offset >= self._overlap:
                    waiting.append(frame)
                elif self._controls.request.crossfade:
                    share = (offset + 1) / (self._overlap + 1)
                    waiting[offset] = (waiting[offset] * (1 - share) + frame * share).round().astype(np.uint8)
                if len(waiting) > self._overlap:
                    yield waiting.popleft()
        yield from waiting

    def _frames_path(self, index: int) -> Path:
        return self._folder / f"{index}.rgb"

    def _stored(self, index: int) -> Iterator[Frame]:
        chunk = self._controls.chunk
        with self._frames_path(index).open("rb") as file:
            for _ in range(self.length_of(index)):
                frame = np.empty((chunk.height, chunk.width, 3), np.uint8)
                if file.readinto(frame.data) < frame.nbytes:
                    break
                yield frame
            else:
                return
        raise self._damaged(index)

    def _damaged(self, index: int) -> PlanOutdated:
        self._frames_path(index).unlink(missing_ok=True)
        return PlanOutdated(f"The saved chunk {index + 1} was damaged and has been removed. Run the job again.")
