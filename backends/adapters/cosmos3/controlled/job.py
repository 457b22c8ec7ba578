"""A checked request with `controls`, and its files."""

from dataclasses import dataclass

from backends.adapters.cosmos3.job import CosmosJob
from backends.adapters.cosmos3.prompts import checked_text
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.cosmos3.sequence import TokenSequence
from backends.adapters.request import given
from backends.adapters.video.controls.job import ControlledJob


@dataclass(frozen=True, kw_only=True)
class ControlledCosmosJob(CosmosJob, ControlledJob):
    request: CosmosRequest

    @property
    def sequence(self) -> TokenSequence:
        weights = tuple(control.weight for control in self.request.used_controls.values())
        return TokenSequence(
            self.controls.chunk.latent_shape(self.vae.config),
            controls=len(weights),
            control_weights=weights if len(weights) > 1 and self.request.recipe == "official" else (),
            control_guidance=given(self.request.control_guidance),
        )

    @property
    def checked_text(self) -> str:
        return checked_text(self.request.prompt)
