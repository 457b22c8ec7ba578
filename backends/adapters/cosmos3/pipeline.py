"""Makes an image or one clip, with its sound and its actions."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from backends.adapters.components import guardrail
from backends.adapters.contract import Output
from backends.adapters.cosmos3.actions.files import write_actions
from backends.adapters.cosmos3.conditions import Conditions, StateLayout
from backends.adapters.cosmos3.given_frames import given_frames
from backends.adapters.cosmos3.job import ClipJob
from backends.adapters.cosmos3.prompts import checked_text
from backends.adapters.cosmos3.towers import Towers
from backends.adapters.request import given
from backends.adapters.steps import StepRun
from backends.adapters.video.held import HeldFrames
from backends.adapters.video.preview import preview
from backends.engine.audio_vae.decoder import decode_sound
from backends.engine.sampling.solver import Solver
from backends.engine.vae import codec
from backends.media.audio import save_sound
from backends.media.sound import Sound
from backends.media.spool import Spool
from backends.media.video import Frame


class Pipeline:
    """A method for each phase."""

    def __init__(self, job: ClipJob, step: StepRun, carried: Sequence[Frame] = ()) -> None:
        self._job = job
        self._step = step
        self._run = step.run
        self._carried = carried
        self._towers = Towers(job, step.run)
        sequence = job.sequence
        actions = job.actions
        self._layout = StateLayout(
            sequence.latent_shape,
            (job.components.transformer.config.sound_dim, sequence.sound_frames),
            (actions.count, actions.width) if actions and actions.rows is None else (0, 0),
        )
        self._solver = Solver(job.schedule, self._noise(), job.prompt_passes)
        self._notices = self._solver.keep_in(step.scratch)
        self._held = HeldFrames(None)
        self._sound: Sound | None = None
        self._unchecked: Spool | None = None

    def check_text(self) -> None:
        """The guardrail reads the prompt."""
        with self._run.phase("check_text") as phase:
            guardrail.check_text(checked_text(self._job.request.prompt), self._job.guardrail_double, phase.report)

    def quantize(self) -> None:
        """Gets the generation tower's weights under the plan's quantization."""
        self._towers.quantize()

    def read_prompts(self) -> None:
        """From the cache, or through the text tower."""
        self._towers.read_prompts()

    def encode(self) -> None:
        """The given frames. What the padding of an action job's canvas became is cut off."""
        vae = self._job.components.vae
        frames: Iterable[Tensor | Frame] = self._carried or given_frames(self._job)
        with self._run.phase("encode") as phase:
            latents = codec.encode(phase, vae.config, vae.weights, frames, self._job.given_frames)
        rows, columns = self._layout.video[2:]
        self._held = HeldFrames(latents[:, :, :rows, :columns], self._layout.video_of)

    def denoise(self) -> None:
        """Unless an interrupted run has taken every step."""
        job = self._job
        timesteps = self._solver.schedule.timesteps
        if self._solver.done == len(timesteps):
            return
        conditions = Conditions(
            job.sequence,
            self._layout,
            self._held.count,
            given(job.request.fps),
            timesteps,
            self._towers.texts,
            domain=job.actions.domain.number if job.actions else 0,
            given_actions=torch.tensor(job.actions.rows) if job.actions and job.actions.rows else None,
        )
        with self._run.phase("denoise") as phase:
            self._towers.denoise(phase, self._solver, conditions, self._held, self._show)

    def decode_sound(self) -> None:
        """Into the scratch folder, where it waits for its frames to pass the guardrail."""
        decoder = given(self._job.components.sound)
        with self._run.phase("sound") as phase:
            wave = decode_sound(phase, decoder.config, decoder.weights, self._layout.split(self._solver.latents)[1])
        path = self._step.scratch / "sound.wav"
        self._sound = Sound(save_sound(wave.numpy(), decoder.config.sample_rate, path, comment=self._job.request.tag))

    def decode(self) -> Output | None:
        """Writes the clip, or holds its frames for the guardrail."""
        vae = self._job.components.vae
        video = self._layout.video_of(self._solver.latents)
        with self._run.phase("decode") as phase:
            frames = codec.to_pixels(codec.decode(phase, vae.config, vae.weights, video), phase.device)
            if not self._job.is_guarded:
                return self._write(frames)
            self._unchecked = Spool(frames)
        return None

    def check_frames(self) -> Output:
        """Writes what the guardrail passes."""
        with self._run.phase("check_frames") as phase:
            return self._write(guardrail.check_frames(given(self._unchecked), self._job.guardrail_double, phase.report))

    def _noise(self) -> Tensor:
        """Drawn as diffusers draws it, for actions at the heads' full width."""
        generator = torch.Generator("cpu").manual_seed(given(self._job.request.seed))
        count, width = self._layout.actions
        video = torch.randn(self._layout.video, generator=generator)
        sound = torch.randn(self._layout.sound, generator=generator)
        actions = torch.randn(count, self._job.components.transformer.config.action_dim, generator=generator)
        return torch.cat([video.flatten(), sound.flatten(), actions[:, :width].flatten()])

    def _show(self, estimate: Tensor) -> None:
        if not self._job.is_guarded:  # Nothing is shown unchecked.
            self._run.listener.preview(preview(self._layout.video_of(estimate)))

    def _write(self, frames: Iterable[Frame]) -> Output:
        video, sound, actions = self._layout.split(self._solver.latents)
        latents = {"latents": video[None]}
        facts: dict[str, Any] = self._job.passes.facts()
        files = self._step.sink.write(frames, self._sound)
        if self._sound:
            latents["sound_latents"] = sound
            files.append(self._sound.path.replace(self._step.out / self._sound.path.name))
        if self._job.actions:
            action_files, facts["actions"] = self._write_actions(actions)
            files += action_files
        return Output(files, lambda: latents, self._notices, facts)

    def _write_actions(self, found: Tensor) -> tuple[list[Path], dict[str, Any]]:
        request = self._job.request
        clip = given(self._job.actions)
        about = {"mode": given(request.actions).mode, "domain": given(request.actions).domain, "fps": request.fps}
        files = write_actions(self._step.out, clip.rows or found.tolist(), clip.domain.column_names(clip.width), about)
        return files, about | {"file": files[0], "count": clip.count}
