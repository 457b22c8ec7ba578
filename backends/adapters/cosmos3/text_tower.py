"""Cosmos 3's text tower.

Text attends only to text and sees no timestep, so this tower runs once for each prompt and leaves only keys and
values. The generation tower attends to those and to its own, and is all that denoising needs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from backends.adapters.components.qwen_layer import Attention, feed_forward, text_rotary
from backends.adapters.cosmos3.config import HANDED_ON_NORM, TEXT, TransformerConfig
from backends.adapters.cosmos3.estimates import tower_blocks
from backends.engine.kernels.attention.sdpa import attend_causally
from backends.engine.kernels.headroom import to_stream_
from backends.engine.runtime import Phase
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.stored import Weights


def text_keys_and_values(
    phase: Phase, config: TransformerConfig, weights: Weights, prompts: Sequence[list[int]]
) -> list[Tensor]:
    """For each prompt, [layers, (keys, values), tokens, key width] on the host. One pass serves them all."""
    dtype = phase.dtype
    states = [to_stream_(phase.rows(weights["embed_tokens.weight"], ids, dtype)) for ids in prompts]
    longest_rotary = text_rotary(config, 0, max(map(len, prompts))).to(phase.device.torch)
    results = [torch.empty(config.num_hidden_layers, 2, len(ids), config.kv_dim, dtype=dtype) for ids in prompts]
    with phase.blocks(tower_blocks(config, weights, TEXT, TYPE_NAMES[dtype])) as store:
        for layer, (done, block) in enumerate(store.sweep(is_last=True)):
            is_last = layer == config.num_hidden_layers - 1
            attention = Attention(block, config, phase.layers)
            for x, result in zip(states, results, strict=True):
                normed = attention.normed(x)
                rotary = longest_rotary[: len(x)]
                memory = attention.keys_and_values(normed, rotary)
                if not is_last:
                    queries = attention.queries(normed, rotary)
                    attention.add_to(x, attend_causally(queries, memory[0], memory[1], config.num_key_value_heads))
                    del queries
                if block.has(HANDED_ON_NORM):
                    attention.keys(normed, rotary, memory[0], HANDED_ON_NORM)
                result[layer] = memory
                del normed, memory
            del attention
            if not is_last:
                feed_forward(block, states, config, phase.layers)
            phase.report(done)
    return results
