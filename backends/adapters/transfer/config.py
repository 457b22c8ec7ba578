"""The sizes of Transfer's transformer, controlnets and text model, under their configs' names, and their tensors."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from backends.adapters.components.config import Config, Rate, Size
from backends.adapters.components.qwen_config import Layers, QwenConfig
from backends.engine.weights.stored import Shape
from backends.errors import BadInput

LABEL = "Cosmos Transfer 2.5"
PATCH = 2
LATENT_CHANNELS = 16
TEXT_TOKENS = 512
STYLE_ROLES = ("attn2.q_img.weight", "attn2.k_img.weight", "attn2.q_img_norm.weight", "attn2.k_img_norm.weight")
TEXT_ROLES = {
    "norm1": "input_layernorm", "norm2": "post_attention_layernorm",
    "q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj", "out": "self_attn.o_proj",
    "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
}  # fmt: skip


class _Net(Config):
    """What the transformer and a controlnet have in common."""

    num_attention_heads: Size = 16
    attention_head_dim: Annotated[Size, Field(multiple_of=2, ge=12)] = 128
    mlp_ratio: Annotated[Rate, Field(le=64)] = 4.0
    adaln_lora_dim: Size = 256
    text_embed_dim: Size = 1024
    crossattn_proj_in_channels: Size = 100352
    img_context_dim_in: Size = 1152
    rope_scale: tuple[Rate, Rate, Rate] = (1.0, 3.0, 3.0)
    patch_size: tuple[Literal[1], Literal[2], Literal[2]] = (1, 2, 2)
    use_crossattn_projection: Literal[True] = True
    extra_pos_embed_type: None = None

    @property
    def hidden_size(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def ffn_dim(self) -> int:
        return int(self.hidden_size * self.mlp_ratio)

    def _shapes(self, blocks: list[str], linears: dict[str, Shape]) -> dict[str, Shape]:
        hidden_size = self.hidden_size
        head = (self.attention_head_dim,)
        rank = self.adaln_lora_dim
        squares = ("attn1.to_q", "attn1.to_k", "attn1.to_v", "attn1.to_out.0", "attn2.to_q", "attn2.to_out.0")
        block: dict[str, Shape] = dict.fromkeys(
            (*squares, "attn2.q_img", "attn2.k_img", "attn2.v_img"), (hidden_size, hidden_size)
        )
        block |= dict.fromkeys(("attn2.to_k", "attn2.to_v"), (hidden_size, self.text_embed_dim))
        block |= {f"attn{number}.norm_{name}": head for number in (1, 2) for name in "qk"}
        block |= {"attn2.q_img_norm": head, "attn2.k_img_norm": head}
        block |= {"ff.net.0.proj": (self.ffn_dim, hidden_size), "ff.net.2": (hidden_size, self.ffn_dim)}
        for number in (1, 2, 3):
            block |= {f"norm{number}.linear_1": (rank, hidden_size), f"norm{number}.linear_2": (3 * hidden_size, rank)}
        bare = {f"{prefix}{name}": shape for prefix in blocks for name, shape in block.items()}
        bare |= {
            "time_embed.t_embedder.linear_1": (hidden_size, hidden_size),
            "time_embed.t_embedder.linear_2": (3 * hidden_size, hidden_size),
        }
        shapes = {
            f"{name}.weight": shape for name, shape in (bare | linears | {"time_embed.norm": (hidden_size,)}).items()
        }
        text = self.text_embed_dim, self.crossattn_proj_in_channels
        style = hidden_size, self.img_context_dim_in
        return shapes | _with_biases({"crossattn_proj.0": text, "img_context_proj.0": style})


def _with_biases(linears: dict[str, Shape]) -> dict[str, Shape]:
    biases = {f"{name}.bias": shape[:1] for name, shape in linears.items()}
    return {f"{name}.weight": shape for name, shape in linears.items()} | biases


class TransformerConfig(_Net):
    class_name: Literal["CosmosTransformer3DModel"] = Field(default="CosmosTransformer3DModel", alias="_class_name")
    num_layers: Layers = 28
    controlnet_block_every_n: Layers = 7
    img_context_num_tokens: Size = 256
    in_channels: Literal[17] = 17
    out_channels: Literal[16] = 16
    concat_padding_mask: Literal[True] = True

    def block_prefixes(self) -> list[str]:
        """What the names of each block's tensors start with."""
        return [f"transformer_blocks.{index}." for index in range(self.num_layers)]

    def shapes(self) -> dict[str, Shape]:
        """Every tensor, by diffusers' name."""
        hidden_size = self.hidden_size
        rank = self.adaln_lora_dim
        ends: dict[str, Shape] = {
            "patch_embed.proj": (hidden_size, 18 * PATCH**2),
            "proj_out": (16 * PATCH**2, hidden_size),
        }
        return self._shapes(
            self.block_prefixes(),
            ends | {"norm_out.linear_1": (rank, hidden_size), "norm_out.linear_2": (2 * hidden_size, rank)},
        )


