"""A song from top to bottom: score, tokens, latents, sound."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from backends.adapters.contract import Output
from backends.adapters.request import given
from backends.adapters.yue2.acoustics import load_field, midpoint_times
from backends.adapters.yue2.estimates import span_rows
from backends.adapters.yue2.protocol import FRAMES_PER_SECOND, MUSIC_END, VOCABULARIES, chunk_frames
from backends.adapters.yue2.stages import Written, save_written
from backends.adapters.yue2.task import SongTask
from backends.adapters.yue2.writer import Writer, load_writer
from backends.engine.audio_vae.decoder import decode_sound
from backends.engine.decoding.cache import KeyValueCache
from backends.engine.decoding.sampler import Rules
from backends.engine.planning.demand import chunks
from backends.engine.runtime import Run
from backends.engine.sampling import solver
from backends.engine.sampling.saver import Saver
from backends.engine.savepoint import load_tensors, save_state, save_tensors
from backends.errors import DeadEnd, PlanOutdated
from backends.files import replacing
from backends.media.audio import save_sound
from backends.units import clock_time


def generate(task: SongTask, run: Run, out: Path, scratch: Path) -> Output:
    request, found, song = task.request, task.components, Song(task, run, scratch)
    kept = task.kept(run.plan.quantization, run.plan.dtype)
    score, files = kept.score or song.write_score(), []
    if request.cot != "off":
        files.append(out / "score.abc")
        with replacing(files[0]) as path:
            path.write_bytes((request.abc or given(found.tokenizer).decode(score.ids)).encode(errors="replace"))
    if score.is_truncated:
        song.notices.append(
            f'The score was cut off at {len(score.ids):,} tokens. Raise its "max_tokens" to let it end.'
        )
    if request.stage == "plan":
        return Output(files, dict, song.notices, {"truncated": {"abc": score.is_truncated, "semantic": False}})

    codes = kept.codes or song.write_codes(score.ids)
    if codes.is_truncated:
        length = clock_time(len(codes.ids) / FRAMES_PER_SECOND)
        song.notices.append(f"The song was cut off at {length}, its longest length. Raise that to let it end.")
    prefix = task.prompts.positive(score.ids)
    latents = song.kept(song.stages.latents)["latents"] if kept.has_latents else song.solve(prefix, codes.ids)
    with run.phase("sound") as phase:
        wave, rate = (
            decode_sound(phase, found.vae.config, found.vae.weights, latents.T),
            found.vae.config.sample_rate,
        )
        files.insert(0, save_sound(wave.numpy(), rate, out / f"audio.{request.format}", request.id, request.tag))
    facts = {"sample_rate": rate, "audio_seconds": round(wave.shape[1] / rate, 3)}
    truncated = {"abc": score.is_truncated, "semantic": codes.is_truncated}
    return Output(files, lambda: {"latents": latents}, song.notices, facts | {"truncated": truncated})


def rules_of(task: SongTask, stage: str) -> Rules:
    vocabulary, is_song = VOCABULARIES[stage], stage == "semantic"
    return Rules(
        **task.sampling(stage).model_dump(),
        end=vocabulary.end - vocabulary.ids.start,
        forbidden=vocabulary.forbidden,
        guidance=given(task.request.cfg_scale) if is_song else 1.0,
        always_kept=3 if task.request.cot == "off" else 1,
    )


class Song:
    """The three stages that use the transformer. Each keeps its output."""

    def __init__(self, task: SongTask, run: Run, scratch: Path) -> None:
        self._task, self._run, self._savepoint = task, run, scratch / "solver.safetensors"
        self._model = task.model.replacing(run.quantized(task.quantizable(run.plan.quantization)))
        self._seed, self._is_8_bit = given(task.request.seed), task.request.kv_cache == "int8"
        self._left_by_codes: KeyValueCache | None = None
        self.notices: list[str] = []
        self.stages = task.stages(run.plan.quantization, run.plan.dtype)
        self._score_checkpoint, self._codes_checkpoint = (
            scratch / self.stages.score.stem,
            scratch / self.stages.codes.stem,
        )
        self.stages.mark_used()
        self.stages.trim()

    def kept(self, path: Path) -> dict[str, Tensor]:
        tensors = load_tensors(path)
        if tensors is None:
            path.unlink(missing_ok=True)
            raise PlanOutdated("A kept stage of this song was damaged and has been removed. Run the job again.")
        return tensors

    def write_score(self) -> Written:
        prompt, rules = self._task.prompts.score, rules_of(self._task, "abc")
        capacities = [span_rows(len(prompt), rules.max_tokens)]
        with self._run.phase("score") as phase, load_writer(phase, self._model, capacities, self._is_8_bit) as writer:
            writer.read(prompt[:-1])
            score = writer.write(
                "abc",
                [prompt],
                rules,
                self._seed,
                lambda count: phase.report(count / rules.max_tokens, f"{count} tokens"),
                self._noting_resumption(self._score_checkpoint, "score"),
            )
            save_tensors(self.stages.score_memory, writer.cache.state(len(prompt) + len(score.ids) - 1))
        save_written(self.stages.score, score)
        return score

    def write_codes(self, score: list[int]) -> Written:
        task = self._task
        prompts, rules = task.branches(score), rules_of(task, "semantic")
        capacities = [span_rows(len(prompt), rules.max_tokens) for prompt in prompts]

        def report(count: int) -> None:
            times = (clock_time(frames / FRAMES_PER_SECOND) for frames in (count, rules.max_tokens))
            phase.report(count / rules.max_tokens, " of at most ".join(times))

        with self._run.phase("tokens") as phase, load_writer(phase, self._model, capacities, self._is_8_bit) as writer:
            self._read_prompts(writer, prompts)
            token_checkpoint = self._noting_resumption(self._codes_checkpoint, "song")
            codes = writer.write("semantic", prompts, rules, self._seed, report, token_checkpoint)
            if not codes.ids:
                raise DeadEnd('The song ended before its first note. Try another seed, or raise "min_tokens".')
            if len(codes.ids) <= chunk_frames(len(prompts[0]), task.context):
                # With the last code and the end token, this cache is the solver's conditioning.
                whole = [*prompts[0], *codes.ids, MUSIC_END]
                writer.read(whole, known=len(whole) - 2)
                writer.cache.keep_first_branch(len(whole))
                self._left_by_codes = writer.cache
        save_written(self.stages.codes, codes)
        return codes

    def _read_prompts(self, writer: Writer, prompts: list[list[int]]) -> None:
        known = writer.cache.restore(self.kept(self.stages.score_memory)) if self._task.supplied_score is None else 0
        for branch, prompt in enumerate(prompts):
            writer.read(prompt[:-1], 0 if branch else known, branch)

    def _noting_resumption(self, token_checkpoint: Path, what: str) -> Path:
        self.notices += [f"Resumed writing the {what}."] * any(token_checkpoint.glob("0.*"))
        return token_checkpoint

    def solve(self, prefix: list[int], codes: list[int]) -> Tensor:
        steps, generator = given(self._task.request.config.ode_steps), torch.Generator("cpu").manual_seed(self._seed)
        latents, done = torch.randn(len(codes), self._model.config.latent_dim, generator=generator), 0
        parts = chunks(0, len(codes), chunk_frames(len(prefix), self._task.context))
        if saved := load_tensors(self._savepoint):
            latents, done = saved["latents"].clone(), int(saved["done"])
            self.notices.append(f"Resumed after step {done} of {steps * len(parts)}.")
        for number, part in enumerate(parts):
            if left := range(max(done, number * steps), (number + 1) * steps):
                cache = self._left_by_codes or self._condition(prefix, codes[part], is_whole=len(parts) == 1)
                self._left_by_codes = None
                self._solve_chunk(latents, part, cache, len(prefix), left, steps * len(parts))
                del cache
        save_tensors(self.stages.latents, {"latents": latents})
        return latents

    def _solve_chunk(
        self, latents: Tensor, part: slice, cache: KeyValueCache, prefix_tokens: int, left: range, total: int
    ) -> None:
        steps, frames = given(self._task.request.config.ode_steps), part.stop - part.start

        def report(fraction: float) -> None:
            phase.report((step + fraction) / total, f"step {step + 1} of {total}")

        sizes = prefix_tokens + frames + 1, frames, midpoint_times(steps)
        with (
            self._run.phase("solve") as phase,
            load_field(phase, self._model, cache, *sizes) as field,
            Saver(solver.SAVE_EVERY_SECONDS) as saver,
        ):
            state = latents[part].to(phase.device.torch)
            for step in left:
                latents[part] = state = field.midpoint_step(state, step % steps, report)
                if not latents[part].isfinite().all():
                    raise DeadEnd(
                        f"Solver step {step + 1} gave NaN. Try --dtype bfloat16, or download the model again."
                    )
                saver.offer(
                    partial(save_state, self._savepoint, {"latents": latents.clone(), "done": torch.tensor(step + 1)})
                )

    def _condition(self, prefix: list[int], codes: list[int], is_whole: bool) -> KeyValueCache:
        """If an earlier run of this job wrote the codes, from the rows that it left, which would have been used."""
        ids, known = [*prefix, *codes, MUSIC_END], 0
        can_read_prefix = self._task.supplied_score is not None or self.stages.score_memory.exists()
        with (
            self._run.phase("condition") as phase,
            load_writer(phase, self._model, [len(ids)], self._is_8_bit) as writer,
        ):
            if is_whole and can_read_prefix and self._codes_checkpoint.exists():
                self._read_prompts(writer, [prefix])
                rows, first_id = (
                    writer.token_checkpoint(self._codes_checkpoint, [prefix]).restore(len(codes)),
                    VOCABULARIES["semantic"].ids.start,
                )
                known = len(prefix) - 1 + len(codes) * ([first_id + row for row in rows] == codes)
            writer.read(ids, known, report=phase.report)
        return writer.cache
