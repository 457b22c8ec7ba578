"""The steps that bring a clip to another size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from backends.adapters.steps import Media
from backends.adapters.video.finishing.methods import Method, network_dtype
from backends.adapters.video.finishing.step import FinishingStep, Frames, Turn, pixels_of
from backends.adapters.video.finishing.upscaler_config import UpscalerConfig, upscaler_setups
from backends.engine.planning.demand import PhaseDemand, Setup
from backends.engine.planning.modules import module_estimate
from backends.engine.planning.work import Work
from backends.engine.weights.stored import TYPE_OF_DTYPE
from backends.media.framing import resize
from backends.threads import THREADS, mapped

LANCZOS_COST = 0.12
"""For a pixel of the larger size, in the unit of `Work.saved_pixels`."""
LANCZOS_BYTES = 16
"""For such a pixel, on each thread."""


@dataclass(frozen=True, kw_only=True)
class Upscale(FinishingStep):
    """With a network, whose result is then scaled to the size. Without one it is Lanczos, which also shrinks."""

    name: ClassVar[str] = "upscale"
    size: tuple[int, int]
    method: Method[UpscalerConfig]

    @property
    def made(self) -> Media:
        return replace(self.source, width=self.size[0], height=self.size[1])

    @property
    def notices(self) -> Sequence[str]:
        network = self.method.network
        reached = network.config.scale * self.source.height if network else self.size[1]
        if reached < self.size[1]:
            return [f"The upscaler reaches {reached} pixels. The rest of the way to {self.size[1]} adds no detail."]
        return self.method.notices

    def estimate(self, dtype: str) -> PhaseDemand:
        """A network's in each height of tile, or Lanczos's on the host's threads."""
        if network := self.method.network:
            type_name = TYPE_OF_DTYPE[network_dtype(dtype)]
            setups = upscaler_setups(network.config, self.source.size, self.size, self.source.frames, type_name)
            return module_estimate(self.name, network.weights, type_name, setups)
        pixels = max(pixels_of(self.source), pixels_of(self.media))
        work = Work(saved_pixels=LANCZOS_COST * pixels * self.source.frames)
        return PhaseDemand(self.name, (Setup(0, ram_bytes=THREADS * LANCZOS_BYTES * pixels, work=work),))

    def frames(self, turn: Turn) -> Frames:
        """Each frame by itself."""
        frames = turn.given.source.frames(turn.first)
        if self.method.network is None:
            yield from mapped(lambda frame: resize(frame, self.size, "lanczos"), frames)
            return
        from backends.adapters.video.finishing.networks import upscaled  # Imports torch.

        yield from upscaled(turn, self.method.network, frames, self.size)
