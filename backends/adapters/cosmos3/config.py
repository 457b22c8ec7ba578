"""The sizes of Cosmos 3's transformer and sound decoder, under their configs' names, and the tensors they imply."""

from typing import Literal

from backends.adapters.components.config import Config, Rate, Size
from backends.adapters.components.qwen_config import Layers, QwenConfig
from backends.engine.audio_vae.config import AudioVaeConfig
from backends.engine.weights.stored import Shape

LABEL = "Cosmos 3 Nano"
PATCH = 2
FREQ_DIM = 256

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


class _Rope(Config):
    mrope_section: tuple[Size, Size, Size] = (24, 20, 20)


class TransformerConfig(QwenConfig):
    hidden_size: Size = 4096
    intermediate_size: Size = 12288
    num_hidden_layers: Layers = 36
    num_attention_heads: Size = 32
    vocab_size: Size = 151936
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

    def block_names(self, tower: int) -> list[dict[str, str]]:
        """For each layer, the checkpoint's name of each role. The last text layer is needed only for its keys."""
        layers = []
        for index in range(self.num_hidden_layers):
            roles = KEY_VALUE_ROLES if tower == TEXT and index == self.num_hidden_layers - 1 else ROLES
            layers.append({role: f"layers.{index}.{ROLES[role][tower]}.weight" for role in roles})
        return layers

    def shapes(self, with_sound: bool) -> dict[str, Shape]:
        """Only what generating needs: not the language head, the action heads or, without sound, its layers."""
        width, patch, block = self.hidden_size, self.latent_channel * PATCH**2, self.role_shapes()
        layers = [*self.block_names(TEXT), *self.block_names(GENERATION)]
        shapes = {name: block[role] for layer in layers for role, name in layer.items()}
        shapes |= {"embed_tokens.weight": (self.vocab_size, width), "norm_moe_gen.weight": (width,)}
        linears = {"proj_in": (width, patch), "proj_out": (patch, width)}
        linears |= {"time_embedder.linear_1": (width, FREQ_DIM), "time_embedder.linear_2": (width, width)}
        if with_sound:
            linears |= {"audio_proj_in": (width, self.sound_dim), "audio_proj_out": (self.sound_dim, width)}
            shapes["audio_modality_embed"] = (width,)
        for name, shape in linears.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes


class SoundConfig(Config):
    sampling_rate: Size = 48000
    vocoder_input_dim: Size = 64
    dec_dim: Size = 320
    dec_c_mults: tuple[Size, Size, Size, Size, Size] = (1, 2, 4, 8, 16)
    dec_strides: tuple[Size, Size, Size, Size, Size] = (2, 4, 5, 6, 8)
    dec_out_channels: Literal[1, 2] = 2
    dec_type: Literal["oobleck"] = "oobleck"

    def decoder(self) -> AudioVaeConfig:
        sizes = self.vocoder_input_dim, self.dec_dim, self.dec_c_mults, self.dec_strides, self.dec_out_channels
        return AudioVaeConfig(self.sampling_rate, *sizes, pads_odd_strides=True)
