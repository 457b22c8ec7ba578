"""A checked Transfer request with its files, and what follows from them."""

from dataclasses import dataclass
from pathlib import Path

from backends.adapters.transfer.components import Components
from backends.adapters.transfer.request import TransferRequest
from backends.adapters.transfer.settings import schedule_of
from backends.adapters.transfer.weights import MAIN, Nets
from backends.adapters.video import passes_of
from backends.adapters.video.controls.job import ControlledJob
from backends.engine.sampling.passes import Passes
from backends.engine.sampling.schedule import Schedule
from backends.engine.weights.stored import paths_of
from backends.files import digest, fingerprint

TEXT_CACHE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class TransferJob(ControlledJob):
    request: TransferRequest
    components: Components
    token_ids: list[list[int]]
    style_encoder: Path | None
    """None without a style, and before its download."""

    @property
    def schedule(self) -> Schedule:
        return schedule_of(self.request, self.components.scheduler)

    @property
    def passes(self) -> Passes:
        """One chunk's. The distilled model's steps follow no trend that a skipped one could go on with."""
        request = self.request.model_copy(update={"speed": "exact"}) if self.request.is_distilled else self.request
        return passes_of(request, self.schedule, [len(self.token_ids)])

    @property
    def nets(self) -> Nets:
        """NVIDIA's network for several controls has no attention to an image."""
        found = self.components
        request = self.request
        controlnets = {name: net.weights for name, net in found.controlnets.items()}
        is_multi_control = request.recipe == "official" and len(controlnets) > 1 and not request.has_style
        attends_to_image = not (is_multi_control or request.is_distilled)
        return Nets(found.transformer.config, {MAIN: found.transformer.weights} | controlnets, attends_to_image)

    def text_path(self, ids: list[int], dtype: str) -> Path:
        """Where the embedding of these ids is cached."""
        text = self.components.text_encoder
        key = digest(TEXT_CACHE_VERSION, fingerprint(paths_of(text.weights)), text.config.model_dump(), dtype, ids)
        return self.controls.cache / "prompts" / f"{key}.safetensors"
