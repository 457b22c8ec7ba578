"""A checked Wan request: its phases, what they need, and what is lossy in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.components.component import Component
from backends.adapters.contract import Context, Download, Output
from backends.adapters.request import Request, given
from backends.adapters.video import passes_of
from backends.adapters.wan import estimates
from backends.adapters.wan.components import Components, find_components
from backends.adapters.wan.config import PATCH
from backends.adapters.wan.loras import attach_loras
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.settings import check_mode, fill_in, solver_of
from backends.adapters.wan.variants import VARIANTS, Variant
from backends.engine.planning.demand import PhaseDemand
from backends.engine.sampling.passes import Passes
from backends.engine.sampling.schedule import Schedule, make_schedule
from backends.engine.vae.estimates import decode_estimate, encode_estimate
from backends.engine.weights import quantized
from backends.engine.weights.stored import TYPE_OF_DTYPE, Weight, Weights, paths_of
from backends.files import digest, fingerprint
from backends.media.video import check_format

if TYPE_CHECKING:
    from backends.engine.runtime import Run

PROMPT_CACHE_VERSION = 1


def prepare(request: Request, context: Context) -> "WanTask":
    assert isinstance(request, WanRequest)
    check_mode(request)
    found = find_components(request, context)
    positions = min(expert.config.max_positions for expert in found.experts.values())
    request, notices = fill_in(request, found.scheduler, positions)
    request = attach_loras(request, found, context)
    check_format(request.video_format)
    return WanTask(request, found, context.cache, (*notices, *found.notices))


@dataclass(frozen=True)
class WanTask:
    request: WanRequest
    components: Components
    cache: Path
    notices: Sequence[str]

    @property
    def downloads(self) -> Sequence[Download]:
        return self.components.downloads

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.request.model]

    @property
    def condition_frames(self) -> int:
        """A14B was trained on whole clips that are blank between the images; the 5B needs only the first frame."""
        return self.request.clip.frames if self.variant.needs_image else 1

    def phase_of(self, expert: str) -> str:
        if len(self.variant.experts) == 1:
            return "denoise"
        return "denoise_high" if expert == "transformer" else "denoise_low"

    def guidance_of(self, expert: str) -> float:
        """1 where the negative pass is skipped."""
        first = float(given(self.request.guidance))
        if self.request.recipe == "diffusers":  # There the first expert's value switches guidance for both.
            return 1.0 if first <= 1 else first if expert == "transformer" else float(given(self.request.guidance_2))
        return max(1.0, first if expert == "transformer" else float(given(self.request.guidance_2)))

    def prompts(self) -> list[str]:
        is_guided = any(self.guidance_of(expert) != 1 for expert in self.variant.experts)
        return [self.request.prompt, given(self.request.negative_prompt)][: 1 + is_guided]

    def prompt_path(self, prompt: str) -> Path:
        """Where the prompt's embedding is cached."""
        text, tokenizer = self.components.text_encoder, self.components.tokenizer
        files = fingerprint(paths_of(text.weights) | ({tokenizer} if tokenizer else set()))
        return (
            self.cache / "prompts" / f"{digest(PROMPT_CACHE_VERSION, files, text.config.cache_key, prompt)}.safetensors"
        )

    def block_weights(self, expert: str) -> dict[str, Weight]:
        """The weights that quantization may touch."""
        weights = self.components.experts[expert].weights
        return {name: weight for name, weight in weights.items() if name.startswith("blocks.")}

    def require_tools(self) -> None:
        """Wan needs nothing but its weights."""

    def weights_key(self) -> str:
        found = self.components
        parts: tuple[Component[Any], ...] = (*found.experts.values(), found.text_encoder, found.vae)
        files = fingerprint(path for part in parts for path in paths_of(part.weights))
        return digest(files, [part.file and part.file.path for part in parts], self.request.loras, self.request.model)

    @property
    def schedule(self) -> Schedule:
        request = self.request
        return make_schedule(solver_of(request), given(request.steps), given(request.shift), self.components.scheduler)

    @property
    def passes(self) -> Passes:
        branches = [1 + (self.guidance_of(expert) != 1) for expert in self.components.experts]
        return passes_of(self.request, self.schedule, branches, self.components.boundary)

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        found, clip, type_name = self.components, self.request.clip, TYPE_OF_DTYPE[dtype]
        phases, blocks = [], {name: self.block_weights(name) for name in found.experts}
        vae = found.vae.config, found.vae.weights
        if pending := quantized.still_to_quantize(blocks, quantization, self.cache):
            phases.append(quantized.quantizing_estimate(pending, quantization))
        if self.downloads or not all(self.prompt_path(prompt).exists() for prompt in self.prompts()):
            phases.append(
                estimates.text_estimate(found.text_encoder.config, found.text_encoder.weights, self.prompts())
            )
        if self.request.image:
            phases.append(
                encode_estimate(*vae, self.condition_frames, clip.height, clip.width, type_name, is_still=True)
            )
        steps_of_experts, of_steps = self.schedule.steps_of_experts(found.boundary), self.passes.of_steps
        for (name, expert), steps in zip(found.experts.items(), steps_of_experts, strict=True):
            weights = expert.weights | quantized.as_if_quantized(blocks[name], quantization)
            passes = of_steps[steps.start : steps.stop]
            tokens = math.prod(clip.token_grid(self.variant.vae, PATCH))
            phases.append(
                estimates.denoise_estimate(self.phase_of(name), expert.config, weights, tokens, passes, type_name)
            )
        return [*phases, decode_estimate(*vae, clip.frames, clip.height, clip.width, type_name)]

    def lossy(self, quantization: str) -> Sequence[str]:
        parts: dict[str, Weights] = {
            name: quantized.as_if_quantized(self.block_weights(name), quantization) for name in self.components.experts
        }
        parts |= {"text_encoder": self.components.text_encoder.weights, "vae": self.components.vae.weights}
        return [*quantized.lossy_parts(parts), *self.passes.lossy()]

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        from backends.adapters.wan.pipeline import generate  # Imports torch.

        return generate(self, run, out, scratch)
