"""SheetSage2's sizes and tensors: a MERT-v2 encoder, with its adapters merged in, and a BART decoder."""

import re
from dataclasses import dataclass
from pathlib import Path

from backends.adapters.components.component import Component
from backends.adapters.contract import HubFile
from backends.adapters.yue2.sheetsage.vocabulary import VOCABULARY_SIZE
from backends.engine.weights.reader import open_weights, take_weights
from backends.engine.weights.stored import Shape, Weight, Weights, placeholders, under
from backends.errors import BadInput

PUBLISHED = HubFile("Comfy-Org/YuE2", "audio_encoders/sheetsage2_bf16.safetensors", 1_386_868_122)
SAMPLE_RATE = 24_000
WINDOW_SECONDS = 300
"""The encoder always hears this much, with silence after a shorter recording."""
FFT_SIZE = 2048
HOP = 240
FRAMES_PER_SECOND = 25
HEAD_DIM = 64
FIRST_POSITION = 2
"""BART leaves the first rows of its position table unused."""
FEATURES = "encoder.feature_extractor."
STAGES = "encoder.subsampling_module."
LAYERS = "encoder.layers."
DECODER_LAYERS = "decoder.layers."
POSITIONS = "decoder.embed_positions.weight"


@dataclass(frozen=True)
class SheetSageConfig:
    """The defaults are the published model's."""

    stage_channels: tuple[int, ...] = (128, 512, 1024)
    """The first is the number of mel bands, and the last the encoder's hidden size."""
    stage_depths: tuple[int, ...] = (3, 4, 5)
    encoder_layers: int = 24
    decoder_size: int = 512
    decoder_layers: int = 6
    max_tokens: int = 5120

    @property
    def hidden_size(self) -> int:
        return self.stage_channels[-1]

    def shapes(self) -> dict[str, Shape]:
        """Every tensor of the file."""
        mels = self.stage_channels[0]
        size = self.decoder_size
        shapes: dict[str, Shape] = {
            f"{FEATURES}spectrogram.window": (FFT_SIZE,),
            f"{FEATURES}mel_scale.fb": (FFT_SIZE // 2 + 1, mels),
            f"{FEATURES}mel_mean": (mels,),
            f"{FEATURES}mel_std": (mels,),
            "layer_weight": (self.encoder_layers + 1,),
            "token_embedding.weight": (VOCABULARY_SIZE, size),
            "output_projection.weight": (VOCABULARY_SIZE, size),
            POSITIONS: (FIRST_POSITION + self.max_tokens, size),
        }
        layers: dict[str, Shape] = {
            "encoder_projection": (size, self.hidden_size),
            "decoder.layernorm_embedding": (size,),
        }
        for stage, (channels, depth) in enumerate(zip(self.stage_channels, self.stage_depths, strict=True)):
            if stage:
                before = self.stage_channels[stage - 1]
                layers[f"{STAGES}{stage}.resampling_layer.0"] = (before,)
                layers[f"{STAGES}{stage}.resampling_layer.2"] = (channels, before, 2)
            for index in range(depth):
                prefix = f"{STAGES}{stage}.convnext_layers.{index}."
                layers |= _prefixed(prefix, _convnext_layers(channels))
                shapes |= {f"{prefix}pointwise_block.3.{part}": (1, 1, 4 * channels) for part in ("weight", "bias")}
        for index in range(self.encoder_layers):
            layers |= _prefixed(f"{LAYERS}{index}.", _conformer_layers(self.hidden_size))
            shapes |= _prefixed(f"{LAYERS}{index}.conv_module.conv_block.", _convolutions(self.hidden_size))
        for index in range(self.decoder_layers):
            layers |= _prefixed(f"{DECODER_LAYERS}{index}.", _bart_layers(size))
        for name, shape in layers.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes

    def encoder_blocks(self, weights: Weights, type_name: str) -> list[dict[str, Weight]]:
        """The stages that shorten the spectrogram, and then the Conformer's layers."""
        prefixes = [f"{STAGES}{stage}." for stage in range(len(self.stage_channels))]
        prefixes += [f"{LAYERS}{index}." for index in range(self.encoder_layers)]
        return [_held(under(weights, prefix), type_name) for prefix in prefixes]

    def decoder_blocks(self, weights: Weights, type_name: str) -> list[dict[str, Weight]]:
        """One for each layer."""
        return [_held(under(weights, f"{DECODER_LAYERS}{index}."), type_name) for index in range(self.decoder_layers)]


def decoder_tables(weights: Weights, type_name: str) -> dict[str, Weight]:
    """What the decoder has outside its layers."""
    prefixes = ("token_embedding.", "output_projection.", POSITIONS, "decoder.layernorm_embedding.")
    return _held({name: weight for name, weight in weights.items() if name.startswith(prefixes)}, type_name)


def working_dtype(dtype: str) -> str:
    """It was trained in bfloat16, and nothing says that it stays within float16's range."""
    return "float32" if dtype == "float16" else dtype


def is_sheetsage(weights: Weights) -> bool:
    """By its tensors' names."""
    return POSITIONS in weights and f"{FEATURES}mel_mean" in weights


def open_sheetsage(path: Path | None) -> Component[SheetSageConfig]:
    """The file has no config, so its sizes are read off its tensors. None gives stand-ins for the download."""
    if path is None:
        config = SheetSageConfig()
        return Component(config, placeholders(config.shapes()))
    file = open_weights(path)
    try:
        config = _config_of(file.weights)
    except (LookupError, ValueError) as error:
        raise BadInput(
            f'{path} is not SheetSage2 as one file. Set "files.transcriber" to {Path(PUBLISHED.name).name} from '
            f"{PUBLISHED.repo}, or leave it out."
        ) from error
    return Component(config, take_weights(path, file.weights, config.shapes()), file)


def _config_of(weights: Weights) -> SheetSageConfig:
    def count(prefix: str) -> int:
        return len({match[1] for name in weights if (match := re.match(rf"{re.escape(prefix)}(\d+)\.", name))})

    stages = [f"{STAGES}{stage}.convnext_layers." for stage in range(len(SheetSageConfig.stage_channels))]
    positions, size = weights[POSITIONS].shape
    config = SheetSageConfig(
        stage_channels=tuple(weights[f"{stage}0.depthwise_block.1.weight"].shape[0] for stage in stages),
        stage_depths=tuple(map(count, stages)),
        encoder_layers=count(LAYERS),
        decoder_size=size,
        decoder_layers=count(DECODER_LAYERS),
        max_tokens=positions - FIRST_POSITION,
    )
    if size % HEAD_DIM or config.hidden_size % HEAD_DIM or config.max_tokens < 16 or not config.decoder_layers:
        raise ValueError("its sizes are not those of a transformer")
    return config


def _convnext_layers(channels: int) -> dict[str, Shape]:
    return {
        "depthwise_block.1": (channels, 1, 7),
        "pointwise_block.0": (channels,),
        "pointwise_block.1": (4 * channels, channels),
        "pointwise_block.4": (channels, 4 * channels),
    }


def _conformer_layers(size: int) -> dict[str, Shape]:
    norms = ("ffn1_layer_norm", "attn_layer_norm", "conv_module.layer_norm", "ffn2_layer_norm", "final_layer_norm")
    layers: dict[str, Shape] = dict.fromkeys((*norms, "conv_module.conv_block.4.1"), (size,))
    layers |= {f"attn.{name}_proj": (size, size) for name in ("query", "key", "value", "out")}
    for name in ("ffn1", "ffn2"):
        layers |= {f"{name}.w_1": (4 * size, size), f"{name}.w_2": (size, 4 * size)}
    return layers


def _convolutions(size: int) -> dict[str, Shape]:
    return {"1.weight": (2 * size, size, 1), "3.weight": (size, 1, 31), "6.weight": (size, size, 1)}


def _bart_layers(size: int) -> dict[str, Shape]:
    layers: dict[str, Shape] = {"fc1": (4 * size, size), "fc2": (size, 4 * size), "final_layer_norm": (size,)}
    for attention in ("self_attn", "encoder_attn"):
        layers |= {f"{attention}.{name}_proj": (size, size) for name in ("q", "k", "v", "out")}
        layers[f"{attention}_layer_norm"] = (size,)
    return layers


def _prefixed(prefix: str, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {prefix + name: shape for name, shape in shapes.items()}


def _held(weights: Weights, type_name: str) -> dict[str, Weight]:
    return {name: weight.held_as(type_name) for name, weight in weights.items()}
