"""What the two stages learn: the VAE first, then the text encoder and transformer on its latents."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from backends.adapters.video.preview import FACTORS
from backends.adapters.wan.config import PATCH
from backends.adapters.wan.variants import STARTER
from backends.engine.devices.device import Device
from backends.engine.sampling.schedule import TRAIN_STEPS
from training.batched_denoiser import BatchedTextEncoder, BatchedTransformer
from training.batched_vae import BatchedVae
from training.captions import PHRASINGS, caption_table
from training.loop import Budget, cast, fit
from training.scenes import FRAMES, GROUND_RANGE, SIDE, TRAINED, Painter

VAE = STARTER.vae
LATENT_SHAPE = (FRAMES // VAE.time_stride + 1, SIDE // VAE.space_stride, SIDE // VAE.space_stride, VAE.latent_channels)
LATENT_SPREAD = 0.6
"""Each channel's root mean square. It is learnt, so the config's means and deviations stay at 0 and 1."""
LATENT_NOISE = 0.3
"""The decoder learns to ignore up to this much, and with it the transformer's errors."""
IMAGE_SHARE = 0.15
"""Of the transformer's clips, the single frames."""
SHORT_SHARE = 0.1
"""The other short ones."""
LED_SHARE = 0.25
"""Those that start from a given image."""
FULL_WEIGHT_LEVEL = 0.7
ENCODED_AT_ONCE = 128


def train_vae(vae: Module, painter: Painter, budget: Budget, device: Device) -> None:
    """Teaches the VAE to rebuild clips from slightly noisy latents."""
    factors = torch.tensor(FACTORS[VAE.latent_channels], device=device.torch).view(-1, 3)

    def draw() -> list[Tensor]:
        count = budget.batch
        clips = painter.clips(painter.whole(len(TRAINED), count), painter.uniform(0, 1, count) < LED_SHARE)
        return [clips, painter.normal(count, *LATENT_SHAPE) * painter.uniform(0, LATENT_NOISE, count, 1, 1, 1, 1)]

    def losses(clips: Tensor, noise: Tensor) -> dict[str, Tensor]:
        network = BatchedVae(VAE, cast(vae, device))
        latents = network.encode(clips).float()
        error = network.decode(latents + noise).float() - clips
        cells = torch.cat([clips[:, :1]] * (VAE.time_stride - 1) + [clips], dim=1).unflatten(3, (-1, VAE.space_stride))
        cells = cells.unflatten(2, (-1, VAE.space_stride)).unflatten(1, (-1, VAE.time_stride))
        is_ground = cells.abs().amax(dim=(2, 4, 6, 7)) <= GROUND_RANGE
        energy = latents.square()
        return {
            "squared": error.square().mean(),
            "absolute": 0.1 * error.abs().mean(),
            # The page previews latents with Wan's published colour factors, so these latents learn to suit them.
            "preview": 0.1 * F.mse_loss(latents @ factors[1:] + factors[0], cells.mean(dim=(2, 4, 6))),
            "spread": 0.02 * (energy.mean(dim=(0, 1, 2, 3)).sqrt() - LATENT_SPREAD).square().mean(),
            # Bare ground is zero everywhere, since the transformer knows only relative positions.
            "ground": 0.03 * (energy.mean(dim=4) * is_ground).mean(),
        }

    fit("vae", dict(vae.named_parameters()), draw, losses, budget, device)


@torch.no_grad()
def encode_clips(vae: Module, painter: Painter, count: int, device: Device) -> tuple[Tensor, Tensor, Tensor]:
    """Random clips' latents, their scenes, and whether each is to start from its first frame."""
    network = BatchedVae(VAE, cast(vae, device))
    scenes = painter.whole(len(TRAINED), count)
    is_led = painter.uniform(0, 1, count) < LED_SHARE
    parts = zip(scenes.split(ENCODED_AT_ONCE), is_led.split(ENCODED_AT_ONCE), strict=True)
    return torch.cat([network.encode(painter.clips(*part)).float() for part in parts]), scenes, is_led


def train_denoiser(
    text_encoder: Module,
    transformer: Module,
    clips: tuple[Tensor, Tensor, Tensor],
    painter: Painter,
    budget: Budget,
    noise_centre: float,
    device: Device,
) -> None:
    """Teaches the text encoder and the transformer together, by flow matching."""
    frames, rows, columns, _ = LATENT_SHAPE
    read = BatchedTextEncoder(STARTER.text, device.torch)
    predict = BatchedTransformer(STARTER.transformer, (frames, rows // PATCH, columns // PATCH), device.torch)
    captions = caption_table(TRAINED, painter.generator.initial_seed()).to(device.torch)
    places = torch.arange(frames, device=device.torch)

    def draw() -> list[Tensor]:
        count = budget.batch
        chosen = painter.whole(len(clips[0]), count)
        latents, scenes, is_led = (each[chosen] for each in clips)
        ids = captions[scenes, painter.whole(PHRASINGS, count)]
        return [
            latents,
            is_led,
            ids,
            painter.normal(*latents.shape),
            painter.normal(count),
            painter.uniform(0, 1, count),
        ]

    def losses(
        latents: Tensor, is_led: Tensor, ids: Tensor, noise: Tensor, level: Tensor, cut: Tensor
    ) -> dict[str, Tensor]:
        lengths = (2 + (cut - IMAGE_SHARE) / SHORT_SHARE * (frames - 2)).floor().clamp(1, frames)
        present = places < torch.maximum(lengths, 1 + is_led.float())[:, None]
        is_noisy = ~(is_led[:, None] & (places == 0))
        # A caption matters only while the noise still hides the shape, so most levels are high.
        timesteps = ((noise_centre + 1.7 * level).sigmoid() * TRAIN_STEPS).ceil().long()[:, None] * is_noisy
        noisy = latents.lerp(noise, (timesteps / TRAIN_STEPS)[:, :, None, None, None])
        text = read(cast(text_encoder, device), ids)
        velocity = predict(cast(transformer, device), noisy, timesteps, present, text, ids != 0)
        errors = (velocity.float() - (noise - latents)).square().mean(dim=(2, 3, 4))
        counted = present & is_noisy
        # Near zero noise the velocity is hard to tell and hardly moves the picture.
        importance = (timesteps / (FULL_WEIGHT_LEVEL * TRAIN_STEPS)).clamp_max(1).square()
        return {"velocity": (errors * importance * counted).sum() / counted.sum()}

    parameters = dict(text_encoder.named_parameters("text")) | dict(transformer.named_parameters())
    fit("denoiser", parameters, draw, losses, budget, device)
