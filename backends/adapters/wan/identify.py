"""Tells what a weight file holds from its tensors' names and shapes, and checks that it is whole."""

import re
from pathlib import Path

from backends.adapters.components.component import Component
from backends.adapters.components.inspection import Inspection, configured
from backends.adapters.wan import names
from backends.adapters.wan.config import PATCH, TextConfig, TransformerConfig
from backends.adapters.wan.variants import VARIANTS, Variant
from backends.engine.weights.reader import open_weights
from backends.errors import BadInput


def open_transformer(
    path: Path, config_path: Path | None, variant: Variant, field: str
) -> Component[TransformerConfig]:
    file = Inspection(open_weights(path), names.transformer_name, field, "a Wan transformer", r"^blocks\.\d+\.attn1\.")
    if any(re.search(r"img_emb|image_embedder|k_img|add_k_proj", name) for name in file.weights):
        raise BadInput(f"{path} is Wan 2.1's image-to-video model, which is not supported. Use a Wan 2.2 file.")
    hidden_size, in_channels, *_ = file.shape("patch_embedding.weight", 3)
    if in_channels != variant.transformer.in_channels:
        owner = next((other.name for other in VARIANTS.values() if other.transformer.in_channels == in_channels), None)
        raise BadInput(
            f"{path} is the transformer of {owner or 'another model'} ({in_channels} input channels), not of "
            f'{variant.name}. Change "model", or use that model\'s file.'
        )
    is_published = hidden_size == variant.transformer.hidden_size
    config = TransformerConfig(
        hidden_size=hidden_size,
        ffn_dim=file.shape("blocks.0.ffn.net.0.proj.weight", 2)[0],
        # Only the published size can show that the last blocks are missing.
        layers=variant.transformer.layers if is_published else file.count(r"blocks\.(\d{1,3})\."),
        in_channels=in_channels,
        out_channels=variant.transformer.out_channels,
        text_dim=file.shape("condition_embedder.text_embedder.linear_1.weight", 2)[1],
        freq_dim=file.shape("condition_embedder.time_embedder.linear_1.weight", 2)[1],
    )
    fields = {
        "layers": "num_layers",
        "head_dim": "attention_head_dim",
        "eps": "eps",
        "max_positions": "rope_max_seq_len",
    }
    config = configured(config, config_path, fields)
    if hidden_size % config.head_dim or config.head_dim % PATCH:
        raise BadInput(f'{path} has a hidden size that does not divide into heads. Name its folder as "checkpoint".')
    return file.component(config, config.shapes())


def open_text_encoder(path: Path, config_path: Path | None) -> Component[TextConfig]:
    file = Inspection(open_weights(path), names.text_name, "text_encoder", "a UMT5 encoder", r"\.SelfAttention\.")
    vocabulary, hidden_size, *_ = file.shape("shared.weight", 2)
    if file.weights["shared.weight"].nf4:
        raise BadInput(f"{path} has its token table in NF4, which cannot be read by rows. Use a GGUF or FP8 edition.")
    bias = "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias.weight"
    buckets, heads, *_ = file.shape(bias.format(0), 2)
    layers = TextConfig.layers if hidden_size == TextConfig.hidden_size else file.count(r"encoder\.block\.(\d{1,3})\.")
    if layers > 1 and not any(bias.format(index) in file.weights for index in range(1, layers)):
        raise BadInput(f"{path} is T5, not UMT5, which Wan needs. Use a umt5-xxl file.")
    config = TextConfig(
        hidden_size=hidden_size,
        ffn_dim=file.shape("encoder.block.0.layer.1.DenseReluDense.wi_0.weight", 2)[0],
        layers=layers,
        heads=heads,
        head_dim=file.shape("encoder.block.0.layer.0.SelfAttention.q.weight", 2)[0] // heads,
        vocabulary=vocabulary,
        buckets=buckets,
    )
    fields = {"layers": "num_layers", "max_distance": "relative_attention_max_distance", "eps": "layer_norm_epsilon"}
    config = configured(config, config_path, fields)
    return file.component(config, config.shapes())
