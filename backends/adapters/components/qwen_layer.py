"""The parts of a Qwen layer that several families are built from, over many tokens at once.

A block's weights are named by their roles: norm1, q, k, v, norm_q, norm_k, out, norm2, gate, up and down.
Qwen2 has no norm_q and norm_k, and Nemotron no gate either.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from backends.adapters.components.qwen_config import QUERY_CHUNKS, QwenConfig
from backends.engine.kernels.headroom import stream_eps, stream_scale
from backends.engine.kernels.low_precision import AttentionOver
from backends.engine.kernels.norm.plain import rotate_halves
from backends.engine.layers import Layers, Operand
from backends.engine.planning.demand import chunks
from backends.engine.streaming.block import Block
from backends.engine.video_attention import Site, VideoAttention


def rotary_rates(config: QwenConfig) -> Tensor:
    """RoPE's angle for each pair of channels, from one position to the next."""
    rates: Tensor = 1.0 / config.rope_theta ** (torch.arange(0, config.head_dim, 2) / config.head_dim)
    return rates


def rotary_table(angles: Tensor) -> Tensor:
    """[tokens, pairs, (cos, sin)], in float32 as in training."""
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def text_rotary(config: QwenConfig, start: int, stop: int) -> Tensor:
    """The table for a run of text positions."""
    return rotary_table(torch.arange(start, stop, dtype=torch.float32)[:, None] * rotary_rates(config))


def _normed(block: Block, name: str, x: Tensor, config: QwenConfig, layers: Layers) -> Operand:
    return layers.rms_norm(x, block.tensor(f"{name}.weight", x.dtype), stream_eps(config.rms_norm_eps, x.dtype))


def feed_forward(block: Block, parts: Sequence[Tensor], config: QwenConfig, layers: Layers) -> None:
    """Adds its result to each of the `parts`, which are [tokens, hidden size]."""
    gate = layers.linear(block, "gate") if config.is_gated else None
    up = layers.linear(block, "up", into_stream=config.is_gated)
    down = layers.linear(block, "down")
    for x in parts:
        normed = _normed(block, "norm2", x, config, layers)
        down.add_to(x, layers.silu_gate_(gate(normed), up(normed)) if gate else _squared_relu_(up(normed)))


def _squared_relu_(x: Tensor) -> Tensor:
    """On the stream's scale, which is applied before squaring so that float16 does not overflow."""
    scale = stream_scale(x.dtype)
    return (x if scale == 1 else x.mul_(math.sqrt(scale))).relu_().square_()


class Attention:
    """A block's attention weights, expanded once for any number of sequences."""

    def __init__(self, block: Block, config: QwenConfig, layers: Layers) -> None:
        self._block = block
        self._config = config
        self._layers = layers
        names = filter(block.has, ("q", "k", "v", "out"))
        self._linears = {name: layers.linear(block, name, into_stream=name == "out") for name in names}

    def normed(self, x: Tensor) -> Operand:
        """[tokens, hidden size]: what the keys, values and queries are computed from."""
        return _normed(self._block, "norm1", x, self._config, self._layers)

    def keys_and_values(self, normed: Operand, rotary: Tensor, out: Tensor | None = None) -> Tensor:
        """[(keys, values), tokens, kv_dim]."""
        if out is None:
            out = rotary.new_empty(2, len(rotary), self._config.kv_dim, dtype=self._layers.dtype)
        self.keys(normed, rotary, out[0])
        self._linears["v"](normed, out=out[1])
        return out

    def keys(self, normed: Operand, rotary: Tensor, out: Tensor, norm: str = "norm_k") -> Tensor:
        """[tokens, kv_dim], through the block's `norm` if it has that."""
        return self._rotated("k", norm, normed, rotary, out)

    def queries(self, normed: Operand, rotary: Tensor) -> Tensor:
        """[tokens, query_dim]."""
        return self._rotated("q", "norm_q", normed, rotary, None)

    def add_to(self, x: Tensor, attended: Tensor) -> None:
        """Adds attention's result to the tokens, through the output layer."""
        self._linears["out"].add_to(x, attended)

    def attend_unmasked(
        self, x: Tensor, rotary: Tensor, memory: Tensor, chunk_tokens: int, attention_over: AttentionOver
    ) -> None:
        """`memory` has room for the tokens' own keys and values, and after that holds a prefix's."""
        parts = chunks(0, len(x), QUERY_CHUNKS * chunk_tokens)
        self.attend_to_video(x, rotary, memory, parts, VideoAttention(attention_over), layer=0, noise=0.0)

    def attend_to_video(
        self,
        x: Tensor,
        rotary: Tensor,
        memory: Tensor,
        parts: Sequence[slice],
        attention: VideoAttention,
        layer: int,
        noise: float,
        first_needed: int = 0,
    ) -> None:
        """The same for tokens in the order and the `parts` of a `VideoAttention`.

        Parts before the token `first_needed` give their keys and values, and stay as they are.
        """

        def queries_at(rows: slice | Tensor) -> Tensor:
            return self.queries(self.normed(x[rows]), rotary[rows])

        queries = None
        for part in parts:
            normed = self.normed(x[part])
            self.keys_and_values(normed, rotary[part], memory[:, part])
            queries = self.queries(normed, rotary[part]) if part is parts[-1] else None
            del normed
        attend = attention.over(memory[0], memory[1], self._config.num_key_value_heads, Site(layer, noise, queries_at))
        # Backwards, to reuse the last part's norm.
        for part in (part for part in reversed(parts) if part.start >= first_needed):
            self.add_to(x[part], attend(queries_at(part) if queries is None else queries, part))
            queries = None

    def _rotated(self, name: str, norm: str, normed: Operand, rotary: Tensor, out: Tensor | None) -> Tensor:
        x = self._linears[name](normed, out)
        if self._block.has(norm):
            weight = self._block.tensor(f"{norm}.weight", x.dtype)
            return self._layers.kernels.head_rotate_(x, weight, self._config.rms_norm_eps, rotary)
        heads = x.view(len(x), -1, self._config.head_dim)
        rotate_halves(heads.clone(), rotary, out=heads)
        return x
