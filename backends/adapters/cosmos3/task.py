"""A checked Cosmos 3 request: its phases, what they need, and what is lossy in it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.components import guardrail
from backends.adapters.contract import Context, Download, Output
from backends.adapters.cosmos3 import estimates, prompts
from backends.adapters.cosmos3.components import Components, find_components
from backends.adapters.cosmos3.config import GENERATION, PATCH, TEXT
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.cosmos3.settings import CONTINUED_FRAMES, check_mode, fill_in, solver_of
from backends.adapters.request import Request, given
from backends.adapters.video import passes_of
from backends.engine.audio_vae.config import sound_estimate
from backends.engine.planning.demand import PhaseDemand
from backends.engine.sampling.passes import Passes
from backends.engine.sampling.schedule import Schedule, make_schedule
from backends.engine.vae.estimates import decode_estimate, encode_estimate
from backends.engine.weights import quantized
from backends.engine.weights.stored import TYPE_OF_DTYPE, Weight, paths_of
from backends.errors import BadInput
from backends.files import digest, fingerprint
from backends.media.video import check_format

if TYPE_CHECKING:
    from backends.engine.runtime import Run

TEXT_CACHE_VERSION = 1


def prepare(request: Request, context: Context) -> "CosmosTask":
    assert isinstance(request, CosmosRequest)
    check_mode(request)
    found = find_components(request, context)
    request, notices = fill_in(request, found, context)
    check_format(request.video_format)
    return CosmosTask(request, found, _tokenize(request, found), context.cache, context.guardrail, notices)


def _tokenize(request: CosmosRequest, found: Components) -> list[list[int]]:
    """Ids for the prompt and, with guidance, the negative prompt."""
    texts = [request.prompt, given(request.negative_prompt)][: 1 + (request.guidance != 1)]
    texts = [prompts.with_clip_facts(text, request, is_negative=index > 0) for index, text in enumerate(texts)]
    if found.folder is None or found.downloads:
        return [[0] * (len(text) // 3 + 32) for text in texts]  # Only their lengths matter to a plan.
    with_system = request.recipe == "diffusers" and bool(found.index.get("default_use_system_prompt", True))
    ids = [prompts.token_ids(found.folder / "text_tokenizer", text, request.frames == 1, with_system) for text in texts]
    if max(map(max, ids)) >= found.transformer.config.vocab_size:
        raise BadInput(f"The tokenizer in {found.folder} has more tokens than its transformer. Download it again.")
    return ids


@dataclass(frozen=True)
class CosmosTask:
    request: CosmosRequest
    components: Components
    token_ids: list[list[int]]
    cache: Path
    guardrail_double: Callable[[], Any] | None
    notices: Sequence[str]

    @property
    def downloads(self) -> Sequence[Download]:
        return self.components.downloads

    @property
    def given_frames(self) -> int:
        """The VAE is causal, so only these are encoded, not a whole clip."""
        return CONTINUED_FRAMES if self.request.video else int(self.request.image is not None)

    @property
    def sound_frames(self) -> int:
        sound = self.components.sound
        seconds = self.request.clip.frames / given(self.request.fps)
        return -(-int(seconds * sound.config.sample_rate) // sound.config.hop) if sound else 0

    @property
    def schedule(self) -> Schedule:
        request, found = self.request, self.components
        return make_schedule(solver_of(request, found), given(request.steps), given(request.shift), found.scheduler)

    @property
    def passes(self) -> Passes:
        return passes_of(self.request, self.schedule, [len(self.token_ids)])

    def tower_weights(self, tower: int) -> dict[str, Weight]:
        model = self.components.transformer
        return {name: model.weights[name] for layer in model.config.block_names(tower) for name in layer.values()}

    def text_path(self, ids: list[int], dtype: str) -> Path:
        """Where the text tower's keys and values for these ids are cached."""
        model = self.components.transformer
        key = digest(TEXT_CACHE_VERSION, fingerprint(paths_of(model.weights)), model.config.model_dump(), dtype, ids)
        return self.cache / "text-towers" / f"{key}.safetensors"

    def require_tools(self) -> None:
        if self.request.guardrail:
            guardrail.require_package(
                self.guardrail_double, 'Or set "guardrail" to false, which this model\'s licence allows.'
            )

    def weights_key(self) -> str:
        found = self.components
        weights = found.transformer.weights | found.vae.weights | (found.sound.weights if found.sound else {})
        return digest(fingerprint(paths_of(weights)), found.folder, self.request.files)

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        found, request, type_name = self.components, self.request, TYPE_OF_DTYPE[dtype]
        model, vae, clip = found.transformer, found.vae.config, request.clip
        lengths, tower = [len(ids) for ids in self.token_ids], self.tower_weights(GENERATION)
        phases = [guardrail.demand("check_text")] if request.guardrail else []
        if pending := quantized.still_to_quantize({"generation": tower}, quantization, self.cache):
            phases.append(quantized.quantizing_estimate(pending, quantization))
        if self.downloads or not all(self.text_path(ids, dtype).exists() for ids in self.token_ids):
            phases.append(estimates.text_estimate(model.config, model.weights, lengths, type_name))
        if self.given_frames:
            phases.append(
                encode_estimate(vae, found.vae.weights, self.given_frames, clip.height, clip.width, type_name)
            )
        tokens = math.prod(clip.token_grid(vae, PATCH)) + self.sound_frames
        weights = model.weights | quantized.as_if_quantized(tower, quantization)
        phases.append(
            estimates.denoise_estimate(model.config, weights, tokens, lengths, self.passes.of_steps, type_name)
        )
        if found.sound:
            phases.append(sound_estimate("sound", found.sound.config, self.sound_frames))
        phases.append(decode_estimate(vae, found.vae.weights, clip.frames, clip.height, clip.width, type_name))
        return [*phases, guardrail.demand("check_frames")] if request.guardrail else phases

    def lossy(self, quantization: str) -> Sequence[str]:
        generation = quantized.as_if_quantized(self.tower_weights(GENERATION), quantization)
        parts = {"generation tower": generation, "text tower": self.tower_weights(TEXT)}
        return [*quantized.lossy_parts(parts | {"vae": self.components.vae.weights}), *self.passes.lossy()]

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        from backends.adapters.cosmos3.pipeline import generate  # Imports torch.

        return generate(self, run, out, scratch)
