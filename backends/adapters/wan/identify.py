"""Tells what a weight file holds from its tensors' names and shapes, and checks that it is whole."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from backends.adapters.component import Component
from backends.adapters.wan import names
from backends.adapters.wan.geometry import PATCH, TextGeometry, TransformerGeometry
from backends.adapters.wan.variants import VAES, VARIANTS, Variant
from backends.engine.vae.geometry import VaeGeometry
from backends.engine.weights.reader import WeightFile, open_weights, take_weights
from backends.engine.weights.stored import Shape
from backends.errors import BadInput
from backends.files import read_json_object

Geometry = TypeVar("Geometry")
MAX_LAYERS = 1000


class _Inspection:
    def __init__(self, file: WeightFile, rename: Callable[[str], str], field: str, kind: str, mark: str) -> None:
        self.file, self.path = file, file.path
        self.weights = {rename(name): weight for name, weight in file.weights.items()}
        if not any(re.search(mark, name) for name in self.weights):
            raise BadInput(f'{self.path} is not {kind}, which "{field}" must be. Check which file goes in which field.')

    def shape(self, name: str, dimensions: int) -> Shape:
        if name not in self.weights:
            raise BadInput(f"{self.path} is incomplete: it lacks {name}. Download it again.")
        shape = self.weights[name].shape
        if len(shape) < dimensions or 0 in shape:
            raise BadInput(f"{self.path} is damaged: {name} has the shape {list(shape)}. Download it again.")
        return shape

    def count(self, pattern: str) -> int:
        return 1 + max((int(match[1]) for name in self.weights if (match := re.match(pattern, name))), default=0)

    def component(self, geometry: Geometry, shapes: dict[str, Shape]) -> Component[Geometry]:
        weights = take_weights(self.path, self.weights, shapes)
        return Component(geometry, weights, self.file, tuple(name for name in self.weights if name not in shapes))


def _configured(geometry: Geometry, config: Path | None, fields: dict[str, str]) -> Geometry:
    """The geometry with a config file's values in place of those read from the tensors."""
    values = read_json_object(config) if config else {}
    changes: dict[str, Any] = {}
    for field, key in fields.items():
        value, current = values.get(key), getattr(geometry, field)
        if value is None:
            continue
        if isinstance(current, tuple):
            valid = isinstance(value, list) and len(value) == len(current)
            valid = valid and all(type(item) in (int, float) for item in value)
        else:
            valid = type(value) is type(current) and 0 < value <= (MAX_LAYERS if field == "layers" else 1 << 20)
        if not valid:
            raise BadInput(f'{config} has a "{key}" that does not suit its weights. Download the checkpoint again.')
        changes[field] = tuple(value) if isinstance(value, list) else value
    return replace(geometry, **changes)  # type: ignore[type-var]


def open_transformer(path: Path, config: Path | None, variant: Variant, field: str) -> Component[TransformerGeometry]:
    file = _Inspection(open_weights(path), names.transformer_name, field, "a Wan transformer", r"^blocks\.\d+\.attn1\.")
    if any(re.search(r"img_emb|image_embedder|k_img|add_k_proj", name) for name in file.weights):
        raise BadInput(f"{path} is Wan 2.1's image-to-video model, which is not supported. Use a Wan 2.2 file.")
    width, in_channels, *_ = file.shape("patch_embedding.weight", 3)
    if in_channels != variant.transformer.in_channels:
        owner = next((other.name for other in VARIANTS.values() if other.transformer.in_channels == in_channels), None)
        raise BadInput(
            f"{path} is the transformer of {owner or 'another model'} ({in_channels} input channels), not of "
            f'{variant.name}. Change "model", or use that model\'s file.'
        )
    geometry = TransformerGeometry(
        width=width,
        ffn_width=file.shape("blocks.0.ffn.net.0.proj.weight", 2)[0],
        # Only the published size can show that the last blocks are missing.
        layers=variant.transformer.layers if width == variant.transformer.width else file.count(r"blocks\.(\d{1,3})\."),
        in_channels=in_channels,
        out_channels=variant.transformer.out_channels,
        text_width=file.shape("condition_embedder.text_embedder.linear_1.weight", 2)[1],
        time_width=file.shape("condition_embedder.time_embedder.linear_1.weight", 2)[1],
    )
    fields = {
        "layers": "num_layers",
        "head_width": "attention_head_dim",
        "eps": "eps",
        "max_positions": "rope_max_seq_len",
    }
    geometry = _configured(geometry, config, fields)
    if width % geometry.head_width or geometry.head_width % PATCH:
        raise BadInput(f'{path} is {width} wide, which does not divide into heads. Name its folder as "checkpoint".')
    return file.component(geometry, geometry.shapes())


