"""The weights and clips that the pass benchmark measures, and the inputs that every contender gets."""

from dataclasses import dataclass

import torch

from backends.adapters.video.clip import Clip
from backends.adapters.wan.config import TEXT_TOKENS
from backends.adapters.wan.variants import VARIANTS, Variant

TIMESTEP = 900.0
ACCURACY_CLIP = Clip(832, 480, 5)


@dataclass(frozen=True)
class Case:
    """One clip, and how it is timed."""

    clip: Clip
    smallest_gib: float
    repeats: int
    offload: str = "stream"

    @property
    def label(self) -> str:
        return f"{self.clip.width}x{self.clip.height}x{self.clip.frames}"


@dataclass(frozen=True)
class Suite:
    """One model's weights, and its cases."""

    name: str
    model: str
    suffix: str
    cases: tuple[Case, ...]

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.model]

    def inputs(self, clip: Clip) -> tuple[torch.Tensor, torch.Tensor]:
        """Latents and a prompt's embedding, exact in bfloat16."""
        generator = torch.Generator("cpu").manual_seed(0)
        shapes = clip.latent_shape(self.variant.vae), (TEXT_TOKENS, self.variant.transformer.text_dim)
        latents, prompt = (torch.randn(shape, generator=generator, device="cpu").bfloat16().float() for shape in shapes)
        return latents, prompt


_480P = Case(Clip(832, 480, 81), 3, 3)
SUITES = {
    suite.name: suite
    for suite in (
        Suite("5b", "wan22-ti2v-5b", ".safetensors", (Case(Clip(1280, 704, 121), 2, 5),)),
        Suite("a14b-q4", "wan22-t2v-a14b", ".gguf", (_480P, Case(Clip(1024, 1024, 1), 1.5, 5))),
        Suite("a14b", "wan22-t2v-a14b", ".safetensors", (_480P, Case(Clip(1280, 720, 81), 5, 1, "disk"))),
    )
}
