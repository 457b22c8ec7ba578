"""A Wan job's phases, what they need, and what is lossy in it."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.components.component import Component
from backends.adapters.contract import Context, Download, Output
from backends.adapters.phases import PhaseSpec, estimates_of
from backends.adapters.request import given
from backends.adapters.steps import Media, StepRun, run_alone
from backends.adapters.video.clip import prompt_notices
from backends.adapters.video.shots import NO_INPUTS, ShotInputs
from backends.adapters.wan import estimates
from backends.adapters.wan.components import find_components
from backends.adapters.wan.config import PATCH
from backends.adapters.wan.job import WanJob
from backends.adapters.wan.loras import attach_loras
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.settings import check_mode, fill_in, recipe_of, with_motion_frames
from backends.engine.planning.demand import PhaseDemand
from backends.engine.vae.estimates import decode_estimate, encode_estimate
from backends.engine.weights import quantized
from backends.engine.weights.stored import TYPE_OF_DTYPE, Weights, paths_of
from backends.files import digest, fingerprint
from backends.media.video import check_format

if TYPE_CHECKING:
    from backends.adapters.wan.pipeline import Pipeline
    from backends.engine.runtime import Phase, Run


def prepare_clip(request: WanRequest, context: Context, continues: bool = False) -> "WanTask":
    """Checks the request for one clip, finds its files and fills in its defaults."""
    check_mode(request, continues)
    request, notices = with_motion_frames(request, continues)
    found = find_components(request, context)
    request = attach_loras(request, found, context)
    positions = min(expert.config.max_positions for expert in found.experts.values())
    request, roundings = fill_in(request, found.scheduler, positions)
    check_format(request.video_format)
    task = WanTask(request, found, context.cache, (*notices, *roundings, *found.notices), context.estimates)
    unheeded = prompt_notices(request, task.is_guided, recipe_of(request)["negative_prompt"])
    return replace(task, notices=(*task.notices, *unheeded))


@dataclass(frozen=True)
class WanTask(WanJob):
    """Both a `Task` and a `ClipStep`."""

    shared_estimates: dict[Hashable, PhaseDemand] = field(default_factory=dict, compare=False)

    @property
    def downloads(self) -> Sequence[Download]:
        return self.components.downloads

    @property
    def media(self) -> Media:
        clip = self.request.clip
        return Media(clip.width, clip.height, clip.frames, given(self.request.fps))

    def require_tools(self) -> None:
        """Wan needs nothing but its weights."""

    def weights_key(self) -> str:
        """Identifies the weights, LoRAs included."""
        return self._weights_key

    @cached_property
    def _weights_key(self) -> str:
        found = self.components
        parts: tuple[Component[Any], ...] = (*found.experts.values(), found.text_encoder, found.vae)
        files = fingerprint(path for part in parts for path in paths_of(part.weights))
        loras = [str(lora).replace(" strength_2=None", "") for lora in self.request.loras]  # As stored keys spell them.
        return digest(files, [part.file and part.file.path for part in parts], loras, self.request.model)

    def lossy(self, quantization: str) -> Sequence[str]:
        """The quantized parts and the skipped passes."""
        parts: dict[str, Weights] = {
            name: quantized.as_if_quantized(blocks, quantization) for name, blocks in self.block_weights().items()
        }
        parts |= {"text_encoder": self.components.text_encoder.weights, "vae": self.components.vae.weights}
        return [*quantized.lossy_parts(parts), *self.passes.lossy()]

    def phases(self, quantization: str, dtype: str) -> list[PhaseSpec["Pipeline"]]:
        """Quantize, read the prompt, encode what is given, denoise with each expert, decode."""
        type_name = TYPE_OF_DTYPE[dtype]
        denoising = [self._denoise(expert, quantization, type_name) for expert in self.steps_of_experts]
        encoding = [self._encode(type_name)] if self.condition_frames else []
        if self.request.strength is not None:
            encoding.append(self._encode_video(type_name))
        return [self._quantize(quantization), self._text(), *encoding, *denoising, self._decode(type_name)]

    def start(self, given: StepRun, inputs: ShotInputs = NO_INPUTS) -> "Pipeline":
        """Imports torch."""
        from backends.adapters.wan.pipeline import Pipeline

        return Pipeline(self, given, inputs)

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        """The estimates of its phases."""
        return estimates_of(self.phases(quantization, dtype))

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        """Runs it as a job of its own."""
        return run_alone(self, run, out, scratch, self.request.video_format, self.request.tag)

    def _quantize(self, quantization: str) -> PhaseSpec["Pipeline"]:
        pending = quantized.still_to_quantize(self.block_weights(), quantization, self.cache)
        estimate = quantized.quantizing_estimate(pending, quantization) if pending else None
        files = {name: expert.file and expert.file.path for name, expert in self.components.experts.items()}
        return PhaseSpec(estimate, lambda pipeline: pipeline.quantize(), digest("quantize", self.request.model, files))

    def _text(self) -> PhaseSpec["Pipeline"]:
        text = self.components.text_encoder
        paths = [self.prompt_path(prompt) for prompt in self.prompts()]
        is_cached = not self.downloads and all(path.exists() for path in paths)
        estimate = None if is_cached else estimates.text_estimate(text.config, text.weights, self.prompts())
        return PhaseSpec(estimate, lambda pipeline: pipeline.read_prompts(), digest(paths))

    def _encode(self, type_name: str) -> PhaseSpec["Pipeline"]:
        vae = self.components.vae
        clip = self.request.clip
        frames = self.condition_frames
        is_still = frames > self.carried_frames
        estimate = encode_estimate(vae.config, vae.weights, frames, clip.height, clip.width, type_name, is_still)
        return PhaseSpec(estimate, lambda pipeline: pipeline.encode())

    def _encode_video(self, type_name: str) -> PhaseSpec["Pipeline"]:
        vae = self.components.vae
        clip = self.request.clip
        estimate = encode_estimate(vae.config, vae.weights, clip.frames, clip.height, clip.width, type_name)
        return PhaseSpec(
            replace(estimate, name="encode_video", shares="encode"), lambda pipeline: pipeline.encode_video()
        )

    def _denoise(self, name: str, quantization: str, type_name: str) -> PhaseSpec["Pipeline"]:
        steps = self.steps_of_experts[name]
        passes = tuple(self.passes.of_steps[steps.start : steps.stop])
        key = (self.weights_key(), tuple(self.downloads), name, self.request.clip, passes, quantization, type_name)
        if key not in self.shared_estimates:
            self.shared_estimates[key] = self._denoise_estimate(name, passes, quantization, type_name)
        return PhaseSpec(self.shared_estimates[key], lambda pipeline: pipeline.denoise(name))

    def _denoise_estimate(self, name: str, passes: Sequence[int], quantization: str, type_name: str) -> PhaseDemand:
        expert = self.components.experts[name]
        weights = expert.weights | quantized.as_if_quantized(self.block_weights()[name], quantization)
        tokens = math.prod(self.request.clip.token_grid(self.variant.vae, PATCH))
        estimate = estimates.denoise_estimate(self.phase_of(name), expert.config, weights, tokens, passes, type_name)

        def rehearse(phase: "Phase") -> None:
            from backends.adapters.wan.transformer import rehearse_pass  # Imports torch.

            grid = self.request.clip.latent_shape(self.variant.vae)[1:]
            rehearse_pass(phase, expert.config, weights, grid, max(passes, default=1))

        return replace(estimate, rehearse=rehearse)

    def _decode(self, type_name: str) -> PhaseSpec["Pipeline"]:
        vae = self.components.vae
        clip = self.request.clip
        estimate = decode_estimate(vae.config, vae.weights, clip.frames, clip.height, clip.width, type_name)
        return PhaseSpec(estimate, lambda pipeline: pipeline.decode())
