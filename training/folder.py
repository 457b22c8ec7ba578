"""The starter's networks as diffusers and transformers define them, and their folder."""

import json
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

import presets
from backends.adapters.wan.variants import STARTER
from backends.engine.vae.config import VaeConfig
from training.captions import END, PAD, UNKNOWN, word_tokenizer
from training.head_start import start_transformer, start_vae

RECIPE = presets.recipe("wan", "official", STARTER.name)


def vae_config(config: VaeConfig) -> dict[str, Any]:
    """The arguments of diffusers' `AutoencoderKLWan` for these sizes."""
    return {
        "base_dim": config.encoder_width,
        "decoder_base_dim": config.decoder_width,
        "z_dim": config.latent_channels,
        "dim_mult": list(config.multipliers),
        "num_res_blocks": config.resnets_per_stage,
        "temperal_downsample": list(config.time_downsamples),
        "is_residual": config.has_shortcuts,
        "in_channels": config.pixel_channels,
        "out_channels": config.pixel_channels,
        "patch_size": config.patch if config.patch > 1 else None,
        "scale_factor_spatial": config.space_stride,
        "latents_mean": list(config.latents_mean),
        "latents_std": list(config.latents_std),
    }


def new_vae() -> AutoencoderKLWan:
    """Untrained, with its head start."""
    vae = AutoencoderKLWan(**vae_config(STARTER.vae))
    start_vae(vae)
    return vae


def new_text_encoder() -> UMT5EncoderModel:
    text = STARTER.text
    sizes = {"d_model": text.hidden_size, "d_kv": text.head_dim, "d_ff": text.ffn_dim, "num_heads": text.heads}
    encoder = UMT5EncoderModel(
        UMT5Config(vocab_size=text.vocabulary, num_layers=text.layers, dropout_rate=0.0, **sizes)
    )
    encoder.set_input_embeddings(encoder.shared)  # One table under both its names, on any device.
    return encoder


def new_transformer() -> WanTransformer3DModel:
    """Untrained, with its head start."""
    config = STARTER.transformer
    transformer = WanTransformer3DModel(
        num_attention_heads=config.heads,
        attention_head_dim=config.head_dim,
        in_channels=config.in_channels,
        out_channels=config.out_channels,
        text_dim=config.text_dim,
        freq_dim=config.freq_dim,
        ffn_dim=config.ffn_dim,
        num_layers=config.layers,
    )
    start_transformer(transformer)
    return transformer


def save_folder(
    folder: Path, vae: AutoencoderKLWan, text_encoder: UMT5EncoderModel, transformer: WanTransformer3DModel
) -> None:
    """The two larger networks are stored in float16."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(), pad_token=PAD, eos_token=END, unk_token=UNKNOWN
    )
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=RECIPE["shift"]
    )
    parts = text_encoder.cpu(), vae.cpu().half(), scheduler, transformer.cpu().half()
    WanPipeline(tokenizer, *parts, expand_timesteps=True).save_pretrained(folder)
    for path in folder.rglob("*config.json"):  # A reloaded network remembers where it came from.
        config = json.loads(path.read_text("utf-8"))
        if config.pop("_name_or_path", None):
            path.write_text(json.dumps(config, indent=2) + "\n", "utf-8")
