"""Which tokens the generation tower runs, and in how many branches. Both its estimate and its loops follow this."""

import math
from dataclasses import dataclass

from backends.adapters.cosmos3.config import PATCH


@dataclass(frozen=True)
class Branch:
    """One pass over the tower."""

    text: int
    """0 for the prompt, 1 for the negative prompt."""
    controls: int


@dataclass(frozen=True)
class TokenSequence:
    """Each control's patches, then the video's, then the sound's frames, then the actions."""

    latent_shape: tuple[int, int, int, int]
    """The video's, and each control's."""
    sound_frames: int = 0
    actions: int = 0
    controls: int = 0
    control_weights: tuple[float, ...] = ()
    """With these, the video attends to each control in turn and the results are mixed. Without, to all at once."""
    control_guidance: float = 1.0

    @property
    def grid(self) -> tuple[int, int, int]:
        _, frames, rows, columns = self.latent_shape
        return frames, -(-rows // PATCH), -(-columns // PATCH)

    @property
    def video_tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def mixing_rows(self) -> int:
        """To attend to each control in turn: that control, the video, and the video as it was."""
        return 3 * self.video_tokens if self.control_weights else 0

    def branches(self, texts: int) -> list[Branch]:
        """The negative prompt's comes last, so that a step without guidance runs the first few."""
        prompted = [Branch(0, self.controls)]
        if self.control_guidance != 1:
            prompted.append(Branch(0, 0))
        return prompted + [Branch(text, self.controls) for text in range(1, texts)]

    def tokens(self, controls: int) -> int:
        """With so many controls."""
        return (controls + 1) * self.video_tokens + self.sound_frames + self.actions

    def controls_at_once(self, branch: Branch) -> int:
        """In one call of attention."""
        return min(branch.controls, 1) if self.control_weights else branch.controls
