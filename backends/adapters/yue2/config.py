"""The sizes of YuE2's transformer and decoder, under their configs' names, and the tensors they imply."""

import re
from typing import Annotated, Literal

from pydantic import Field

from backends.adapters.components.config import Config, Rate, Size
from backends.adapters.components.qwen_config import Layers, QwenConfig
from backends.adapters.yue2.protocol import CODES, FIRST_CODE
from backends.engine.audio_vae.config import AudioVaeConfig
from backends.engine.weights.stored import Shape

LABEL = "YuE2 3B"
FREQ_DIM = 256
TOKEN_TABLE = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
LAST_NORM = "model.norm.weight"
PLACES = "latent_pos_embed.pe"
ACOUSTIC_LINEARS = ("vae2llm", "llm2vae", "time_embedder.mlp.0", "time_embedder.mlp.2")
"""The acoustic half's layers outside its blocks."""

# The two halves are the same layer under different names: ours -> (the token half's, the acoustic half's).
ROLES = {
    "norm1": ("input_layernorm", "nar_input_layernorm"),
    "norm2": ("post_attention_layernorm", "nar_pre_mlp_layernorm"),
} | {
    role: (name, f"nar_{name}")
    for role, name in {
        "q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj", "out": "self_attn.o_proj",
        "norm_q": "self_attn.q_norm", "norm_k": "self_attn.k_norm",
        "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
    }.items()
}  # fmt: skip
TOKEN_HALF = 0
ACOUSTIC_HALF = 1
FUSED = {"self_attn.qkv_proj": ("q", "k", "v"), "mlp.gate_up_proj": ("gate", "up")}
"""ComfyUI's modules, and the roles whose rows they stack."""


class TransformerConfig(QwenConfig):
    """The model's config.json."""

    model_type: Literal["yue2"] = "yue2"
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Layers = 28
    num_attention_heads: Size = 16
    rope_theta: Rate = 1e6
    vocab_size: Annotated[Size, Field(ge=FIRST_CODE + CODES)] = 184704
    latent_dim: Literal[64] = 64
    latent_type: Literal["vae"] = "vae"
    max_latent_frames: Size = 24576
    timestep_shift: Rate = 1.0
    tie_word_embeddings: Literal[False] = False

    def block_names(self, half: int) -> list[dict[str, str]]:
        """For each layer, the checkpoint's name of each role."""
        return [
            {role: f"model.layers.{index}.{names[half]}.weight" for role, names in ROLES.items()}
            for index in range(self.num_hidden_layers)
        ]

    def shapes(self) -> dict[str, Shape]:
        """Every tensor of the published checkpoint."""
        width = self.hidden_size
        block = self.role_shapes()
        layers = [*self.block_names(TOKEN_HALF), *self.block_names(ACOUSTIC_HALF)]
        shapes = {name: block[role] for layer in layers for role, name in layer.items()}
        shapes |= dict.fromkeys((TOKEN_TABLE, HEAD), (self.vocab_size, width))
        shapes |= {LAST_NORM: (width,), PLACES: (self.max_latent_frames, width)}
        linears = [(width, self.latent_dim), (self.latent_dim, width), (width, FREQ_DIM), (width, width)]
        for name, shape in zip(ACOUSTIC_LINEARS, linears, strict=True):
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes


class _Decoder(Config):
    channels: Size = 64
    c_mults: tuple[Size, Size, Size, Size, Size, Size] = (1, 2, 4, 8, 16, 32)
    strides: tuple[Literal[2], Literal[2], Literal[4], Literal[4], Literal[5], Literal[6]] = (2, 2, 4, 4, 5, 6)
    latent_dim: Literal[64] = 64
    out_channels: Literal[2] = 2
    use_snake: Literal[True] = True
    use_filter: Literal[False] = False
    final_tanh: Literal[False] = False
    snake_type: Literal["vanilla"] = "vanilla"


class OobleckConfig(Config):
    """The VAE's config.json."""

    model_type: Literal["yue2_vae"] = "yue2_vae"
    sample_rate: Literal[48000] = 48000
    decoder_config: _Decoder = _Decoder()

    def decoder(self) -> AudioVaeConfig:
        """As the engine takes it."""
        found = self.decoder_config
        sizes = found.latent_dim, found.channels, found.c_mults, found.strides, found.out_channels
        return AudioVaeConfig(self.sample_rate, *sizes, pads_odd_strides=False)


def stored_vae_name(name: str) -> str:
    """The checkpoint numbers its layers where the engine names them."""
    path, _, tensor = name.removeprefix("decoder.").rpartition(".")
    if match := re.fullmatch(r"block\.(\d)\.(?:res_unit(\d)\.)?(\w+)", path):
        block, unit, part = match.groups()
        parts = ("snake1", "conv1", "snake2", "conv2") if unit else ("snake1", "conv_t1")
        numbers = [int(block) + 1, *([int(unit) + 1] if unit else []), parts.index(part)]
    else:
        numbers = [{"conv1": 0, "snake1": 7, "conv2": 8}[path]]
    return f"decoder.{''.join(f'layers.{number}.' for number in numbers)}{tensor}"
