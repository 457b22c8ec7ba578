"""The autoencoder as two phases of a run. Latents are [channels, frames, height, width], normalised, on the host."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.engine.devices.device import Device
from backends.engine.runtime import Phase
from backends.engine.vae.config import VaeConfig
from backends.engine.vae.decoder import Decoder
from backends.engine.vae.encoder import Encoder
from backends.engine.vae.layers import Layers, arrange
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.stored import Shape, Weights
from backends.errors import JobFailed


def encode(
    phase: Phase, config: VaeConfig, weights: Weights, frames: Iterable[Tensor | NDArray[np.uint8]], count: int,
    noise: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The posterior's mean, or with `noise` in the latents' shape a sample of it.

    Frames are [height, width, 3]: pixels, or tensors in -1..1. Repeating one object costs less than copies of it.
    """
    mean, std = torch.tensor(config.latents_mean), torch.tensor(config.latents_std)
    latents: list[Tensor] = []
    width, last = config.encoder_stages()[-1].channels, None
    with _layers(phase, weights, config.encoder_shapes(), width, count > 1) as layers:
        encoder = Encoder(config, layers)
        for index, frame in enumerate(frames):
            if frame is not last:
                last, on_device = frame, _on_device(frame, phase)
            if (moments := encoder.moments(on_device)) is not None:
                latent, log_variance = moments.cpu().float().chunk(2, dim=2)
                if noise is not None:
                    latent = latent + (log_variance.clamp(-30, 20) / 2).exp() * noise[:, len(latents)].permute(1, 2, 0)
                latents.append((latent - mean) / std)
            phase.report((index + 1) / count)
    return torch.stack(latents).permute(3, 0, 1, 2)


def _on_device(frame: Tensor | NDArray[np.uint8], phase: Phase) -> Tensor:
    if isinstance(frame, Tensor):
        return frame.to(phase.dtype).to(phase.device.torch).contiguous()
    return torch.from_numpy(frame).to(phase.device.torch).div(127.5).sub_(1).to(phase.dtype)


def decode(phase: Phase, config: VaeConfig, weights: Weights, latents: Tensor) -> Iterator[Tensor]:
    """Yields each frame on the device, as [height, width, 3] in -1..1."""
    mean, std = torch.tensor(config.latents_mean), torch.tensor(config.latents_std)
    total, done = (latents.shape[1] - 1) * config.time_stride + 1, 0
    width = config.decoder_stages()[0].channels
    with _layers(phase, weights, config.decoder_shapes(), width, total > 1) as layers:
        decoder = Decoder(config, layers)
        unscaled = torch.addcmul(mean, latents.permute(1, 2, 3, 0), std).to(phase.dtype).contiguous()
        for index, latent in enumerate(unscaled):
            on_device = latent.to(phase.device.torch, non_blocking=True)
            for frame in decoder.frames(on_device, is_first=index == 0):
                yield frame.clamp_(-1, 1)
                done += 1
                phase.report(done / total, f"frame {done} of {total}")


def to_pixels(frames: Iterable[Tensor], device: Device) -> Iterator[NDArray[np.uint8]]:
    """One frame behind, so that the card works on the next while this one is fetched and used."""

    def start(frame: Tensor) -> tuple[Tensor, Tensor, object]:
        pixels, has_nan = frame.float().add(1).mul_(127.5).round_().to(torch.uint8), frame.isnan().any()
        return device.start_to_host(pixels), device.start_to_host(has_nan), device.mark()

    def finish(pixels: Tensor, has_nan: Tensor, mark: object) -> NDArray[np.uint8]:
        device.wait_on_host(mark)
        if has_nan:
            raise JobFailed(
                "The VAE gave NaN. Try --dtype bfloat16 or float32; if it persists, download the VAE again."
            )
        return pixels.numpy()

    behind = None
    for started in map(start, frames):
        if behind:
            yield finish(*behind)
        behind = started
    if behind:
        yield finish(*behind)


@contextmanager
def _layers(
    phase: Phase, weights: Weights, shapes: dict[str, Shape], middle_width: int, is_clip: bool
) -> Iterator[Layers]:
    def load() -> dict[str, Tensor]:
        held = {name: replace(weights[name].held_as(TYPE_NAMES[phase.dtype]), shape=shapes[name]) for name in shapes}
        return {name: arrange(name, phase.tensor(weight, phase.dtype)) for name, weight in held.items()}

    attention = phase.attention_backend(middle_width)
    with phase.holding(load) as loaded:
        yield Layers(loaded, phase.kernels, attention, phase.settings, is_clip)
