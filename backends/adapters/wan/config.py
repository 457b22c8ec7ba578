"""The sizes of Wan's transformer and text encoder, and the tensors that follow from them."""

from dataclasses import dataclass

from backends.engine.weights.stored import Shape

TEXT_TOKENS = 512
PATCH = 2
"""A token is this many latent rows and columns, in one latent frame."""


def _linear(name: str, inputs: int, outputs: int) -> dict[str, Shape]:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


@dataclass(frozen=True)
class TransformerConfig:
    hidden_size: int
    ffn_dim: int
    layers: int
    in_channels: int
    out_channels: int
    head_dim: int = 128
    text_dim: int = 4096
    freq_dim: int = 256
    eps: float = 1e-6
    max_positions: int = 1024

    @property
    def heads(self) -> int:
        return self.hidden_size // self.head_dim

    def block_shapes(self) -> dict[str, Shape]:
        """One block's tensors, named without the block's number."""
        hidden_size = self.hidden_size
        shapes: dict[str, Shape] = {
            "scale_shift_table": (1, 6, hidden_size),
            "norm2.weight": (hidden_size,),
            "norm2.bias": (hidden_size,),
        }
        for attention in ("attn1", "attn2"):
            shapes |= {f"{attention}.norm_q.weight": (hidden_size,), f"{attention}.norm_k.weight": (hidden_size,)}
            for projection in ("to_q", "to_k", "to_v", "to_out.0"):
                shapes |= _linear(f"{attention}.{projection}", hidden_size, hidden_size)
        return (
            shapes
            | _linear("ffn.net.0.proj", hidden_size, self.ffn_dim)
            | _linear("ffn.net.2", self.ffn_dim, hidden_size)
        )

    def shapes(self) -> dict[str, Shape]:
        """Every tensor, by diffusers' name."""
        hidden_size = self.hidden_size
        shapes: dict[str, Shape] = {
            "patch_embedding.weight": (hidden_size, self.in_channels, 1, PATCH, PATCH),
            "patch_embedding.bias": (hidden_size,),
            "scale_shift_table": (1, 2, hidden_size),
        }
        for embedder, inputs in (("text_embedder", self.text_dim), ("time_embedder", self.freq_dim)):
            shapes |= _linear(f"condition_embedder.{embedder}.linear_1", inputs, hidden_size)
            shapes |= _linear(f"condition_embedder.{embedder}.linear_2", hidden_size, hidden_size)
        shapes |= _linear("condition_embedder.time_proj", hidden_size, 6 * hidden_size)
        shapes |= _linear("proj_out", hidden_size, self.out_channels * PATCH**2)
        block = self.block_shapes()
        return shapes | {f"blocks.{index}.{name}": block[name] for index in range(self.layers) for name in block}


@dataclass(frozen=True)
class TextConfig:
    """UMT5's encoder; the defaults are XXL's."""

    hidden_size: int = 4096
    ffn_dim: int = 10240
    layers: int = 24
    heads: int = 64
    head_dim: int = 64
    vocabulary: int = 256384
    buckets: int = 32
    max_distance: int = 128
    eps: float = 1e-6

    @property
    def cache_key(self) -> str:
        """Spelt as in the keys of the prompts that users have cached, so it must not follow a rename."""
        return (
            f"TextGeometry(width={self.hidden_size}, ffn_width={self.ffn_dim}, layers={self.layers}, "
            f"heads={self.heads}, head_width={self.head_dim}, vocabulary={self.vocabulary}, buckets={self.buckets}, "
            f"max_distance={self.max_distance}, eps={self.eps})"
        )

    def shapes(self) -> dict[str, Shape]:
        """Every tensor, by transformers' name."""
        hidden_size = self.hidden_size
        inner = self.heads * self.head_dim
        block: dict[str, Shape] = {
            "0.layer_norm": (hidden_size,),
            "0.SelfAttention.q": (inner, hidden_size),
            "0.SelfAttention.k": (inner, hidden_size),
            "0.SelfAttention.v": (inner, hidden_size),
            "0.SelfAttention.o": (hidden_size, inner),
            "0.SelfAttention.relative_attention_bias": (self.buckets, self.heads),
            "1.layer_norm": (hidden_size,),
            "1.DenseReluDense.wi_0": (self.ffn_dim, hidden_size),
            "1.DenseReluDense.wi_1": (self.ffn_dim, hidden_size),
            "1.DenseReluDense.wo": (hidden_size, self.ffn_dim),
        }
        ends: dict[str, Shape] = {
            "shared.weight": (self.vocabulary, hidden_size),
            "encoder.final_layer_norm.weight": (hidden_size,),
        }
        layers = range(self.layers)
        return ends | {f"encoder.block.{index}.layer.{name}.weight": block[name] for index in layers for name in block}
