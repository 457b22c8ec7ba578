"""A song's phases, what they need, and what is lossy in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from backends.adapters.contract import Context, Download, Output
from backends.adapters.phases import Phases, PhaseSpec, Rounds, estimates_of, run_phases
from backends.adapters.request import Request, given
from backends.adapters.video.clip import WEIGHTED_WORDS
from backends.adapters.yue2.components import find_components
from backends.adapters.yue2.continuation import Continuation
from backends.adapters.yue2.estimates import Sizes, span_rows
from backends.adapters.yue2.job import Kept, SongJob
from backends.adapters.yue2.protocol import chunk_frames
from backends.adapters.yue2.request import SongRequest
from backends.adapters.yue2.score_input import check_score, length_notices, with_score_text
from backends.adapters.yue2.settings import check_length, check_sources, fill_in
from backends.adapters.yue2.sheetsage.estimates import listening_estimate, transcribing_estimate
from backends.adapters.yue2.sheetsage.recording import open_recording
from backends.adapters.yue2.stages import Written
from backends.engine.decoding.side_updates import is_merged_for_each_token
from backends.engine.planning.demand import PhaseDemand
from backends.engine.weights import quantized
from backends.engine.weights.stored import TYPE_OF_DTYPE, paths_of
from backends.files import digest, fingerprint
from backends.media.score import read_abc

if TYPE_CHECKING:
    from backends.adapters.yue2.pipeline import Pipeline
    from backends.engine.runtime import Phase, Run


def prepare(request: Request, context: Context) -> "SongTask":
    """Checks a request and its score, recording or take, finds its files and fills in its defaults."""
    assert isinstance(request, SongRequest)
    check_sources(request)
    request, notices = with_score_text(request, context.cache)
    if continuation := Continuation.of(request):
        request, ignored = continuation.under(request)
        request, raised = continuation.with_room(fill_in(request))
        notices += [*ignored, *raised, *continuation.notices(request)]
    else:
        request = fill_in(request)
    recording = open_recording(request.cover) if request.cover else None
    found = find_components(request, context)
    task = SongTask(request, found, context.cache, recording=recording, continuation=continuation)
    task = replace(task, supplied_score=_supplied_score(task))

    score = task.supplied_score and (task.arranged(task.supplied_score) or task.supplied_score)
    check_length(request, len(task.song_prompts(score.ids if score else []).score), len(score.ids) if score else None)
    if request.abc:
        notices += check_score(request, request.abc)
        if request.stage == "audio":
            notices += length_notices(read_abc(request.abc).score, given(task.sampling("semantic").max_tokens))
    if recording and request.stage == "audio" and not (request.instrumental or given(request.lyrics).strip()):
        notices.append('A recording\'s words are not written down. Give them as "lyrics", or set "instrumental".')
    if weighted := WEIGHTED_WORDS.search(given(request.style)):
        notices.append(f"YuE2 reads {weighted[0][-60:]} in the style as plain text: weights on words have no effect.")
    return replace(task, notices=(*notices, *found.notices, *_slow_weight_notices(task)))


def _supplied_score(job: SongJob) -> Written | None:
    if job.request.abc is not None:
        return Written(job.encode(job.request.abc))
    if job.continuation:
        return job.continuation.take.score
    return Written([]) if job.request.cot == "off" else None


def _slow_weight_notices(job: SongJob) -> list[str]:
    if not any(map(is_merged_for_each_token, job.quantizable("none").get("token half", {}).values())):
        return []
    return [
        "The token half's weights are rebuilt for every token, which takes many times as long. That is the price "
        "of a DoRA, a LoHa, a difference or block scales there; a plain LoRA, a LoKr and int8 cost little."
    ]


@dataclass(frozen=True)
class SongTask(SongJob):
    """The `Task` of a song."""

    @property
    def downloads(self) -> Sequence[Download]:
        return self.components.downloads

    def require_tools(self) -> None:
        """Everything that a song needs is in requirements.txt."""

    def weights_key(self) -> str:
        """Identifies the weights, LoRAs included."""
        found = self.components
        paths = paths_of(found.model.weights) | paths_of(found.vae.weights)
        if found.transcriber:
            paths |= paths_of(found.transcriber.weights)
        return digest(fingerprint(paths), *self.update_keys)

    def lossy(self, quantization: str) -> Sequence[str]:
        """The quantized halves, and the cache."""
        parts = self.quantizable(quantization)
        lossy = quantized.lossy_parts({name: quantized.as_if_quantized(parts[name], quantization) for name in parts})
        if self.request.kv_cache == "int8":
            lossy.append("key-value cache in int8")
        return lossy

    def phases(self, quantization: str, dtype: str) -> Phases["Pipeline"]:
        """Quantize, get a score, write the tokens, solve them chunk by chunk, decode. Kept stages are not planned."""
        kept = self.kept(quantization, dtype)
        parts = self.quantizable(quantization)
        pending = quantized.still_to_quantize(parts, quantization, self.cache)
        model = self.model.replacing({name: quantized.as_if_quantized(parts[name], quantization) for name in parts})
        sizes = Sizes(model, TYPE_OF_DTYPE[dtype], self.request.kv_cache == "int8", self.request.speed != "exact")
        quantizing = quantized.quantizing_estimate(pending, quantization) if pending else None
        scoring: Phases[Pipeline] = [
            PhaseSpec(quantizing, lambda pipeline: pipeline.quantize()),
            *([] if kept.score else self._making_score(sizes, dtype)),
            PhaseSpec(None, lambda pipeline: pipeline.arrange()),
        ]
        return scoring if self.request.stage == "plan" else [*scoring, *self._singing(sizes, kept)]

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        """The estimates of its phases."""
        return estimates_of(self.phases(quantization, dtype)) or [PhaseDemand.of_nothing("score")]

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        """Imports torch."""
        from backends.adapters.yue2.pipeline import Pipeline

        pipeline = Pipeline(self, run, out, scratch)
        return run_phases(self.phases(run.plan.quantization, run.plan.dtype), pipeline)

    def _making_score(self, sizes: Sizes, dtype: str) -> list[PhaseSpec["Pipeline"]]:
        if self.recording is None:
            estimate = self._writing(sizes, "score", "abc", [len(self.prompts.score)])
            return [PhaseSpec(estimate, lambda pipeline: pipeline.write_score())]
        transcriber = given(self.components.transcriber)

        def rehearse(phase: "Phase") -> None:
            from backends.adapters.yue2.sheetsage.pipeline import rehearse_listening

            rehearse_listening(phase, transcriber)

        listening = replace(listening_estimate(transcriber, self.recording, dtype), rehearse=rehearse)
        return [
            PhaseSpec(listening, lambda pipeline: pipeline.listen()),
            PhaseSpec(
                transcribing_estimate(transcriber, self.recording, dtype), lambda pipeline: pipeline.transcribe()
            ),
        ]

    def _singing(self, sizes: Sizes, kept: Kept) -> Phases["Pipeline"]:
        """A stage that has not run is counted at its longest."""
        prompts = self.planned_prompts(kept.score)
        frames = len(kept.codes.ids) if kept.codes else given(self.sampling("semantic").max_tokens)
        phases: list[PhaseSpec[Pipeline] | Rounds[Pipeline]] = []
        if kept.codes is None:
            estimate = self._writing(sizes, "tokens", "semantic", prompts, len(self.kept_codes))
            phases.append(PhaseSpec(estimate, lambda pipeline: pipeline.write_codes()))
        if not kept.has_latents:
            phases.append(self._solving(sizes, kept, prompts[0], frames))
        decoding = sizes.decoding(self.components.vae.config, frames)
        return [*phases, PhaseSpec(decoding, lambda pipeline: pipeline.decode())]

    def _writing(self, sizes: Sizes, name: str, stage: str, prompts: list[int], opening: int = 0) -> PhaseDemand:
        def rehearse(phase: "Phase") -> None:
            from backends.adapters.yue2.pipeline import rules_of
            from backends.adapters.yue2.writer import rehearse_step

            rehearse_step(phase, sizes.model, sizes.has_8_bit_cache, stage, prompts, rules_of(self, stage))

        estimate = sizes.writing(name, stage, prompts, given(self.sampling(stage).max_tokens), opening)
        return replace(estimate, rehearse=rehearse)

    def _solving(self, sizes: Sizes, kept: Kept, prefix: int, frames: int) -> Rounds["Pipeline"]:
        size = max(1, chunk_frames(prefix, self.context))
        chunks = -(-frames // size)
        # A shorter score leaves room for a longer chunk.
        shortest_prefix = prefix if kept.score else len(self.branches([])[0])
        longest = min(frames, chunk_frames(shortest_prefix, self.context))
        to_solve = max(1, chunks - len(self.kept_codes) // size)
        passes = 2 * given(self.request.config.ode_steps) * to_solve
        # Writing a song of one chunk leaves the cache that the solver needs.
        conditioning = sizes.conditioning(prefix + longest + 1, to_solve) if kept.codes or chunks > 1 else None
        cache_rows = span_rows(prefix, longest if kept.codes else frames)

        def rehearse(phase: "Phase") -> None:
            from backends.adapters.yue2.acoustics import rehearse_pass

            rehearse_pass(phase, sizes.model, cache_rows, sizes.has_8_bit_cache, prefix, longest)

        solving = replace(sizes.solving(cache_rows, prefix, longest, passes), rehearse=rehearse)
        return Rounds(
            lambda pipeline: pipeline.chunks(),
            [
                PhaseSpec(conditioning, lambda pipeline: pipeline.condition()),
                PhaseSpec(solving, lambda pipeline: pipeline.solve()),
            ],
        )
