"""The sizes of Cosmos 3's transformer and sound decoder, under their configs' names, and the tensors they imply."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from backends.engine.weights.stored import Shape
from backends.errors import BadInput
from backends.files import read_json_object

PATCH = 2
TIME_WIDTH = 256
Size = Annotated[int, Field(gt=0, le=1 << 20)]
Rate = Annotated[float, Field(gt=0)]

# The two towers are the same block under different names: ours -> (the text tower's, the generation tower's).
ROLES = {
    "norm1": ("input_layernorm", "input_layernorm_moe_gen"),
    "k": ("self_attn.to_k", "self_attn.add_k_proj"),
    "v": ("self_attn.to_v", "self_attn.add_v_proj"),
    "norm_k": ("self_attn.norm_k", "self_attn.norm_added_k"),
    "q": ("self_attn.to_q", "self_attn.add_q_proj"),
    "norm_q": ("self_attn.norm_q", "self_attn.norm_added_q"),
    "out": ("self_attn.to_out", "self_attn.to_add_out"),
    "norm2": ("post_attention_layernorm", "post_attention_layernorm_moe_gen"),
    "gate": ("mlp.gate_proj", "mlp_moe_gen.gate_proj"),
    "up": ("mlp.up_proj", "mlp_moe_gen.up_proj"),
    "down": ("mlp.down_proj", "mlp_moe_gen.down_proj"),
}
KEY_VALUE_ROLES = ("norm1", "k", "v", "norm_k")
TEXT, GENERATION = 0, 1


class _Config(BaseModel):
    """The defaults are Nano's. A `Literal` marks a setting that other Cosmos 3 models change and we do not follow."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        values = {key: value for key, value in read_json_object(path).items() if value is not None}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise BadInput(f"{path} has a \"{key}\" that is not Cosmos 3 Nano's. Use that model's folder.") from error


class _Rope(_Config):
    mrope_section: tuple[Size, Size, Size] = (24, 20, 20)


class Geometry(_Config):
    hidden_size: Size = 4096
    intermediate_size: Size = 12288
    num_hidden_layers: Annotated[int, Field(gt=0, le=1000)] = 36
    num_attention_heads: Size = 32
    num_key_value_heads: Size = 8
    head_dim: Size = 128
    vocab_size: Size = 151936
    rms_norm_eps: Rate = 1e-6
    rope_theta: Rate = 5e6
    rope_scaling: _Rope = _Rope()
    rope_axes_dim: tuple[Size, Size, Size] | None = None
    base_fps: Rate = 24
    timestep_scale: Rate = 0.001
    unified_3d_mrope_temporal_modality_margin: Size = 15000
    sound_gen: bool = False
    sound_dim: Size = 64
    sound_latent_fps: Rate = 25
    latent_channel: Literal[48] = 48
    latent_patch_size: Literal[2] = 2
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    qk_norm_for_text: Literal[True] = True
    enable_fps_modulation: Literal[True] = True
    unified_3d_mrope_reset_spatial_ids: Literal[True] = True

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.num_key_value_heads * self.head_dim

    def block_names(self, tower: int) -> list[dict[str, str]]:
        """For each layer, the checkpoint's name of each role. The last text layer is needed only for its keys."""
        layers = []
        for index in range(self.num_hidden_layers):
            roles = KEY_VALUE_ROLES if tower == TEXT and index == self.num_hidden_layers - 1 else ROLES
            layers.append({role: f"layers.{index}.{ROLES[role][tower]}.weight" for role in roles})
        return layers

    def shapes(self, with_sound: bool) -> dict[str, Shape]:
        """Only what generating needs: not the language head, the action heads or, without sound, its layers."""
        width, ffn, patch = self.hidden_size, self.intermediate_size, self.latent_channel * PATCH**2
        block: dict[str, Shape] = {
            "norm1": (width,), "norm2": (width,), "norm_q": (self.head_dim,), "norm_k": (self.head_dim,),
            "q": (self.query_width, width), "k": (self.key_width, width), "v": (self.key_width, width),
            "out": (width, self.query_width), "gate": (ffn, width), "up": (ffn, width), "down": (width, ffn),
        }  # fmt: skip
        layers = [*self.block_names(TEXT), *self.block_names(GENERATION)]
        shapes = {name: block[role] for layer in layers for role, name in layer.items()}
        shapes |= {"embed_tokens.weight": (self.vocab_size, width), "norm_moe_gen.weight": (width,)}
        linears = {"proj_in": (width, patch), "proj_out": (patch, width)}
        linears |= {"time_embedder.linear_1": (width, TIME_WIDTH), "time_embedder.linear_2": (width, width)}
        if with_sound:
            linears |= {"audio_proj_in": (width, self.sound_dim), "audio_proj_out": (self.sound_dim, width)}
            shapes["audio_modality_embed"] = (width,)
        for name, shape in linears.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes


class SoundGeometry(_Config):
    sampling_rate: Size = 48000
    vocoder_input_dim: Size = 64
    dec_dim: Size = 320
    dec_c_mults: tuple[Size, Size, Size, Size, Size] = (1, 2, 4, 8, 16)
    dec_strides: tuple[Size, Size, Size, Size, Size] = (2, 4, 5, 6, 8)
    dec_out_channels: Literal[1, 2] = 2
    dec_type: Literal["oobleck"] = "oobleck"

    @property
    def hop(self) -> int:
        return math.prod(self.dec_strides)

    def latent_frames(self, video_frames: int, fps: float) -> int:
        return -(-int(video_frames / fps * self.sampling_rate) // self.hop)

    def stages(self) -> list[tuple[int, int, int]]:
        """Each upsampling's input channels, output channels and stride."""
        widths = [self.dec_dim * factor for factor in (*reversed(self.dec_c_mults), 1)]
        return list(zip(widths, widths[1:], reversed(self.dec_strides), strict=False))

    def reach(self) -> int:
        """How many latent frames to each side a sample depends on."""
        frames, rate = 3.0, 1
        for *_, stride in self.stages():
            frames += 1 / rate + 3 * (1 + 3 + 9) / (rate * stride)
            rate *= stride
        return math.ceil(frames + 3 / rate)

    def shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}

        def conv(name: str, *shape: int, bias: int | None) -> None:
            shapes.update({f"{name}.weight_v": shape, f"{name}.weight_g": (shape[0], 1, 1)})
            shapes.update({f"{name}.bias": (bias,)} if bias else {})

        def snake(name: str, channels: int) -> None:
            shapes.update({f"{name}.{part}": (1, channels, 1) for part in ("alpha", "beta")})

        widest = self.stages()[0][0]
        conv("decoder.conv1", widest, self.vocoder_input_dim, 7, bias=widest)
        for index, (inputs, outputs, stride) in enumerate(self.stages()):
            block = f"decoder.block.{index}"
            snake(f"{block}.snake1", inputs)
            conv(f"{block}.conv_t1", inputs, outputs, 2 * stride, bias=outputs)
            for unit in (1, 2, 3):
                for number, kernel in ((1, 7), (2, 1)):
                    snake(f"{block}.res_unit{unit}.snake{number}", outputs)
                    conv(f"{block}.res_unit{unit}.conv{number}", outputs, outputs, kernel, bias=outputs)
        snake("decoder.snake1", self.dec_dim)
        conv("decoder.conv2", self.dec_out_channels, self.dec_dim, 7, bias=None)
        return shapes
