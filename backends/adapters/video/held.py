"""Frames that are given, and that the model continues from rather than makes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from backends.engine.sampling.solver import Predict


def _whole(state: Tensor) -> Tensor:
    return state


@dataclass(frozen=True)
class HeldFrames:
    latents: Tensor | None
    """[channels, frames, rows, columns]: the clip's first latent frames. None holds nothing."""
    video_of: Callable[[Tensor], Tensor] = _whole
    """A view of the video's latents, for a solver whose state holds more, such as sound."""
    are_seen_clean: bool = True
    """Off for a model that has one timestep for all frames. It then sees them as noisy as the rest."""

    @property
    def count(self) -> int:
        """In latent frames."""
        return 0 if self.latents is None else self.latents.shape[1]

    def put_into(self, state: Tensor) -> Tensor:
        """The solver's state with the held frames in their place. It is copied if that changes it."""
        if self.latents is None:
            return state
        state = state.clone()
        self.video_of(state)[:, : self.count] = self.latents
        return state

    def holding(self, predict: Predict, start: Tensor) -> Predict:
        """The solver's own frames go straight to the held ones from `start`, which is its state at full noise."""
        if self.latents is None:
            return predict
        towards = self.video_of(start)[:, : self.count] - self.latents

        def held(state: Tensor, *how: Any) -> Sequence[Tensor]:
            velocities = predict(self.put_into(state) if self.are_seen_clean else state, *how)
            for velocity in velocities:
                self.video_of(velocity)[:, : self.count] = towards
            return velocities

        return held