def open_text_encoder(path: Path, config: Path | None) -> Component[TextGeometry]:
    file = _Inspection(open_weights(path), names.text_name, "text_encoder", "a UMT5 encoder", r"\.SelfAttention\.")
    vocabulary, width, *_ = file.shape("shared.weight", 2)
    if file.weights["shared.weight"].nf4:
        raise BadInput(f"{path} has its token table in NF4, which cannot be read by rows. Use a GGUF or FP8 edition.")
    bias = "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias.weight"
    buckets, heads, *_ = file.shape(bias.format(0), 2)
    layers = TextGeometry.layers if width == TextGeometry.width else file.count(r"encoder\.block\.(\d{1,3})\.")
    if layers > 1 and not any(bias.format(index) in file.weights for index in range(1, layers)):
        raise BadInput(f"{path} is T5, not UMT5, which Wan needs. Use a umt5-xxl file.")
    geometry = TextGeometry(
        width=width,
        ffn_width=file.shape("encoder.block.0.layer.1.DenseReluDense.wi_0.weight", 2)[0],
        layers=layers,
        heads=heads,
        head_width=file.shape("encoder.block.0.layer.0.SelfAttention.q.weight", 2)[0] // heads,
        vocabulary=vocabulary,
        buckets=buckets,
    )
    fields = {"layers": "num_layers", "max_distance": "relative_attention_max_distance", "eps": "layer_norm_epsilon"}
    geometry = _configured(geometry, config, fields)
    return file.component(geometry, geometry.shapes())


def open_vae(path: Path, config: Path | None, model: str, vae_name: str, needs_encoder: bool) -> Component[VaeGeometry]:
    source, published = open_weights(path), VAES[vae_name]
    file = _Inspection(source, names.vae_namer(source.weights), "vae", "a Wan VAE", r"^decoder\..*\.gamma$")
    channels = file.shape("decoder.conv_in.weight", 2)[1]
    if channels != published.latent_channels:
        found = next((name for name, vae in VAES.items() if vae.latent_channels == channels), "VAE of another model")
        raise BadInput(
            f"{path} is the {found} ({channels} latent channels), but {model} needs the {vae_name} "
            f'({published.latent_channels}). Name that file in "files.vae", or leave the field out.'
        )
    stages = range(len(published.multipliers))
    widths = [file.shape(f"decoder.up_blocks.{index}.resnets.0.conv1.weight", 2)[0] for index in reversed(stages)]
    geometry = replace(
        published,
        encoder_width=file.shape("encoder.conv_in.weight", 2)[0] if needs_encoder else widths[0],
        decoder_width=widths[0],
        multipliers=tuple(width // widths[0] for width in widths),
        resnets_per_stage=file.count(r"decoder\.up_blocks\.\d+\.resnets\.(\d{1,2})\.") - 1,
    )
    geometry = _configured(geometry, config, {"latents_mean": "latents_mean", "latents_std": "latents_std"})
    return file.component(geometry, geometry.decoder_shapes() | (geometry.encoder_shapes() if needs_encoder else {}))
