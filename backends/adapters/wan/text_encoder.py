"""UMT5's encoder over a prompt's real tokens. It runs in float32, because it overflows in float16."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.wan.config import TextConfig
from backends.adapters.wan.estimates import text_blocks
from backends.engine.runtime import Phase
from backends.engine.streaming.block import Block
from backends.engine.weights.stored import Weights


def encode_prompts(phase: Phase, config: TextConfig, weights: Weights, prompts: Sequence[list[int]]) -> list[Tensor]:
    """Each prompt's [tokens, hidden_size] on the host. The prompts share one pass over the weights."""
    x = phase.rows(weights["shared.weight"], [token for ids in prompts for token in ids], torch.float32)
    lengths = [len(ids) for ids in prompts]
    buckets = [position_buckets(length, config).to(x.device) for length in lengths]
    with phase.blocks(text_blocks(weights, config.layers)) as store:
        for done, block in store.sweep(is_last=True):
            x += _attention(block, _norm(block, "0", x, config), buckets, config)
            x += _feed_forward(block, _norm(block, "1", x, config), lengths)
            phase.report(done)
    x = F.rms_norm(x, (config.hidden_size,), phase.tensor(weights["encoder.final_layer_norm.weight"]), config.eps)
    return list(x.cpu().split(lengths))


def _norm(block: Block, layer: str, x: Tensor, config: TextConfig) -> Tensor:
    return F.rms_norm(x, (config.hidden_size,), block.tensor(f"{layer}.layer_norm.weight", x.dtype), config.eps)


def _linear(block: Block, name: str, x: Tensor, lengths: list[int]) -> Tensor:
    """Prompt by prompt, so that one rounds the same whether or not the other was found in the cache."""
    linear = block.linear(name, x.dtype)
    out = x.new_empty(len(x), len(linear.weight))
    for rows, target in zip(x.split(lengths), out.split(lengths), strict=True):
        linear(rows, out=target)
    return out


def _attention(block: Block, x: Tensor, buckets: Sequence[Tensor], config: TextConfig) -> Tensor:
    lengths = [len(table) for table in buckets]
    projected = [_linear(block, f"0.SelfAttention.{part}", x, lengths).split(lengths) for part in "qkv"]
    bias = block.tensor("0.SelfAttention.relative_attention_bias.weight", x.dtype)
    attended = []
    for table, *parts in zip(buckets, *projected, strict=True):
        q, k, v = (part.view(len(table), config.heads, -1).transpose(0, 1) for part in parts)
        scores = (q @ k.transpose(1, 2)).add_(bias[table].permute(2, 0, 1))  # T5 does not scale them.
        attended.append((scores.softmax(dim=-1) @ v).transpose(0, 1).flatten(1))
    return _linear(block, "0.SelfAttention.o", torch.cat(attended), lengths)


def _feed_forward(block: Block, x: Tensor, lengths: list[int]) -> Tensor:
    hidden = F.gelu(_linear(block, "1.DenseReluDense.wi_0", x, lengths), approximate="tanh")
    hidden *= _linear(block, "1.DenseReluDense.wi_1", x, lengths)
    return _linear(block, "1.DenseReluDense.wo", hidden, lengths)


def position_buckets(length: int, config: TextConfig) -> Tensor:
    """Half the buckets look back and half ahead; in each half, near distances are exact and far ones logarithmic."""
    offset = torch.arange(length)[None] - torch.arange(length)[:, None]
    half = config.buckets // 2
    distance = offset.abs()
    exact = half // 2
    far = torch.log(distance.clamp_min(1).float() / exact) / math.log(config.max_distance / exact) * (half - exact)
    return (offset > 0) * half + torch.where(distance < exact, distance, (exact + far.long()).clamp_max(half - 1))
