"""Wan's VAEs, which the Cosmos models use too: their configs, their tensors' spellings, and opening one."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from backends.adapters.components.component import Component
from backends.adapters.components.inspection import Inspection, configured
from backends.engine.vae.config import VaeConfig
from backends.engine.weights.reader import WeightFile, open_weights
from backends.errors import BadInput

VAE_21 = VaeConfig(
    latent_channels=16, encoder_width=96, decoder_width=96, multipliers=(1, 2, 4, 4), resnets_per_stage=2,
    time_downsamples=(False, True, True), patch=1, has_shortcuts=False,
    latents_mean=(
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
        0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
    ),
    latents_std=(
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
        3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916,
    ),
)  # fmt: skip
VAE_22 = replace(
    VAE_21, latent_channels=48, encoder_width=160, decoder_width=256, patch=2, has_shortcuts=True,
    latents_mean=(
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.157, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.123, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.052, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ),
    latents_std=(
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ),
)  # fmt: skip
VAE_STARTER = VaeConfig(
    latent_channels=16,
    encoder_width=24,
    decoder_width=32,
    multipliers=(1, 2, 2),
    resnets_per_stage=1,
    time_downsamples=(True, True),
    patch=2,
    has_shortcuts=True,
    latents_mean=(0.0,) * 16,
    latents_std=(1.0,) * 16,
)
VAES = {"Wan 2.1 VAE": VAE_21, "Wan 2.2 VAE": VAE_22, "starter's VAE": VAE_STARTER}


_MARK = r"^decoder\..*\.gamma$"
_VAE_RULES = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"coder\.conv1\.", "coder.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)", r".\1_blocks.\2.\1sampler."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    (r"\.downsamples\.", ".down_blocks."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)


def vae_namer(names: Iterable[str]) -> Callable[[str], str]:
    """The 2.1 decoder numbers its layers straight through, so the file's first upsampler sets the stride."""
    upsamplers = (re.search(r"decoder\.upsamples\.(\d{1,4})\.resample", name) for name in names)
    stride = 1 + min((int(match[1]) for match in upsamplers if match), default=3)

    def regroup(match: re.Match[str]) -> str:
        stage, place = divmod(int(match[1]), stride)
        return f".up_blocks.{stage}." + ("upsamplers.0." if place == stride - 1 else f"resnets.{place}.")

    def rename(name: str) -> str:
        for pattern, replacement in _VAE_RULES:
            name = re.sub(pattern, replacement, name)
        return re.sub(r"\.upsamples\.(\d{1,4})\.", regroup, name)

    return rename


def inspect_vae(file: WeightFile) -> Inspection:
    """A VAE's tensors under diffusers' names, also from an all-in-one file."""
    source = _vae_part(file)
    usual = [name for vae in (VAE_21, VAE_22) for name in vae.encoder_shapes() | vae.decoder_shapes()]
    return Inspection(source, vae_namer(source.weights), "vae", "a Wan VAE", _MARK, usual)


def is_vae(file: WeightFile) -> bool:
    """Whether the file has tensors of a Wan VAE's decoder."""
    return any(re.search(_MARK, name) for name in _vae_part(file).weights)


def _vae_part(file: WeightFile) -> WeightFile:
    part = file.part("vae.")
    return part if part.weights else file


def open_vae(
    path: Path, config_path: Path | None, model: str, vae_name: str, needs_encoder: bool
) -> Component[VaeConfig]:
    """Refuses the VAE of another model. Without `needs_encoder`, a file may hold the decoder alone."""
    published = VAES[vae_name]
    file = inspect_vae(open_weights(path))
    channels = file.shape("decoder.conv_in.weight", 2)[1]
    if channels != published.latent_channels:
        found = next((name for name, vae in VAES.items() if vae.latent_channels == channels), "VAE of another model")
        raise BadInput(
            f"{path} is the {found} ({channels} latent channels), but {model} needs the {vae_name} "
            f'({published.latent_channels}). Name that file in "files.vae", or leave the field out.'
        )
    stages = range(len(published.multipliers))
    widths = [file.shape(f"decoder.up_blocks.{index}.resnets.0.conv1.weight", 2)[0] for index in reversed(stages)]
    config = replace(
        published,
        encoder_width=file.shape("encoder.conv_in.weight", 2)[0] if needs_encoder else widths[0],
        decoder_width=widths[0],
        multipliers=tuple(width // widths[0] for width in widths),
        resnets_per_stage=file.count(r"decoder\.up_blocks\.\d+\.resnets\.(\d{1,2})\.") - 1,
    )
    config = configured(config, config_path, {"latents_mean": "latents_mean", "latents_std": "latents_std"})
    return file.component(config, config.decoder_shapes() | (config.encoder_shapes() if needs_encoder else {}))
