"""Tells what a weight file holds from its tensors' names and shapes, and checks that it is whole."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from backends.adapters.components.component import Component
from backends.adapters.components.inspection import Inspection, check_layers, configured
from backends.adapters.components.wan_vae import is_vae
from backends.adapters.wan import names
from backends.adapters.wan.config import PATCH, TextConfig, TransformerConfig
from backends.adapters.wan.variants import PUBLISHED, Variant
from backends.engine.weights.reader import WeightFile, open_weights
from backends.errors import BadInput
from backends.files import read_json_object

TRANSFORMER_MARK = r"^blocks\.\d+\.attn1\.\w+\.weight$"
TEXT_MARK = r"\.SelfAttention\."
RELATIVES = (
    (r"vace_", "a Wan VACE model"),
    (r"face_adapter|pose_patch_embedding", "Wan 2.2 Animate"),
    (r"casual_audio_encoder|audio_injector", "Wan 2.2 S2V (speech to video)"),
    (r"music_injector|music_encoder", "Wan-Dancer"),
    (r"audio_proj|audio_cross_attn", "a Wan model that is driven by sound, such as HuMo or InfiniteTalk"),
    (r"control_adapter", "a Wan Fun Camera model"),
    (r"ref_conv", "a Wan Fun Control model"),
    (r"img_emb|image_embedder|k_img|add_k_proj", "Wan 2.1's image-to-video model, or one made from it"),
)
"""By tensors that Wan's own transformer does not have. The first match counts."""
RELATIVES_BY_CHANNELS = {
    32: "a Wan Fun Camera model",
    52: "a Wan Fun Control model",
    100: "Wan 2.2 Fun Inpaint 5B",
    148: "Wan 2.2 Fun Control 5B",
}


@lru_cache(maxsize=8)
def networks_in(file: WeightFile) -> tuple[str, ...]:
    """The fields of "files" that a file has tensors for. An all-in-one file has all three."""
    found = {
        "transformer": any(re.search(TRANSFORMER_MARK, names.transformer_name(name)) for name in file.weights),
        "text_encoder": any(re.search(TEXT_MARK, names.text_name(name)) for name in _text_part(file).weights),
        "vae": is_vae(file),
    }
    return tuple(field for field, is_there in found.items() if is_there)


def refuse_relatives(file: WeightFile) -> None:
    """Stops at a model that is built on Wan's transformer and has parts that Shoehorn does not run."""
    weights = {names.transformer_name(name): weight for name, weight in _transformer_part(file).weights.items()}
    listed = "\n".join(weights)
    relative = next((relative for mark, relative in RELATIVES if re.search(mark, listed)), None)
    if not relative and (patches := weights.get("patch_embedding.weight")) and len(patches.shape) > 2:
        relative = RELATIVES_BY_CHANNELS.get(patches.shape[1])
    if relative and re.search(r"(^|vace_)blocks\.\d+\.(attn1|self_attn)\.", listed, re.MULTILINE):
        raise BadInput(
            f"{file.path} is {relative}, which Shoehorn cannot run. "
            "Use a text-to-video file of Wan 2.1 or 2.2, or an image-to-video file of Wan 2.2."
        )


def inspect_transformer(file: WeightFile, field: str) -> Inspection:
    """A transformer's tensors under diffusers' names, also from an all-in-one file."""
    usual = replace(PUBLISHED[0].transformer, layers=1).shapes()
    part = _transformer_part(file)
    return Inspection(part, names.transformer_name, field, "a Wan transformer", TRANSFORMER_MARK, usual)


def open_transformer(
    path: Path, config_path: Path | None, variant: Variant, field: str
) -> Component[TransformerConfig]:
    """Refuses another model's transformer, and one that would run with layers left out."""
    source = open_weights(path)
    refuse_relatives(source)
    file = inspect_transformer(source, field)
    hidden_size, in_channels, *_ = file.shape("patch_embedding.weight", 3)
    if in_channels != variant.transformer.in_channels:
        owner = next((other.name for other in variants_for(hidden_size, in_channels)), "another model")
        raise BadInput(
            f"{path} is the transformer of {owner} ({in_channels} input channels), not of {variant.name}. "
            'Change "model", or use that model\'s file.'
        )
    # Only a published size can show that the last blocks are missing.
    layers = [each.transformer.layers for each in (variant, *PUBLISHED) if each.transformer.hidden_size == hidden_size]
    config = TransformerConfig(
        hidden_size=hidden_size,
        ffn_dim=file.shape("blocks.0.ffn.net.0.proj.weight", 2)[0],
        layers=layers[0] if layers else file.count(r"blocks\.(\d{1,3})\."),
        in_channels=in_channels,
        out_channels=variant.transformer.out_channels,
        text_dim=file.shape("condition_embedder.text_embedder.linear_1.weight", 2)[1],
        freq_dim=file.shape("condition_embedder.time_embedder.linear_1.weight", 2)[1],
    )
    config = _configured(config, config_path)
    if hidden_size % config.head_dim or config.head_dim % PATCH:
        raise BadInput(f'{path} has a hidden size that does not divide into heads. Name its folder as "checkpoint".')
    component = file.component(config, config.shapes())
    check_layers(path, {name: file.weights[name] for name in component.unused}, "Wan")
    return component


def _configured(config: TransformerConfig, path: Path | None) -> TransformerConfig:
    heads = read_json_object(path).get("num_heads") if path else None  # In Wan-AI's own config.
    if type(heads) is int and 0 < heads <= config.hidden_size:
        config = replace(config, head_dim=config.hidden_size // heads)
    keys = {"layers": "num_layers", "head_dim": "attention_head_dim", "eps": "eps", "max_positions": "rope_max_seq_len"}
    return configured(config, path, keys)


def variants_for(hidden_size: int, in_channels: int | None = None) -> list[Variant]:
    """The published models of this size. For a size that none of them has, all of them."""
    sized = [variant for variant in PUBLISHED if variant.transformer.hidden_size == hidden_size] or PUBLISHED
    return [variant for variant in sized if in_channels in (None, variant.transformer.in_channels)]


def transformer_notices(expert: Component[TransformerConfig], variant: Variant) -> list[str]:
    """What is odd about a file that runs all the same."""
    name = expert.file.path.name if expert.file else ""
    owners = variants_for(expert.config.hidden_size, expert.config.in_channels)
    notices = []
    if expert.unused:
        notices.append(
            f"{name} has {len(expert.unused)} tensors that {variant.name} does not use, such as {expert.unused[0]}."
        )
    if len(owners) == 1 and owners[0].transformer.hidden_size == expert.config.hidden_size and variant not in owners:
        notices.append(f'{name} has the size of {owners[0].name}. For its own defaults, set "model" to that.')
    return notices


def _transformer_part(file: WeightFile) -> WeightFile:
    others = ("vae.", "text_encoders.")
    return replace(file, weights={name: each for name, each in file.weights.items() if not name.startswith(others)})


def _text_part(file: WeightFile) -> WeightFile:
    part = file.part("text_encoders.")
    return part if part.weights else file


def open_text_encoder(path: Path, config_path: Path | None) -> Component[TextConfig]:
    """Refuses T5, whose tensors have the same names."""
    source = _text_part(open_weights(path))
    usual = TextConfig(layers=1).shapes()
    file = Inspection(source, names.text_name, "text_encoder", "a UMT5 encoder", TEXT_MARK, usual)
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
