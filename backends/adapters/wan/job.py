"""A checked Wan request with its files found, and what follows from it for one clip."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from backends.adapters.request import given
from backends.adapters.video import passes_of
from backends.adapters.wan.components import Components
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.settings import solver_of
from backends.adapters.wan.variants import VARIANTS, Variant
from backends.engine.sampling.passes import Passes
from backends.engine.sampling.schedule import Schedule, make_schedule
from backends.engine.weights.stored import Weight, paths_of
from backends.files import digest, fingerprint

PROMPT_CACHE_VERSION = 1


@dataclass(frozen=True)
class WanJob:
    request: WanRequest
    components: Components
    cache: Path
    notices: Sequence[str]

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.request.model]

    @property
    def carried_frames(self) -> int:
        """Those of the clip before, with which it opens."""
        return self.request.motion_frames or 0

    @property
    def is_svi(self) -> bool:
        """Whether its condition is put together from latents, as Stable Video Infinity's LoRAs were trained."""
        return self.request.recipe == "svi" and self.variant.needs_image

    @property
    def condition_frames(self) -> int:
        """How many frames are encoded to condition it. A14B was trained on whole clips, blank between the images."""
        if self.variant.needs_image and not self.is_svi:
            return self.request.clip.frames
        return self.carried_frames or int(self.variant.needs_image or self.request.image is not None)

    @cached_property
    def schedule(self) -> Schedule:
        request = self.request
        steps = given(request.steps)
        folder = None if request.sampler else self.components.scheduler
        whole = make_schedule(solver_of(request), steps, given(request.shift), folder)
        return whole if request.strength is None else whole.last(max(1, int(steps * request.strength)))

    @cached_property
    def passes(self) -> Passes:
        branches = [1 + (self.guidance_of(expert) != 1) for expert in self.components.experts]
        return passes_of(self.request, self.schedule, branches, self.components.boundary)

    @property
    def steps_of_experts(self) -> dict[str, range]:
        """Only of those that take any."""
        steps = self.schedule.steps_of_experts(self.components.boundary)
        return {expert: own for expert, own in zip(self.components.experts, steps, strict=True) if own}

    @property
    def is_guided(self) -> bool:
        return any(self.guidance_of(expert) != 1 for expert in self.steps_of_experts)

    def phase_of(self, expert: str) -> str:
        """The name of the phase in which the expert denoises."""
        if len(self.variant.experts) == 1:
            return "denoise"
        return "denoise_high" if expert == "transformer" else "denoise_low"

    def guidance_of(self, expert: str) -> float:
        """1 where the negative pass is skipped."""
        first = float(given(self.request.guidance))
        own = first if expert == "transformer" else float(given(self.request.guidance_2))
        if self.request.recipe == "diffusers":  # There the first expert's value switches guidance for both.
            return 1.0 if first <= 1 else own
        return max(1.0, own)

    def prompts(self) -> list[str]:
        """The prompt and, if any expert is guided, the negative one."""
        if self.is_guided:
            return [self.request.prompt, given(self.request.negative_prompt)]
        return [self.request.prompt]

    def prompt_path(self, prompt: str) -> Path:
        """Where the prompt's embedding is cached."""
        text = self.components.text_encoder
        tokenizer = self.components.tokenizer
        files = fingerprint(paths_of(text.weights) | ({tokenizer} if tokenizer else set()))
        key = digest(PROMPT_CACHE_VERSION, files, text.config.cache_key, prompt)
        return self.cache / "prompts" / f"{key}.safetensors"

    def block_weights(self) -> dict[str, dict[str, Weight]]:
        """Each expert's weights that quantization may touch."""
        return {
            name: {key: weight for key, weight in expert.weights.items() if key.startswith("blocks.")}
            for name, expert in self.components.experts.items()
        }
