"""The sizes of a stack of Qwen3 layers, under the names that its config uses, and the memory that they imply."""

from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from backends.adapters.components.config import Config, Rate, Size
from backends.engine.kernels.limits import scratch_bytes
from backends.engine.planning.low_precision import Roundable
from backends.engine.planning.work import Work
from backends.engine.weights.stored import Shape, Weights, bytes_of

Layers = Annotated[int, Field(gt=0, le=1000)]
QUERY_CHUNKS = 3
"""Attention takes this many of the feed-forward's chunks at once: it needs less memory, and short calls idle cores."""


class QwenConfig(Config):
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
    def query_dim(self) -> int:
        """Of all query heads together."""
        return self.num_attention_heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        """Of all key heads together, or all value heads."""
        return self.num_key_value_heads * self.head_dim

    @property
    def is_gated(self) -> bool:
        """Whether the feed-forward is SwiGLU, and not a squared ReLU."""
        return True

    @property
    def ffn_values(self) -> int:
        """What the feed-forward holds for each token, between its layers."""
        return self.intermediate_size * (2 if self.is_gated else 1)

    def role_shapes(self) -> dict[str, Shape]:
        """The shape of each role's weight."""
        hidden_size = self.hidden_size
        widening = (self.intermediate_size, hidden_size)
        shapes: dict[str, Shape] = {
            "norm1": (hidden_size,),
            "norm2": (hidden_size,),
            "norm_q": (self.head_dim,),
            "norm_k": (self.head_dim,),
            "q": (self.query_dim, hidden_size),
            "k": (self.kv_dim, hidden_size),
            "v": (self.kv_dim, hidden_size),
            "out": (hidden_size, self.query_dim),
            "gate": widening,
            "up": widening,
            "down": widening[::-1],
        }
        return {role: shape for role, shape in shapes.items() if self.is_gated or role != "gate"}

    def values_per_token(self) -> int:
        """Alive for each token of a chunk."""
        attention = max(self.hidden_size, 2 * self.query_dim) + self.query_dim
        return max(2 * self.hidden_size + self.ffn_values, QUERY_CHUNKS * attention)


def _expanded_stages(block: Weights, type_name: str) -> list[int]:
    """Attention's weights are expanded together, and then the feed-forward's."""
    sizes = {name.removesuffix(".weight"): weight.expanded_bytes(type_name) for name, weight in block.items()}
    return [sum(sizes.get(role, 0) for role in stage) for stage in (("q", "k", "v", "out"), ("gate", "up", "down"))]


def expansion_bytes(block: Weights, type_name: str, queries: int, scores: int = 0) -> int:
    """With the plain kernels' scratch."""
    largest_packed = max((weight.count for weight in block.values() if weight.packing), default=0)
    rotated = queries * block.get("q.weight", block["k.weight"]).shape[0]
    return max(_expanded_stages(block, type_name)) + scratch_bytes(max(largest_packed, rotated), scores)


def _attention_bytes(config: QwenConfig, type_name: str, queries: int) -> int:
    return bytes_of(type_name, queries * (max(config.hidden_size, config.query_dim) + config.query_dim))


def lean_layer_bytes(config: QwenConfig, block: Weights, type_name: str, queries: int, rows: int) -> int:
    """The larger of attention on so many queries and the feed-forward on so many rows, each with its weights."""
    attention, feeding = _expanded_stages(block, type_name)
    attention += _attention_bytes(config, type_name, queries)
    return max(attention, feeding + bytes_of(type_name, rows * (config.hidden_size + config.ffn_values)))


def roundable_layer(config: QwenConfig, block: Weights, type_name: str, keys: int, rows: int) -> Roundable:
    """For a feed-forward on so many rows at a time, which is the larger stage."""
    values = config.ffn_values * config.hidden_size + config.intermediate_size * (config.hidden_size + rows)
    at_once = min(QUERY_CHUNKS * rows, keys)
    queries = at_once * config.num_attention_heads // config.num_key_value_heads
    attention_weights, expanded = _expanded_stages(block, type_name)
    quantized_weights = 2 * config.hidden_size * (config.query_dim + config.kv_dim)
    attention = max(attention_weights, quantized_weights) + _attention_bytes(config, type_name, at_once)
    slack = lean_layer_bytes(config, block, type_name, at_once, rows) - attention
    return Roundable(values, expanded, config.head_dim, config.num_key_value_heads, (keys, queries), slack)


def layer_work(config: QwenConfig, type_name: str, tokens: int, keys: float, chunk: int) -> Work:
    """One layer over tokens that each attend to so many keys."""
    values = sum(rows * columns[0] for rows, *columns in config.role_shapes().values() if columns)
    rotated = config.query_dim + config.kv_dim
    traffic = bytes_of(type_name, tokens * (8 * config.hidden_size + 3 * config.intermediate_size + 2 * rotated))
    return Work(
        products=2 * tokens * values,
        attention=4 * tokens * keys * config.query_dim,
        traffic=traffic,
        plain_traffic=2.5 * traffic,
        launches=12 + 24 * -(-tokens // chunk),
    )