class ControlConfig(_Net):
    class_name: Literal["CosmosControlNetModel"] = Field(default="CosmosControlNetModel", alias="_class_name")
    n_controlnet_blocks: Layers = 4
    in_channels: Annotated[Size, Field(ge=18)] = 130
    latent_channels: Literal[18] = 18

    def block_prefixes(self) -> list[str]:
        """What the names of each block's tensors start with."""
        return [f"control_blocks.{index}." for index in range(self.n_controlnet_blocks)]

    def shapes(self) -> dict[str, Shape]:
        """Every tensor, by diffusers' name."""
        hidden_size = self.hidden_size
        blocks = self.block_prefixes()
        ends: dict[str, Shape] = {"patch_embed.proj": (hidden_size, self.in_channels * PATCH**2)}
        ends["patch_embed_base.proj"] = (hidden_size, 18 * PATCH**2)
        joints = [f"{blocks[0]}before_proj", *(f"{prefix}after_proj" for prefix in blocks)]
        return self._shapes(blocks, ends) | _with_biases(dict.fromkeys(joints, (hidden_size, hidden_size)))

    @classmethod
    def beside(cls, transformer: TransformerConfig) -> "ControlConfig":
        """The controlnet that goes with a transformer."""
        joints = -(-transformer.num_layers // transformer.controlnet_block_every_n)
        return cls(n_controlnet_blocks=joints, **{name: getattr(transformer, name) for name in _Net.model_fields})

    def check_fits(self, transformer: TransformerConfig, folder: Path) -> None:
        """Refuses a controlnet that was made for another transformer."""
        fitting = self.beside(transformer)
        if any(getattr(self, name) != getattr(fitting, name) for name in ("n_controlnet_blocks", *_Net.model_fields)):
            raise BadInput(f"The controlnet in {folder} was not made for this transformer. Use its own.")


class TextConfig(QwenConfig):
    """The language model of Qwen2.5-VL."""

    hidden_size: Size = 3584
    intermediate_size: Size = 18944
    num_hidden_layers: Layers = 28
    num_attention_heads: Size = 28
    num_key_value_heads: Size = 4
    vocab_size: Size = 152064
    rope_theta: Rate = 1e6
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 nests what 4 kept at the top."""
        for name in ("text_config", "rope_parameters"):
            config = config | config[name] if isinstance(config.get(name), dict) else config
        hidden_size = config.get("hidden_size")
        heads = config.get("num_attention_heads")
        return (
            {"head_dim": hidden_size // heads} | config if type(hidden_size) is type(heads) is int and heads else config
        )

    def block_names(self) -> list[dict[str, str]]:
        """For each layer, the checkpoint's name of each role's weight and bias."""
        parts = [(role, "weight") for role in TEXT_ROLES] + [(role, "bias") for role in "qkv"]
        return [
            {f"{role}.{part}": f"model.layers.{index}.{TEXT_ROLES[role]}.{part}" for role, part in parts}
            for index in range(self.num_hidden_layers)
        ]

    def shapes(self) -> dict[str, Shape]:
        """Neither the vision tower nor the head."""
        roles = self.role_shapes()
        shapes = {
            name: roles[role.partition(".")[0]][: 1 if role.endswith("bias") else 2]
            for layer in self.block_names()
            for role, name in layer.items()
        }
        table = {"model.embed_tokens.weight": (self.vocab_size, self.hidden_size)}
        return shapes | table | {"model.norm.weight": (self.hidden_size,)}
