"""The sizes that are measured, and the inputs of one pass."""

import torch

from backends.adapters.components.wan_vae import VAE_21
from backends.adapters.transfer.config import TEXT_TOKENS, TransformerConfig
from backends.adapters.video.clip import Clip

FULL = Clip(1280, 704, 93)
SMALL = Clip(768, 432, 93)
ACCURACY = Clip(768, 432, 5)
TIME = 0.7
REPEATS = 2


def pass_inputs(clip: Clip) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Latents, a control's latents and a prompt's embedding, at values that bfloat16 holds."""
    generator = torch.Generator().manual_seed(0)
    shape = clip.latent_shape(VAE_21)
    shapes = shape, shape, (TEXT_TOKENS, TransformerConfig().crossattn_proj_in_channels)
    latents, control, prompt = (torch.randn(each, generator=generator).bfloat16().float() for each in shapes)
    return latents, control, prompt
