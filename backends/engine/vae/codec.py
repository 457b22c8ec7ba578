"""The autoencoder as two phases of a run. Latents are [channels, frames, height, width], normalised, on the host."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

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
from backends.engine.vae.strips import strips_of
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.stored import Shape, StoredTensor, Weight, Weights
from backends.errors import JobFailed


def encode(
    phase: Phase,
    config: VaeConfig,
    weights: Weights,
    frames: Iterable[Tensor | NDArray[np.uint8]],
    count: int,
    noise: Tensor | None = None,
) -> Tensor:
    """The posterior's mean, or with `noise` in the latents' shape a sample of it.

    Frames are [height, width, 3]: pixels, or tensors in -1..1. Repeating one object costs less than copies of it.
    """
    mean = torch.tensor(config.latents_mean)
    std = torch.tensor(config.latents_std)
    latents: list[Tensor] = []
    width = config.encoder_stages()[-1].channels
    last = None
    with _layers(phase, weights, config.encoder_shapes(), width, count > 1) as new_layers:
        encoder = Encoder(config, new_layers())
        for index, frame in enumerate(frames):
            if frame is not last:
                last = frame
                on_device = _on_device(frame, phase)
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
    """Yields each frame on the device, as [height, width, 3] in -1..1.

    In several strips, each goes through the whole clip in turn, and waits in RAM for the last.
    """
    unscaled = torch.addcmul(
        torch.tensor(config.latents_mean), latents.permute(1, 2, 3, 0), torch.tensor(config.latents_std)
    )
    unscaled = unscaled.to(phase.dtype).contiguous()
    total = (len(unscaled) - 1) * config.time_stride + 1
    strips = strips_of(config, unscaled.shape[1], phase.settings.get("strips", 1))
    width = config.decoder_stages()[0].channels

    def frames_of(number: int, layers: Layers) -> Iterator[Tensor]:
        decoder = Decoder(config, layers, unscaled.shape[1], strips[number])
        done = 0
        for index, latent in enumerate(unscaled):
            for frame in decoder.frames(latent.to(phase.device.torch, non_blocking=True), is_first=index == 0):
                yield frame.clamp_(-1, 1)
                done += 1
                detail = f"frame {done} of {total}" + (f", strip {number + 1} of {len(strips)}" if strips[1:] else "")
                phase.report((number + done / total) / len(strips), detail)

    with _layers(phase, weights, config.decoder_shapes(), width, total > 1) as new_layers:
        above: list[deque[Tensor]] = []
        for number in range(len(strips) - 1):
            above.append(deque(frame.to("cpu", copy=True) for frame in frames_of(number, new_layers())))
            phase.device.release_cached_memory()  # The next strip's tensors have other sizes.
        for frame in frames_of(len(strips) - 1, new_layers()):
            yield torch.cat([*(strip.popleft().to(frame.device) for strip in above), frame]) if above else frame


def rehearse_decode(phase: Phase, config: VaeConfig, frames: int, height: int, width: int) -> None:
    """Decodes enough frames to fill every layer's history, with weights that hold nothing."""
    # Placeholders of one shape are one tensor, and would be loaded once.
    weights = {
        name: Weight(shape, StoredTensor(Path(name), 0, TYPE_NAMES[phase.dtype], shape))
        for name, shape in config.decoder_shapes().items()
    }
    latent_frames = min((frames - 1) // config.time_stride + 1, 3)
    size = (height // config.space_stride, width // config.space_stride)
    deque(decode(phase, config, weights, torch.zeros(config.latent_channels, latent_frames, *size)), maxlen=0)


def to_pixels(frames: Iterable[Tensor], device: Device) -> Iterator[NDArray[np.uint8]]:
    """One frame behind, so that the card works on the next while this one is fetched and used."""

    def start(frame: Tensor) -> tuple[Tensor, Tensor, object]:
        pixels = frame.float().add(1).mul_(127.5).round_().to(torch.uint8)
        has_nan = frame.isnan().any()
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
) -> Iterator[Callable[[], Layers]]:
    """Loads the weights, and gives what makes layers that remember no frame yet."""

    def load() -> dict[str, Tensor]:
        held = {name: replace(weights[name].held_as(TYPE_NAMES[phase.dtype]), shape=shapes[name]) for name in shapes}
        return {name: arrange(name, phase.tensor(weight, phase.dtype)) for name, weight in held.items()}

    attention = phase.attention_backend(middle_width)
    with phase.holding(load) as loaded:
        yield partial(Layers, loaded, phase.kernels, attention, phase.settings, is_clip)
