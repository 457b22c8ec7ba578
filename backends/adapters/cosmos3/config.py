"""The sizes of Cosmos 3's transformer and sound decoder, under their configs' names, and the tensors they imply."""

from typing import Any, Literal

from backends.adapters.components.config import Config, Rate, Size
from backends.adapters.components.qwen_config import Layers, QwenConfig
from backends.engine.audio_vae.config import AudioVaeConfig
from backends.engine.weights.stored import Shape

NANO = "cosmos3-nano"
EDGE = "cosmos3-edge"
LABELS = {NANO: "Cosmos 3 Nano", EDGE: "Cosmos 3 Edge"}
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
HANDED_ON_NORM = "norm_k_handed_on"
"""Edge's text attends with bare keys, and norms them only for the generation tower."""
KEY_VALUE_ROLES = ("norm1", "k", "v", "norm_k", HANDED_ON_NORM)
TEXT = 0
GENERATION = 1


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
    action_dim: Size = 64
    num_embodiment_domains: Size = 32
    latent_channel: Literal[48] = 48
    latent_patch_size: Literal[2] = 2
    hidden_act: Literal["silu", "relu2"] = "silu"
    attention_bias: Literal[False] = False
    qk_norm_for_text: bool = True
    use_und_k_norm_for_gen: bool = False
    enable_fps_modulation: Literal[True] = True
    unified_3d_mrope_reset_spatial_ids: Literal[True] = True

    @property
    def is_gated(self) -> bool:
        return self.hidden_act == "silu"

    @property
    def is_edge(self) -> bool:
        """Edge is built on Nemotron, and Nano on Qwen."""
        return not self.is_gated

    @property
    def text_identity(self) -> dict[str, Any]:
        """For the text cache's key. What is left out either has no part in the text, or shows in the weights."""
        return self.model_dump(exclude={"action_dim", "num_embodiment_domains", "use_und_k_norm_for_gen"})

    def block_names(self, tower: int) -> list[dict[str, str]]:
        """For each layer, the checkpoint's name of each role. The last text layer is needed only for its keys."""
        names = {role: both[tower] for role, both in ROLES.items() if self.is_gated or role != "gate"}
        if tower == TEXT and not self.qk_norm_for_text:
            del names["norm_q"], names["norm_k"]
            if self.use_und_k_norm_for_gen:
                names[HANDED_ON_NORM] = "self_attn.k_norm_und_for_gen"
        layers = [
            {role: f"layers.{index}.{name}.weight" for role, name in names.items()}
            for index in range(self.num_hidden_layers)
        ]
        if tower == TEXT:
            layers[-1] = {role: name for role, name in layers[-1].items() if role in KEY_VALUE_ROLES}
        return layers

    def shapes(self, with_sound: bool) -> dict[str, Shape]:
        """Only what generating needs: not the language head, the action heads or, without sound, its layers."""
        hidden_size = self.hidden_size
        patch = self.latent_channel * PATCH**2
        block = self.role_shapes() | {HANDED_ON_NORM: (self.head_dim,)}
        layers = [*self.block_names(TEXT), *self.block_names(GENERATION)]
        shapes = {name: block[role] for layer in layers for role, name in layer.items()}
        shapes |= {"embed_tokens.weight": (self.vocab_size, hidden_size), "norm_moe_gen.weight": (hidden_size,)}
        linears = {
            "proj_in": (hidden_size, patch),
            "proj_out": (patch, hidden_size),
            "time_embedder.linear_1": (hidden_size, FREQ_DIM),
            "time_embedder.linear_2": (hidden_size, hidden_size),
        }
        if with_sound:
            linears |= {"audio_proj_in": (hidden_size, self.sound_dim), "audio_proj_out": (self.sound_dim, hidden_size)}
            shapes["audio_modality_embed"] = (hidden_size,)
        for name, shape in linears.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes

    def action_shapes(self) -> dict[str, Shape]:
        """The action heads. A domain's row of `fc` is a matrix of [inputs, outputs]."""
        domains = self.num_embodiment_domains
        matrices = (domains, self.action_dim * self.hidden_size)
        return {
            "action_modality_embed": (self.hidden_size,),
            "action_proj_in.fc.weight": matrices,
            "action_proj_in.bias.weight": (domains, self.hidden_size),
            "action_proj_out.fc.weight": matrices,
            "action_proj_out.bias.weight": (domains, self.action_dim),
        }


PUBLISHED = {
    NANO: TransformerConfig(sound_gen=True),
    EDGE: TransformerConfig(
        hidden_size=2048,
        intermediate_size=9216,
        num_hidden_layers=28,
        num_attention_heads=16,
        vocab_size=131072,
        rms_norm_eps=1e-5,
        rope_theta=1e8,
        hidden_act="relu2",
        qk_norm_for_text=False,
        use_und_k_norm_for_gen=True,
    ),
}


class SoundConfig(Config):
    sampling_rate: Size = 48000
    vocoder_input_dim: Size = 64
    dec_dim: Size = 320
    dec_c_mults: tuple[Size, Size, Size, Size, Size] = (1, 2, 4, 8, 16)
    dec_strides: tuple[Size, Size, Size, Size, Size] = (2, 4, 5, 6, 8)
    dec_out_channels: Literal[1, 2] = 2
    dec_type: Literal["oobleck"] = "oobleck"

    def decoder(self) -> AudioVaeConfig:
        """Its sizes as the engine takes them."""
        sizes = self.vocoder_input_dim, self.dec_dim, self.dec_c_mults, self.dec_strides, self.dec_out_channels
        return AudioVaeConfig(self.sampling_rate, *sizes, pads_odd_strides=True)
