"""A checked song request: which stages are left to run, what they need, and what is lossy in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from backends.adapters.contract import Context, Download, Output
from backends.adapters.request import Request, given
from backends.adapters.yue2.components import Components, find_components
from backends.adapters.yue2.estimates import Sizes, span_rows
from backends.adapters.yue2.protocol import TEXT_TOKENS, VOCABULARIES, Prompts, chunk_frames
from backends.adapters.yue2.request import CONTEXT, Sampling, SongRequest
from backends.adapters.yue2.settings import check_length, fill_in
from backends.adapters.yue2.stages import FORMAT_VERSION, Stages, Written, load_written
from backends.adapters.yue2.weights import Model
from backends.engine.audio_vae.config import sound_estimate
from backends.engine.planning.demand import PhaseDemand
from backends.engine.weights import quantized
from backends.engine.weights.stored import TYPE_OF_DTYPE, Weight, paths_of
from backends.files import digest, fingerprint

if TYPE_CHECKING:
    from backends.engine.runtime import Run


def prepare(request: Request, context: Context) -> "SongTask":
    assert isinstance(request, SongRequest)
    request = fill_in(request)
    found = find_components(request, context)
    encode = found.tokenizer.encode if found.tokenizer else _stand_in_ids
    prompts = Prompts.of(request.cot, given(request.style), request.lyrics, encode)
    score = None if request.abc is None and request.cot != "off" else encode(request.abc or "")
    check_length(request, len(prompts.score), len(score or ()))
    return SongTask(request, found, prompts, score, context.cache)


def _stand_in_ids(text: str) -> list[int]:
    """Before the tokenizer is downloaded, only a length matters. Qwen's tokens average about four bytes."""
    return [0] * (len(text.encode(errors="replace")) // 4)


@dataclass(frozen=True)
class Kept:
    """The outputs that need not be made again."""

    score: Written | None
    codes: Written | None
    has_latents: bool


@dataclass(frozen=True)
class SongTask:
    request: SongRequest
    components: Components
    prompts: Prompts
    supplied_score: list[int] | None
    """Empty with `cot` off, and None if the model is to write it."""
    cache: Path
    context: int = CONTEXT
    notices: Sequence[str] = ()

    @property
    def downloads(self) -> Sequence[Download]:
        return self.components.downloads

    @property
    def model(self) -> Model:
        return Model.of(self.components.model.config, self.components.model.weights)

    def sampling(self, stage: str) -> Sampling:
        sampling: Sampling = getattr(self.request.config, stage)
        return sampling

    def branches(self, score: Sequence[int]) -> list[list[int]]:
        return [self.prompts.positive(score), self.prompts.negative(score)][: 1 + (self.request.cfg_scale != 1)]

    def quantizable(self, method: str) -> dict[str, dict[str, Weight]]:
        return self.model.quantizable(method, with_acoustic_half=self.request.stage == "audio")

    def stages(self, quantization: str, dtype: str) -> Stages:
        request, model, songs = self.request, self.components.model, self.cache / "songs"
        weights = fingerprint(paths_of(model.weights)), model.config.model_dump(), quantization, dtype
        writing = self.supplied_score if self.supplied_score is not None else self.sampling("abc").model_dump()
        score = digest(FORMAT_VERSION, weights, request.kv_cache, request.seed, self.prompts.score, writing)
        codes = digest(score, request.cfg_scale, self.sampling("semantic").model_dump())
        latents = digest(codes, request.config.ode_steps, self.context, request.speed)
        memory = self.cache / "score-memories" / f"{score}.safetensors"
        return Stages(songs / f"{score}.json", memory, songs / f"{codes}.json", songs / f"{latents}.safetensors")

    def kept(self, quantization: str, dtype: str) -> Kept:
        stages = self.stages(quantization, dtype)
        codes = load_written(stages.codes, VOCABULARIES["semantic"].ids)
        if self.supplied_score is not None:
            score: Written | None = Written(self.supplied_score)
        else:
            is_enough = codes or self.request.stage == "plan" or stages.score_memory.exists()
            score = load_written(stages.score, range(TEXT_TOKENS)) if is_enough else None
        codes = codes if score else None
        return Kept(score, codes, bool(codes) and stages.latents.exists())

    def require_tools(self) -> None:
        """Everything that a song needs is in requirements.txt."""

    def weights_key(self) -> str:
        return digest(fingerprint(paths_of(self.components.model.weights) | paths_of(self.components.vae.weights)))

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        """A stage that has not run is counted at its longest."""
        request, kept, parts = self.request, self.kept(quantization, dtype), self.quantizable(quantization)
        model = self.model.replacing({name: quantized.as_if_quantized(parts[name], quantization) for name in parts})
        sizes, phases = Sizes(model, TYPE_OF_DTYPE[dtype], request.kv_cache == "int8"), []
        if pending := quantized.still_to_quantize(parts, quantization, self.cache):
            phases.append(quantized.quantizing_estimate(pending, quantization))
        longest_score, longest_song = (given(self.sampling(stage).max_tokens) for stage in ("abc", "semantic"))
        if kept.score is None:
            phases.append(sizes.writing("score", "abc", [len(self.prompts.score)], longest_score))
        if request.stage == "plan":
            return phases or [PhaseDemand.of_nothing("score")]
        prompts = [len(ids) for ids in self.branches(kept.score.ids if kept.score else [0] * longest_score)]
        frames = max(len(kept.codes.ids), 1) if kept.codes else longest_song
        if kept.codes is None:
            phases.append(sizes.writing("tokens", "semantic", prompts, frames))
        if not kept.has_latents:
            # A shorter score leaves room for a longer chunk.
            shortest = prompts[0] if kept.score else len(self.prompts.positive([]))
            chunks = -(-frames // max(1, chunk_frames(prompts[0], self.context)))
            longest = min(frames, chunk_frames(shortest, self.context))
            if kept.codes or chunks > 1:
                phases.append(sizes.conditioning(prompts[0] + longest + 1, chunks))
            passes = 2 * given(request.config.ode_steps) * chunks
            phases.append(
                sizes.solving(span_rows(prompts[0], longest if kept.codes else frames), prompts[0], longest, passes)
            )
        return [*phases, sound_estimate("sound", self.components.vae.config, frames)]

    def lossy(self, quantization: str) -> Sequence[str]:
        parts = self.quantizable(quantization)
        weights = quantized.lossy_parts({name: quantized.as_if_quantized(parts[name], quantization) for name in parts})
        return weights + ["key-value cache in int8"] * (self.request.kv_cache == "int8")

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        from backends.adapters.yue2.pipeline import generate  # Imports torch.

        return generate(self, run, out, scratch)
