"""A Cosmos 3 job from top to bottom."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from backends.adapters.components import guardrail
from backends.adapters.contract import Output
from backends.adapters.cosmos3.config import GENERATION
from backends.adapters.cosmos3.prompts import as_caption
from backends.adapters.cosmos3.task import CosmosTask
from backends.adapters.cosmos3.transformer import Conditions, load_generation_tower, text_keys_and_values
from backends.adapters.request import given
from backends.adapters.video.preview import preview
from backends.engine.audio_vae.decoder import decode_sound
from backends.engine.prompt_cache import read_prompts
from backends.engine.runtime import Phase, Run
from backends.engine.sampling.solver import Solver
from backends.engine.vae import codec
from backends.engine.weights.stored import Weights
from backends.media.audio import save_sound
from backends.media.images import open_image
from backends.media.spool import Spool
from backends.media.video import Frame, Sound, write_frames
from backends.media.video_input import end_frames


def generate(task: CosmosTask, run: Run, out: Path, scratch: Path) -> Output:
    request, found = task.request, task.components
    if request.guardrail:
        with run.phase("check_text"):
            caption = as_caption(request.prompt)  # Escapes in JSON would hide words from the check.
            text = request.prompt if caption is None else json.dumps(caption, ensure_ascii=False)
            guardrail.check_text(text, task.guardrail_double)
    weights = found.transformer.weights | run.quantized({"tower": task.tower_weights(GENERATION)})["tower"]
    texts = _read_prompts(task, run)
    picture, sound, notices = _denoise(task, run, weights, texts, _encode_given_frames(task, run), scratch)

    latents, wav = {"latents": picture[None]}, None
    if found.sound:
        with run.phase("sound") as phase:
            wave = decode_sound(phase, found.sound.config, found.sound.weights, sound)
        latents["sound_latents"] = sound
        wav = save_sound(wave.numpy(), found.sound.config.sample_rate, scratch / "sound.wav", comment=request.tag)

    def save(frames: Iterable[Frame]) -> Path:
        return write_frames(
            frames, out, request.video_format, given(request.fps), Sound(wav) if wav else None, comment=request.tag
        )

    with run.phase("decode") as phase:
        frames = codec.to_pixels(codec.decode(phase, found.vae.config, found.vae.weights, picture), phase.device)
        decoded = Spool(frames) if request.guardrail else save(frames)
    if isinstance(decoded, Spool):
        with run.phase("check_frames") as phase:
            decoded = save(guardrail.check_frames(decoded, task.guardrail_double, phase.report))
    files = [decoded, *([wav.replace(out / wav.name)] if wav else [])]
    return Output(files, lambda: latents, notices, task.passes.facts())


def _read_prompts(task: CosmosTask, run: Run) -> list[Tensor]:
    model = task.components.transformer

    def compute(phase: Phase, prompts: list[list[int]]) -> list[dict[str, Tensor]]:
        return [{"keys_and_values": each} for each in text_keys_and_values(phase, model.config, model.weights, prompts)]

    entries = read_prompts(run, task.token_ids, lambda ids: task.text_path(ids, run.plan.dtype), compute)
    return [entry["keys_and_values"] for entry in entries]


def _encode_given_frames(task: CosmosTask, run: Run) -> Tensor | None:
    request, vae, size = task.request, task.components.vae, (task.request.clip.width, task.request.clip.height)
    if request.image:
        frames = [_cover(open_image(request.image), *size)]
    elif request.video:
        pictures = end_frames(request.video, task.given_frames, given(request.video_keep), "video")
        if request.recipe == "diffusers":
            frames = [torch.from_numpy(np.array(each.resize(size, Image.Resampling.BILINEAR))) for each in pictures]
        else:
            frames = [_cover(picture, *size) for picture in pictures]
    else:
        return None
    with run.phase("encode") as phase:
        return codec.encode(phase, vae.config, vae.weights, [frame / 127.5 - 1 for frame in frames], len(frames))


def _cover(picture: Image.Image, width: int, height: int) -> Tensor:
    """Scaled to cover the size and cropped in the centre, with the filter that the model's own code uses."""
    scale = max(width / picture.width, height / picture.height)
    rows, columns = math.ceil(scale * picture.height), math.ceil(scale * picture.width)
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None].float()
    pixels = F.interpolate(pixels, (rows, columns), mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    top, left = round((rows - height) / 2), round((columns - width) / 2)
    return pixels[top : top + height, left : left + width].round().clamp(0, 255)


def _denoise(
    task: CosmosTask, run: Run, weights: Weights, texts: list[Tensor], start: Tensor | None, scratch: Path
) -> tuple[Tensor, Tensor, list[str]]:
    request, found = task.request, task.components
    config, shape = found.transformer.config, request.clip.latent_shape(found.vae.config)
    generator = torch.Generator("cpu").manual_seed(given(request.seed))
    noise = [torch.randn(each, generator=generator) for each in (shape, (config.sound_dim, task.sound_frames))]
    given_frames = 0 if start is None else start.shape[1]
    if start is not None:
        noise[0][:, :given_frames] = start
    schedule, flat = task.schedule, torch.cat([part.flatten() for part in noise])
    solver = Solver(schedule, flat, task.passes)
    notices = solver.keep_in(scratch)
    latent_fps = given(request.fps) / found.vae.config.time_stride
    conditions = Conditions(shape, given_frames, latent_fps, task.sound_frames, schedule.timesteps, texts)

    def show(estimate: Tensor) -> None:
        if not request.guardrail:  # With it on, nothing is shown unchecked.
            run.listener.preview(preview(conditions.split(estimate)[0]))

    steps = range(len(schedule.timesteps))
    if solver.done < steps.stop:
        with run.phase("denoise") as phase, load_generation_tower(phase, config, weights, conditions) as tower:
            solver.advance(phase, steps, tower.predict, given(request.guidance), show)
    return *conditions.split(solver.latents), notices
