"""What a weight file is, going by its tensors alone."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from backends.engine.weights.lora import kinds_of
from backends.engine.weights.lora_file import sort_keys
from backends.engine.weights.reader import WeightFile

CHECKPOINT_MARKS = ("model_index.json", "google/umt5-xxl", "qwen.tiktoken")
"""What shows that a folder is a whole model."""
OWN_MODELS = (
    (r"(^|\.)blocks\.\d+\.(modulation|scale_shift_table)$", "a transformer of Wan or a relative"),
    (r"^norm_moe_gen\.", "a Cosmos 3 transformer"),
    (r"^control_blocks\.\d+\.attn2\.k_img\.", "a controlnet of Cosmos Transfer 2.5"),
    (r"^transformer_blocks\.\d+\.attn2\.k_img\.|^net(_ema)?\.control_embedder\.", "a Cosmos Transfer 2.5 transformer"),
    (r"(^|\.)vae2llm\.weight$", "YuE2"),
    (r"^decoder\..*\.gamma$", "a Wan VAE"),
)
"""For a file in another family's request, or in another field."""
OTHER_MODELS = (
    (r"(^|\.)(input_hint_block|controlnet_(cond_embedding|blocks|x_embedder))\.", "a ControlNet for another model"),
    (r"(txt_in[._]individual|context_embedder[._])_?token_refiner", "HunyuanVideo"),
    (r"(double|single|single_transformer)_blocks[._]\d", "FLUX or a relative"),
    (r"joint_blocks[._]\d", "Stable Diffusion 3"),
    (r"(^|\.)(adaln_single|patchify_proj|caption_projection)\.", "LTX-Video or PixArt"),
    (r"adaln_modulation_self_attn|transformer_blocks[._]\d+[._]norm3[._]linear_1", "Cosmos Predict or a relative"),
    (r"(^|\.)(cap_embedder|noise_refiner)\.", "Z-Image or Lumina"),
    (r"transformer_blocks[._]\d+[._](img|txt)_mod[._]", "Qwen-Image"),
    (r"input_blocks[._]\d|down_blocks[._]\d+[._]attentions", "Stable Diffusion or SDXL"),
    (r"feature_extractor\.conv_layers\.", "a wav2vec 2.0 audio encoder"),
    (r"(^|\.)text_model\.encoder\.layers\.", "a CLIP text encoder"),
    (r"(^|\.)(vision_model\.encoder\.layers|visual\.transformer)\.", "a CLIP or SigLIP image encoder"),
    (r"^(model\.)?layers\.\d+\.mlp\.gate_proj\.|^blk\.\d+\.ffn_gate\.", "a language model or another text encoder"),
    (r"^decoder\.(up\.\d|mid\.block_1|mid_block\.attentions\.0\.to_q)", "the VAE of another model"),
)
"""Tensors that mark what people keep in the same folders. The first match counts."""


@dataclass(frozen=True)
class Recognised:
    """A file that a family can run."""

    kinds: tuple[str, ...]
    """What it can be in a request: "checkpoint", "lora", or a field of "files", such as "vae"."""
    models: tuple[str, ...]
    title: str
    has_experts: bool = False
    """Whether it may be one half of a high-noise and low-noise pair."""
    expert: Literal["high", "low", "both"] | None = None
    """Where its tensors say so."""


def what_instead(file: WeightFile) -> str | None:
    """A phrase for a file that is not what was wanted: a LoRA, or a well-known model."""
    names = "\n".join(file.weights)
    is_lora = bool(kinds_of(sort_keys(file)))
    marks = OTHER_MODELS if is_lora else (*OWN_MODELS, *OTHER_MODELS)
    model = next((model for mark, model in marks if re.search(mark, names, re.MULTILINE)), None)
    if is_lora:
        return f"a LoRA for {model}" if model else "a LoRA"
    return model


def checkpoint_around(path: Path) -> Path | None:
    """The whole model's folder that a weight file belongs to."""
    return next(
        (folder for folder in path.parents[:2] if any((folder / mark).exists() for mark in CHECKPOINT_MARKS)), None
    )
