"""A Cosmos 3 job's phases, what they need, and what is lossy in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.components import guardrail
from backends.adapters.contract import Context, Download, Output
from backends.adapters.cosmos3 import estimates, prompts
from backends.adapters.cosmos3.components import find_components
from backends.adapters.cosmos3.config import GENERATION, TEXT
from backends.adapters.cosmos3.job import ClipJob, CosmosJob
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.cosmos3.settings import (
    CONTINUED_FRAMES,
    check_clip,
    fill_in,
    fill_in_actions,
    with_negative_prompt,
)
from backends.adapters.phases import Phases, PhaseSpec, estimates_of
from backends.adapters.request import given
from backends.adapters.resolver import Resolver
from backends.adapters.steps import Media, StepRun, run_alone
from backends.adapters.video.clip import Clip
from backends.adapters.video.shots import NO_INPUTS, ShotInputs
from backends.engine.audio_vae.config import sound_estimate
from backends.engine.planning.demand import PhaseDemand
from backends.engine.vae.estimates import decode_estimate, encode_estimate
from backends.engine.weights import quantized
from backends.engine.weights.stored import TYPE_OF_DTYPE, paths_of
from backends.files import digest, fingerprint
from backends.media.video import check_format

if TYPE_CHECKING:
    from backends.adapters.cosmos3.pipeline import Pipeline
    from backends.engine.runtime import Phase, Run

Spec = PhaseSpec[Any]


def prepare_clip(request: CosmosRequest, context: Context, continues: bool = False) -> "CosmosTask":
    """Checks a request for one clip, finds its files and fills in its defaults. A shot may `continue` another."""
    check_clip(request)
    resolver = Resolver(context)
    found = find_components(request, context, resolver, continues)
    actions = None
    if request.actions:
        request, actions, notices = fill_in_actions(request, found)
    else:
        request, notices = fill_in(request, found)
    check_format(request.video_format)
    is_guided = request.guidance != 1
    request, prompt_notices = with_negative_prompt(request, is_guided, found, context, resolver)
    if actions:
        texts = prompts.action_texts(request, Clip(*actions.canvas, actions.count + 1), found)
    else:
        texts = prompts.clip_texts(request, found)
    return CosmosTask(
        request=request,
        components=found,
        token_ids=prompts.token_ids(texts, is_guided, found, is_final=not resolver.downloads),
        cache=context.cache,
        is_guarded=request.guardrail,
        guardrail_double=context.guardrail,
        downloads=all_downloads(resolver, context, request.guardrail),
        notices=[*resolver.notices, *notices, *prompt_notices, *request.ignored_notices],
        actions=actions,
        carried_frames=CONTINUED_FRAMES if continues else 0,
    )


def all_downloads(resolver: Resolver, context: Context, is_guarded: bool) -> tuple[Download, ...]:
    """The model's, and the guardrail's."""
    return *resolver.downloads, *(guardrail.downloads(context.find, context.guardrail) if is_guarded else ())


@dataclass(frozen=True, kw_only=True)
class TowerTask(CosmosJob):
    """The phases of the two towers, which every mode runs."""

    def require_tools(self) -> None:
        """Refuses a guarded job without the guardrail."""
        if self.is_guarded:
            advice = 'Or set "guardrail" to false, which this model\'s licence allows.'
            guardrail.require_package(self.guardrail_double, advice)

    def weights_key(self) -> str:
        """Identifies the weights."""
        found = self.components
        sound = found.sound.weights if found.sound else {}
        weights = found.transformer.weights | found.vae.weights | sound | found.action_heads
        return digest(fingerprint(paths_of(weights)), found.folder, self.request.files)

    def lossy(self, quantization: str) -> Sequence[str]:
        """The quantized parts and the skipped passes."""
        if self.request.stage == "controls":
            return []
        parts = {
            "generation tower": quantized.as_if_quantized(self.tower_weights(GENERATION), quantization),
            "text tower": self.tower_weights(TEXT),
            "vae": self.components.vae.weights,
        }
        return [*quantized.lossy_parts(parts), *self.passes.lossy()]

    def preparing_phases(self, quantization: str, dtype: str) -> list[Spec]:
        """Quantize, and read the prompts."""
        model = self.components.transformer
        pending = quantized.still_to_quantize({"generation": self.tower_weights(GENERATION)}, quantization, self.cache)
        quantizing = quantized.quantizing_estimate(pending, quantization) if pending else None
        texts = [self.text_path(ids, dtype) for ids in self.token_ids]
        reading = None
        if not all(path.exists() for path in texts):
            lengths = [len(ids) for ids in self.token_ids]
            reading = estimates.text_estimate(model.config, model.weights, lengths, TYPE_OF_DTYPE[dtype])
        tower_key = digest(self.request.model, quantization, fingerprint(paths_of(model.weights)))
        return [
            Spec(quantizing, lambda pipeline: pipeline.quantize(), caches=tower_key),
            Spec(reading, lambda pipeline: pipeline.read_prompts(), caches=digest(texts, self.request.prompt)),
        ]

    def tower_estimate(self, quantization: str, type_name: str, rounds: int = 1) -> PhaseDemand:
        """Of denoising so many clips or chunks."""
        found = self.components
        config = found.transformer.config
        tower = quantized.as_if_quantized(self.tower_weights(GENERATION), quantization)
        weights = found.transformer.weights | found.action_heads | tower
        lengths = [len(ids) for ids in self.token_ids]
        sequence = self.sequence

        def rehearse(phase: "Phase") -> None:
            from backends.adapters.cosmos3.transformer import rehearse_pass  # Imports torch.

            rehearse_pass(phase, config, weights, sequence, lengths)

        passes = self.prompt_passes.of_steps * rounds
        estimate = estimates.denoise_estimate(config, weights, sequence, lengths, passes, type_name)
        return replace(estimate, rehearse=rehearse)


@dataclass(frozen=True, kw_only=True)
class CosmosTask(ClipJob, TowerTask):
    """Both a `Task` and a `ClipStep`."""

    @property
    def media(self) -> Media:
        clip = self.request.clip
        return Media(clip.width, clip.height, clip.frames, given(self.request.fps), self.request.sound)

    def phases(self, quantization: str, dtype: str) -> Phases[Any]:
        """Check the prompt and read it, encode the given frames, denoise, decode, and check the frames."""
        type_name = TYPE_OF_DTYPE[dtype]
        found = self.components
        vae = found.vae
        clip = self.request.clip
        specs = [Spec(guardrail.text_estimate(), lambda pipeline: pipeline.check_text())] if self.is_guarded else []
        specs += self.preparing_phases(quantization, dtype)
        if self.given_frames:
            sizes = self.given_frames, self.canvas.height, self.canvas.width
            encoding = encode_estimate(vae.config, vae.weights, *sizes, type_name)
            specs.append(Spec(encoding, lambda pipeline: pipeline.encode()))
        specs.append(Spec(self.tower_estimate(quantization, type_name), lambda pipeline: pipeline.denoise()))
        if found.sound:
            sounding = sound_estimate("sound", found.sound.config, self.sequence.sound_frames)
            specs.append(Spec(sounding, lambda pipeline: pipeline.decode_sound()))
        decoding = decode_estimate(vae.config, vae.weights, clip.frames, clip.height, clip.width, type_name)
        specs.append(Spec(decoding, lambda pipeline: pipeline.decode()))
        if self.is_guarded:
            checking = guardrail.frames_estimate(clip.frames, clip.height, clip.width)
            specs.append(Spec(checking, lambda pipeline: pipeline.check_frames()))
        return specs

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        """The estimates of its phases."""
        return estimates_of(self.phases(quantization, dtype))

    def start(self, given: StepRun, inputs: ShotInputs = NO_INPUTS) -> "Pipeline":
        """Imports torch."""
        from backends.adapters.cosmos3.pipeline import Pipeline

        return Pipeline(self, given, inputs.carried)

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        """Runs it as a job of its own."""
        return run_alone(self, run, out, scratch, self.request.video_format, self.request.tag)
