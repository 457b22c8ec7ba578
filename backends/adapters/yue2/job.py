"""A checked song request with its files: its prompts, where its stages are kept, and which of them are there."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

from backends.adapters.request import given
from backends.adapters.yue2.arrangement import PLANNING_LYRICS, Arrangement, instrumental_style, section_tags
from backends.adapters.yue2.components import Components
from backends.adapters.yue2.config import ACOUSTIC_HALF, TOKEN_HALF
from backends.adapters.yue2.continuation import Continuation
from backends.adapters.yue2.protocol import TEXT_TOKENS, VOCABULARIES, Prompts
from backends.adapters.yue2.request import CONTEXT, Sampling, SongRequest
from backends.adapters.yue2.sheetsage.recording import Recording
from backends.adapters.yue2.stages import FORMAT_VERSION, Stages, Written, load_written
from backends.adapters.yue2.weights import Model
from backends.engine.weights.stored import Weight, paths_of
from backends.files import digest, fingerprint

BYTES_PER_TOKEN = 4
"""About what Qwen's tokens average."""


@dataclass(frozen=True)
class Kept:
    """The outputs that need not be made again."""

    score: Written | None
    """Before it is arranged."""
    codes: Written | None
    has_latents: bool


@dataclass(frozen=True)
class SongJob:
    """What the phases' estimates and the pipeline both go by."""

    request: SongRequest
    components: Components
    cache: Path
    supplied_score: Written | None = None
    """The request's or the take's. Empty with `cot` off, and None if it is to be written or transcribed."""
    recording: Recording | None = None
    continuation: Continuation | None = None
    context: int = CONTEXT
    notices: Sequence[str] = ()

    @cached_property
    def model(self) -> Model:
        return Model.of(self.components.model.config, self.components.model.weights)

    @property
    def writes_score(self) -> bool:
        """Whether the score is YuE2's own work in this job."""
        return self.supplied_score is None and self.recording is None

    @property
    def has_score_memory(self) -> bool:
        """Whether the song is written on from the cache that writing its score left."""
        return self.writes_score and not self.arrangement

    @property
    def kept_codes(self) -> list[int]:
        """Those of an earlier take, which the song starts with."""
        return self.continuation.codes if self.continuation else []

    @cached_property
    def arrangement(self) -> Arrangement:
        request = self.request
        if self.continuation and request.abc is None:  # The take's score has been arranged once already.
            earlier = self.continuation.take.request
            return Arrangement(request.transpose - earlier.transpose, request.instrumental and not earlier.instrumental)
        is_melody_cover = self.recording is not None and request.cot == "melody"
        return Arrangement(request.transpose, request.instrumental, drops_chords=is_melody_cover)

    @cached_property
    def prompts(self) -> Prompts:
        """The score is written from these, and so is any song but an instrumental."""
        request = self.request
        lyrics = given(request.lyrics)
        if request.instrumental and not lyrics.strip():
            lyrics = PLANNING_LYRICS
        return Prompts.of(request.cot, given(request.style), lyrics, self.encode)

    def song_prompts(self, score: Sequence[int]) -> Prompts:
        """For the arranged score."""
        if not self.request.instrumental:
            return self.prompts
        style = instrumental_style(given(self.request.style))
        return Prompts.of(self.request.cot, style, section_tags(self.decode(score)), self.encode)

    def branches(self, score: Sequence[int]) -> list[list[int]]:
        """What the song's tokens follow: one sequence, or with guidance two."""
        prompts = self.song_prompts(score)
        positive = prompts.positive(score)
        return [positive] if self.request.cfg_scale == 1 else [positive, prompts.negative(score)]

    def planned_prompts(self, score: Written | None) -> list[int]:
        """The length of each branch. A score that is still to be made counts at its longest."""
        longest = [0] * given(self.sampling("abc").max_tokens)
        ids = (self.arranged(score) or score).ids if score else longest
        return [len(branch) for branch in self.branches(ids)]

    def encode(self, text: str) -> list[int]:
        """Before the tokenizer is downloaded, only their number means anything."""
        if tokenizer := self.components.tokenizer:
            return tokenizer.encode(text)
        return [0] * (len(text.encode(errors="replace")) // BYTES_PER_TOKEN)

    def decode(self, ids: Sequence[int]) -> str:
        """Empty before the tokenizer is downloaded."""
        return self.components.tokenizer.decode(ids) if self.components.tokenizer else ""

    def arranged(self, score: Written) -> Written | None:
        """The score as it is sung. None if it cannot be read as one, and so cannot be changed."""
        if not self.arrangement:
            return score
        text = self.arrangement.of(self.request.abc or self.decode(score.ids))
        return None if text is None else Written(self.encode(text), score.is_truncated)

    def sampling(self, stage: str) -> Sampling:
        """For "abc" or "semantic"."""
        sampling: Sampling = getattr(self.request.config, stage)
        return sampling

    def quantizable(self, method: str) -> dict[str, dict[str, Weight]]:
        """The parts of the transformer that the job uses."""
        if self.request.stage == "plan" and not self.writes_score:
            return {}
        return self.model.quantizable(method, with_acoustic_half=self.request.stage == "audio")

    def stages(self, quantization: str, dtype: str) -> Stages:
        """Each key holds all that shapes its stage. What a request does not use adds nothing to it."""
        request = self.request
        files, token_updates, acoustic_updates = self._weight_keys
        weights = (files, self.model.config.model_dump(), quantization, dtype, *token_updates)
        transcription = self._transcription_key(dtype)
        source = self.supplied_score.ids if self.supplied_score else transcription or self.sampling("abc").model_dump()
        score = digest(FORMAT_VERSION, weights, request.kv_cache, request.seed, self.prompts.score, source)
        changes: list[object] = []
        if self.arrangement or request.instrumental:
            changes += [astuple(self.arrangement), request.instrumental]
        if self.continuation:
            changes.append(self.continuation.take.key(self.continuation.frames))
        codes = digest(score, request.cfg_scale, self.sampling("semantic").model_dump(), *changes)
        latents = digest(codes, request.config.ode_steps, self.context, request.speed, *acoustic_updates)
        songs = self.cache / "songs"
        return Stages(
            score=songs / f"{transcription or score}.json",
            score_memory=self.cache / "score-memories" / f"{score}.safetensors",
            codes=songs / f"{codes}.json",
            latents=songs / f"{latents}.safetensors",
        )

    def kept(self, quantization: str, dtype: str) -> Kept:
        """What the cache holds of it now."""
        stages = self.stages(quantization, dtype)
        codes = load_written(stages.codes, VOCABULARIES["semantic"].ids)
        lacks_memory = self.has_score_memory and not stages.score_memory.exists()
        score = self.supplied_score
        if score is None and (codes or self.request.stage == "plan" or not lacks_memory):
            score = load_written(stages.score, range(TEXT_TOKENS))
        if score is None or codes is None or not codes.ids:
            return Kept(score, None, False)
        return Kept(score, codes, stages.latents.exists())

    @property
    def update_keys(self) -> list[str]:
        """Identify both halves' LoRAs."""
        _, token_updates, acoustic_updates = self._weight_keys
        return [*token_updates, *acoustic_updates]

    @cached_property
    def _weight_keys(self) -> tuple[str, list[str], list[str]]:
        return self.model.files_key(), self.model.updates_key(TOKEN_HALF), self.model.updates_key(ACOUSTIC_HALF)

    def _transcription_key(self, dtype: str) -> str | None:
        """No seed, word or YuE2 weight enters it, so one transcription serves every take. It is kept as tokens."""
        if self.recording is None:
            return None
        weights = fingerprint(paths_of(given(self.components.transcriber).weights))
        vocabulary = self.components.tokenizer and self.components.tokenizer.key
        return digest(FORMAT_VERSION, "transcription", self.recording.key, weights, dtype, vocabulary)
