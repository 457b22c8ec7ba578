"""The sizes of a stack of Qwen3 layers, under the names that its config uses, and the memory that they imply."""

from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from backends.adapters.config import Config, Rate, Size
from backends.engine.kernels.limits import scratch_bytes
from backends.engine.weights.stored import Shape, Weights

Layers = Annotated[int, Field(gt=0, le=1000)]
QUERY_CHUNKS = 3
"""Attention takes this many of the feed-forward's chunks at once: it needs less memory, and short calls idle cores."""


class QwenGeometry(Config):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size = 8
    head_dim: Annotated[Size, Field(multiple_of=2)] = 128
    rms_norm_eps: Rate = 1e-6
    rope_theta: Rate

    @field_validator("num_key_value_heads")
    @classmethod
    def _divides_the_heads(cls, value: int, info: ValidationInfo) -> int:
        if info.data.get("num_attention_heads", value) % value:
            raise ValueError("does not divide the number of heads")
        return value

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.num_key_value_heads * self.head_dim

    def role_shapes(self) -> dict[str, Shape]:
        width, ffn = self.hidden_size, self.intermediate_size
        return {
            "norm1": (width,), "norm2": (width,), "norm_q": (self.head_dim,), "norm_k": (self.head_dim,),
            "q": (self.query_width, width), "k": (self.key_width, width), "v": (self.key_width, width),
            "out": (width, self.query_width), "gate": (ffn, width), "up": (ffn, width), "down": (width, ffn),
        }  # fmt: skip

    def values_per_token(self) -> int:
        """Alive for each token of a chunk."""
        attention = max(self.hidden_size, 2 * self.query_width) + self.query_width
        return max(2 * self.hidden_size + 2 * self.intermediate_size, QUERY_CHUNKS * attention)


def expansion_bytes(block: Weights, type_name: str, queries: int, scores: int = 0) -> int:
    """Attention's weights are expanded together, and then the feed-forward's. The kernels' scratch is included."""
    stages = ("q", "k", "v", "out"), ("gate", "up", "down")
    sizes = {name.removesuffix(".weight"): weight.expanded_bytes(type_name) for name, weight in block.items()}
    largest_packed = max((weight.count for weight in block.values() if weight.packing), default=0)
    turned = queries * block.get("q.weight", block["k.weight"]).shape[0]
    return max(sum(sizes.get(role, 0) for role in stage) for stage in stages) + scratch_bytes(
        max(largest_packed, turned), scores
    )
