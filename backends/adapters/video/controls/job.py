"""What every controlled job holds, whichever family makes its chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from backends.adapters.components.component import Component
from backends.adapters.contract import Download
from backends.adapters.steps import Media
from backends.adapters.video.controls.clip import ControlledClip
from backends.adapters.video.controls.request import ControlFields
from backends.engine.sampling.passes import Passes
from backends.engine.vae.config import VaeConfig


@dataclass(frozen=True, kw_only=True)
class ControlledJob:
    request: ControlFields
    controls: ControlledClip
    vae: Component[VaeConfig]
    is_guarded: bool
    guardrail_double: Callable[[], Any] | None
    downloads: Sequence[Download]
    notices: Sequence[str]
    delivered: Media | None = None
    """What later steps make of the clip. The frame map describes that."""

    @property
    def passes(self) -> Passes:
        """One chunk's."""
        raise NotImplementedError

    @property
    def checked_text(self) -> str:
        """What the guardrail reads."""
        return self.controls.request.prompt
