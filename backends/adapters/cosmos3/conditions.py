"""What one run of the generation tower is given, where its tokens lie in space and time, and the solver's state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from backends.adapters.components.qwen_layer import rotary_rates, rotary_table
from backends.adapters.cosmos3.config import TransformerConfig
from backends.adapters.cosmos3.sequence import TokenSequence
from backends.adapters.video.controls.settings import TIME_STRIDE


@dataclass(frozen=True)
class StateLayout:
    """The solver steps one flat tensor: the video's latents, the sound's, and the actions that are to be found."""

    video: tuple[int, ...]
    sound: tuple[int, int] = (0, 0)
    """[channels, frames]."""
    actions: tuple[int, int] = (0, 0)
    """[steps, the domain's width]."""

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in (self.video, self.sound, self.actions)]

    def split(self, state: Tensor) -> list[Tensor]:
        """Views of the three."""
        shapes = self.video, self.sound, self.actions
        parts = state.view(-1).split(self.sizes)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def video_of(self, state: Tensor) -> Tensor:
        """A view, as [channels, frames, rows, columns]."""
        return self.split(state)[0]


@dataclass(frozen=True)
class Conditions:
    sequence: TokenSequence
    layout: StateLayout
    given_frames: int
    """Latent frames at the video's start that are clean."""
    fps: float
    timesteps: Sequence[float]
    texts: Sequence[Tensor]
    """The text tower's keys and values for the prompt and, with guidance, the negative prompt."""
    controls: Sequence[Tensor] = ()
    """Each one's latents."""
    domain: int = 0
    given_actions: Tensor | None = None
    """[steps, the domain's width]."""

    def rotary(self, config: TransformerConfig, text_tokens: int, controls: int) -> Tensor:
        """[tokens, pairs, (cos, sin)]. Time starts after the text, and a control lies exactly on the video."""
        sequence = self.sequence
        start = text_tokens + config.unified_3d_mrope_temporal_modality_margin
        base_rate = config.base_fps / TIME_STRIDE
        frames, rows, columns = (torch.arange(side, dtype=torch.float32) for side in sequence.grid)
        video = torch.cartesian_prod(frames / (self.fps / TIME_STRIDE) * base_rate + start, rows, columns)
        sound_times = torch.arange(sequence.sound_frames) / config.sound_latent_fps * config.base_fps
        action_times = torch.arange(1, sequence.actions + 1) / self.fps * base_rate  # Of the frame that each leads to.
        others = torch.zeros(sequence.sound_frames + sequence.actions, 3)
        others[:, 0] = torch.cat([sound_times, action_times]) + start
        positions = torch.cat([video.repeat(controls + 1, 1), others])  # [tokens, (time, row, column)]

        sections = config.rope_axes_dim or config.rope_scaling.mrope_section
        rates = rotary_rates(config)
        axes = torch.zeros(len(rates), dtype=torch.long)  # The axes take turns until rows and columns have their share.
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return rotary_table(positions[:, axes] * rates)
