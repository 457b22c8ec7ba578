"""A song from top to bottom: score, tokens, latents, sound. Each stage keeps its output in the cache."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from backends.adapters.contract import Output
from backends.adapters.request import given
from backends.adapters.yue2.estimates import span_rows
from backends.adapters.yue2.job import SongJob
from backends.adapters.yue2.protocol import FRAMES_PER_SECOND, MUSIC_END, VOCABULARIES, chunk_frames
from backends.adapters.yue2.score_input import length_notices
from backends.adapters.yue2.settings import check_length
from backends.adapters.yue2.sheetsage import pipeline as sheetsage
from backends.adapters.yue2.sheetsage.notation import score_of
from backends.adapters.yue2.solving import Chunk, Solution
from backends.adapters.yue2.stages import FORMAT_VERSION, Written, authorship_path, save_written
from backends.adapters.yue2.take import TAKE_FILE, save_take
from backends.adapters.yue2.writer import Assignment, Writer, load_writer
from backends.engine.audio_vae.decoder import decode_sound
from backends.engine.decoding.cache import KeyValueCache
from backends.engine.decoding.sampler import Rules
from backends.engine.runtime import Phase, Run
from backends.engine.savepoint import load_tensors, save_tensors
from backends.errors import DeadEnd, PlanOutdated
from backends.files import replacing, write_json
from backends.media.audio import save_sound
from backends.media.score import midi_bytes, read_abc, write_abc
from backends.units import clock_time


def rules_of(job: SongJob, stage: str) -> Rules:
    """How "abc" or "semantic" chooses its tokens."""
    vocabulary = VOCABULARIES[stage]
    return Rules(
        **job.sampling(stage).model_dump(),
        end=vocabulary.end - vocabulary.ids.start,
        forbidden=vocabulary.forbidden,
        guidance=given(job.request.cfg_scale) if stage == "semantic" else 1.0,
        always_kept=3 if job.request.cot == "off" else 1,
    )


class Pipeline:
    """One method for each phase, in the order of `SongTask.phases`. It starts with what the cache holds."""

    def __init__(self, job: SongJob, run: Run, out: Path, scratch: Path) -> None:
        self._job = job
        self._run = run
        self._out = out
        self._scratch = scratch
        self._model = job.model
        self._seed = given(job.request.seed)
        self._stages = job.stages(run.plan.quantization, run.plan.dtype)
        self._stages.mark_used()
        self._stages.trim()
        kept = job.kept(run.plan.quantization, run.plan.dtype)
        self.score = kept.score
        self.codes = kept.codes
        self.latents: Tensor | None = None
        self._planned_prompts = job.planned_prompts(kept.score)
        self._heard: list[Tensor] = []
        self._solving: tuple[Solution, Chunk] | None = None
        self._conditioning: KeyValueCache | None = None
        self._files: list[Path] = []
        self._facts: dict[str, Any] = {"midi": None}
        self._notices: list[str] = []

    def quantize(self) -> None:
        """Takes the weights under the plan's quantization, making them if they are not cached."""
        self._model = self._model.replacing(self._run.quantized(self._job.quantizable(self._run.plan.quantization)))

    def listen(self) -> None:
        """Encodes the recording that is to be covered."""
        self._require_planned("listen")
        self._heard = sheetsage.listen(self._run, given(self._job.components.transcriber), given(self._job.recording))

    def transcribe(self) -> None:
        """Writes down what was heard, chords and all."""
        recording = given(self._job.recording)
        transcript = sheetsage.transcribe(self._run, given(self._job.components.transcriber), recording, self._heard)
        self._heard = []
        text = write_abc(score_of(transcript.events, transcript.known_seconds))
        self.score = Written(self._job.encode(text), is_truncated=transcript.known_seconds < recording.seconds)
        save_written(self._stages.score, self.score)

    def write_score(self) -> None:
        """Has YuE2 compose one."""
        prompt = self._job.prompts.score
        rules = rules_of(self._job, "abc")
        assignment = Assignment("abc", [prompt], rules, self._seed, self._checkpoint(self._stages.score))
        self._note_resumption(assignment, "score")
        with self._phase("score") as phase, self._writer(phase, [span_rows(len(prompt), rules.max_tokens)]) as writer:
            writer.read(prompt[:-1])
            score = writer.write(assignment, lambda count: phase.report(count / rules.max_tokens, f"{count} tokens"))
            save_tensors(self._stages.score_memory, writer.cache.state(len(prompt) + len(score.ids) - 1))
        save_written(self._stages.score, score)
        self.score = score

    def arrange(self) -> Output:
        """Makes the request's changes to the score, and saves it as ABC and MIDI. A job may end here."""
        job = self._job
        score = job.arranged(given(self.score))
        if score is None:
            score = given(self.score)
            self._notices.append('YuE2\'s score cannot be read, so its notes were not changed. Try another "seed".')
        self.score = score
        if job.request.cot != "off":
            self._save_score(job.decode(score.ids) if job.arrangement or not job.request.abc else job.request.abc)
        if score.is_truncated and job.recording:
            self._notices.append(
                "The recording has more notes than the transcriber can write, so its score ends early."
            )
        elif score.is_truncated and job.continuation:
            self._notices.append(
                'The take\'s score was cut off, and the song may end with it. Give a whole one as "abc".'
            )
        elif score.is_truncated:
            self._notices.append(
                f'The score was cut off at {len(score.ids):,} tokens. Raise its "max_tokens" to let it end.'
            )
        if job.request.stage == "audio":
            check_length(job.request, len(job.song_prompts(score.ids).score), len(score.ids))
            if len(job.branches(score.ids)[0]) > self._planned_prompts[0]:
                raise PlanOutdated("The score is longer than was planned for. Run the job again.")
        truncated = {"abc": score.is_truncated, "semantic": False}
        return Output(self._files, dict, self._notices, self._facts | {"truncated": truncated})

    def write_codes(self) -> None:
        """Has YuE2 sing the score as codec tokens, after any that are kept of an earlier take."""
        job = self._job
        prompts = job.branches(given(self.score).ids)
        rules = rules_of(job, "semantic")
        folder = self._checkpoint(self._stages.codes)
        assignment = Assignment("semantic", prompts, rules, self._seed, folder, job.kept_codes)
        self._note_resumption(assignment, "song")
        opened = len(assignment.opening)

        def report(count: int) -> None:
            times = (clock_time(frames / FRAMES_PER_SECOND) for frames in (count, rules.max_tokens))
            phase.report((count - opened) / (rules.max_tokens - opened), " of at most ".join(times))

        capacities = [span_rows(len(prompt), rules.max_tokens) for prompt in prompts]
        with self._phase("tokens") as phase, self._writer(phase, capacities) as writer:
            self._read_prompts(writer, assignment.known)
            codes = writer.write(assignment, report)
            if not codes.ids:
                raise DeadEnd('The song ended before its first note. Try another seed, or raise "min_tokens".')
            if len(codes.ids) <= chunk_frames(len(prompts[0]), job.context):
                # With the last code and the end token, this cache is the solver's conditioning.
                whole = [*prompts[0], *codes.ids, MUSIC_END]
                writer.read(whole, known=len(whole) - 2)
                writer.cache.keep_first_branch(len(whole))
                self._conditioning = writer.cache
        save_written(self._stages.codes, codes)
        self.codes = codes

    def chunks(self) -> Iterator[None]:
        """Yields once for each chunk that is still to be solved, and keeps the latents after the last."""
        job = self._job
        kept = torch.empty(0, self._model.config.latent_dim)
        if job.continuation:
            kept = torch.tensor(job.continuation.take.latents[: job.continuation.frames])
        size = chunk_frames(len(self._prompt()), job.context)
        steps = given(job.request.config.ode_steps)
        solution = Solution(
            len(given(self.codes).ids), kept, size, steps, self._seed, self._scratch / "solver.safetensors"
        )
        if solution.resumed_after:
            self._notices.append(f"Resumed after step {solution.resumed_after} of {solution.total_steps}.")
        for chunk in solution.chunks():
            self._solving = solution, chunk
            yield
        self._conditioning = None
        self.latents = solution.result()
        save_tensors(self._stages.latents, {"latents": self.latents})

    def condition(self) -> None:
        """Reads the chunk's codes into a cache, unless writing them has just left one."""
        if self._conditioning:
            return
        _, chunk = given(self._solving)
        codes = given(self.codes).ids
        ids = [*self._prompt(), *codes[chunk.frames], MUSIC_END]
        with self._phase("condition") as phase, self._writer(phase, [len(ids)]) as writer:
            known = self._restore_written(writer) if codes[chunk.frames] == codes else 0
            writer.read(ids, known, report=phase.report)
        self._conditioning = writer.cache

    def solve(self) -> None:
        """Takes the chunk from noise to latents."""
        solution, chunk = given(self._solving)
        with self._phase("solve") as phase:
            solution.solve(phase, self._model, chunk, given(self._conditioning), len(self._prompt()))
            self._conditioning = None

    def decode(self) -> Output:
        """Writes the sound, and beside it the take that a later job can go on from."""
        request = self._job.request
        vae = self._job.components.vae
        rate = vae.config.sample_rate
        score = given(self.score)
        codes = given(self.codes)
        latents = self._cached(self._stages.latents)["latents"] if self.latents is None else self.latents
        with self._phase("sound") as phase:
            wave = decode_sound(phase, vae.config, vae.weights, latents.T)  # [speakers, samples]
            sound = save_sound(wave.numpy(), rate, self._out / f"audio.{request.format}", request.id, request.tag)
        length = clock_time(len(codes.ids) / FRAMES_PER_SECOND)
        if codes.is_truncated:
            self._notices.append(
                f"The song was cut off at {length}, its longest length. Continue it, or raise that, to let it end."
            )
        elif len(codes.ids) == len(self._job.kept_codes):
            self._notices.append(f"YuE2 ended the song at {length} without adding to it. Keep less of the take.")
        facts = {
            "sample_rate": rate,
            "audio_seconds": round(wave.shape[1] / rate, 3),
            "truncated": {"abc": score.is_truncated, "semantic": codes.is_truncated},
            "take": save_take(self._out / TAKE_FILE, request, score, codes, latents.numpy()),
        }
        return Output([sound, *self._files], lambda: {"latents": latents}, self._notices, self._facts | facts)

    def _save_score(self, text: str) -> None:
        job = self._job
        self._files.append(self._out / "score.abc")
        with replacing(self._files[-1]) as path:
            path.write_bytes(text.encode(errors="replace"))
        if job.writes_score:
            write_json(authorship_path(job.cache, text), {"version": FORMAT_VERSION})
        if score := read_abc(text).score:
            self._facts["midi"] = self._out / "score.mid"
            with replacing(self._facts["midi"]) as path:
                path.write_bytes(midi_bytes(score))
        if job.recording and job.request.stage == "audio":
            self._notices += length_notices(score, given(job.sampling("semantic").max_tokens))

    def _prompt(self) -> list[int]:
        return self._job.branches(given(self.score).ids)[0]

    def _require_planned(self, name: str) -> None:
        if not self._run.has_phase(name):
            raise PlanOutdated("A kept stage of this song has been removed since it was planned. Run the job again.")

    def _phase(self, name: str) -> AbstractContextManager[Phase]:
        self._require_planned(name)
        return self._run.phase(name)

    def _writer(self, phase: Phase, capacities: list[int]) -> AbstractContextManager[Writer]:
        return load_writer(phase, self._model, capacities, self._job.request.kv_cache == "int8")

    def _checkpoint(self, stage: Path) -> Path:
        return self._scratch / stage.stem

    def _note_resumption(self, assignment: Assignment, what: str) -> None:
        if any(assignment.folder.glob("0.*")):
            self._notices.append(f"Resumed writing the {what}.")

    def _cached(self, path: Path) -> dict[str, Tensor]:
        tensors = load_tensors(path)
        if tensors is None:
            path.unlink(missing_ok=True)
            raise PlanOutdated("A kept stage of this song was damaged and has been removed. Run the job again.")
        return tensors

    def _read_prompts(self, writer: Writer, prompts: list[list[int]]) -> None:
        known = writer.cache.restore(self._cached(self._stages.score_memory)) if self._job.has_score_memory else 0
        for branch, prompt in enumerate(prompts):
            writer.read(prompt[:-1], 0 if branch else known, branch)

    def _restore_written(self, writer: Writer) -> int:
        """Fills the cache with the rows that an interrupted run left, and would have solved with. Returns how many."""
        folder = self._checkpoint(self._stages.codes)
        if not folder.exists() or (self._job.has_score_memory and not self._stages.score_memory.exists()):
            return 0
        prompt = [*self._prompt(), *self._job.kept_codes]
        written = given(self.codes).ids[len(self._job.kept_codes) :]
        self._read_prompts(writer, [prompt])
        rows = writer.token_checkpoint(folder, [prompt]).restore(len(written))
        is_whole = [VOCABULARIES["semantic"].ids[row] for row in rows] == written
        return len(prompt) - 1 + (len(written) if is_whole else 0)
