"""Tiny Wan checkpoints with random weights, saved by diffusers itself, and the stock pipeline as the oracle."""

import string

import numpy as np
import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
)
from PIL import Image
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from backends.adapters.reference import call_arguments
from backends.adapters.wan.variants import VARIANTS
from training.folder import vae_config

WORDS = ["a", "the", "red", "blue", "cat", "fox", "runs", "in", "snow", "blurry"]
VOCABULARY = [
    *((piece, 0.0) for piece in ("<pad>", "</s>", "<unk>")),
    ("▁", -2.0),
    *((f"▁{word}", -3.0) for word in WORDS),
    *((letter, -5.0 - index / 100) for index, letter in enumerate(string.ascii_lowercase + ",.猫")),
]
LIGHTNING_SIGMAS = (1.0, 0.9375, 2.5 / 3, 0.625, 0.0)
WIDTH = 256  # One K-quant block.


def scramble(module, seed):
    """Fresh modules have norms of one and biases of zero, which would hide a tensor that is misplaced."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name and not name.endswith("bias"):
            parameter.data = 1 + 0.2 * noise
        elif parameter.ndim == 1 or "table" in name:
            parameter.data = 0.1 * noise
        else:
            parameter.data = noise / parameter[0].numel() ** 0.5
    return module.eval().requires_grad_(False)


def tiny_transformer(model, seed, layers=4):
    config = VARIANTS[model].transformer
    saved = {"in_channels": config.in_channels, "out_channels": config.out_channels, "num_layers": layers}
    return scramble(WanTransformer3DModel(num_attention_heads=2, text_dim=WIDTH, ffn_dim=512, **saved), seed)


def tiny_vae(model):
    saved = vae_config(VARIANTS[model].vae) | {"base_dim": 4, "decoder_base_dim": 6 if "5b" in model else 4}
    return scramble(AutoencoderKLWan(**saved), 3)


def build_checkpoint(folder, model):
    """A sharded float32 folder, as the official ones are."""
    variant = VARIANTS[model]
    text = UMT5Config(vocab_size=64, d_model=WIDTH, d_kv=16, d_ff=WIDTH, num_layers=3, num_heads=4)
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0 if variant.boundary else 5.0
    )
    pipeline = (WanImageToVideoPipeline if variant.needs_image else WanPipeline)(
        tokenizer=T5Tokenizer(vocab=VOCABULARY, extra_ids=0),
        text_encoder=scramble(UMT5EncoderModel(text), 4),
        vae=tiny_vae(model),
        scheduler=scheduler,
        transformer=tiny_transformer(model, 1),
        transformer_2=tiny_transformer(model, 2) if variant.boundary else None,
        boundary_ratio=variant.boundary,
        expand_timesteps=variant.boundary is None,
    )
    pipeline.save_pretrained(folder, max_shard_size="6MB")
    return folder


def reference_pipeline(folder, with_image=False):
    pipeline = (WanImageToVideoPipeline if with_image else WanPipeline).from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run_reference(pipeline, request, output_type="latent"):
    """The stock pipeline's answer to one of our requests."""
    arguments = call_arguments(request, guidance_2="guidance_scale_2")
    arguments |= {key: Image.open(request[key]) for key in ("image", "last_image") if key in request}
    return pipeline(**arguments, output_type=output_type).frames


def encoded(pipeline, frames):
    """The stock VAE's normalised latents of pictures or arrays."""
    video = torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)[None] / 127.5 - 1
    mean, std = (torch.tensor(pipeline.vae.config[f"latents_{name}"]).view(1, -1, 1, 1, 1) for name in ("mean", "std"))
    return (pipeline.vae.encode(video).latent_dist.mode().detach() - mean) / std


def embedded(pipeline, prompt):
    return pipeline.encode_prompt(prompt, do_classifier_free_guidance=False, max_sequence_length=512)[0].detach()


def seeded_noise(seed, *shape):
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(seed))


def random_picture(path, size=(80, 56), seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)).save(path)
    return str(path)
