"""The language model of Cosmos-Reason1. The transformer reads what every one of its layers makes of the prompt."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.components.qwen_layer import Attention, feed_forward, text_rotary
from backends.adapters.transfer.config import TEXT_TOKENS, TextConfig
from backends.adapters.transfer.weights import text_blocks, text_type
from backends.engine.kernels.attention.sdpa import attend_causally
from backends.engine.layers import Layers
from backends.engine.runtime import Phase
from backends.engine.weights.host import TORCH_TYPES, TYPE_NAMES
from backends.engine.weights.stored import Weights


def embed_prompts(phase: Phase, config: TextConfig, weights: Weights, prompts: Sequence[list[int]]) -> list[Tensor]:
    """For each padded prompt, [tokens, layers * hidden size] on the host. The padding is read too, as in training."""
    type_name = text_type(TYPE_NAMES[phase.dtype])
    dtype = TORCH_TYPES[type_name]
    layers = config.num_hidden_layers
    exact = Layers(phase.kernels, dtype)
    states = [phase.rows(weights["model.embed_tokens.weight"], ids, dtype) for ids in prompts]
    rotary = text_rotary(config, 0, TEXT_TOKENS).to(phase.device.torch)
    last_norm = phase.tensor(weights["model.norm.weight"])
    results = [torch.empty(TEXT_TOKENS, layers, config.hidden_size, dtype=phase.dtype) for _ in prompts]
    with phase.blocks(text_blocks(config, weights, type_name)) as store:
        for layer, (done, block) in enumerate(store.sweep(is_last=True)):
            attention = Attention(block, config, exact)
            for x in states:
                normed = attention.normed(x)
                keys, values = attention.keys_and_values(normed, rotary)
                attention.add_to(
                    x, attend_causally(attention.queries(normed, rotary), keys, values, config.num_key_value_heads)
                )
            del attention
            feed_forward(block, states, config, exact)
            for x, result in zip(states, results, strict=True):
                hidden = (
                    F.rms_norm(x.float(), x.shape[1:], last_norm, config.rms_norm_eps)
                    if layer == layers - 1
                    else x.float()
                )
                deviation, mean = torch.std_mean(hidden, dim=1, keepdim=True)
                result[:, layer] = ((hidden - mean) / (deviation + 1e-8)).to(phase.dtype)
            phase.report(done)
    return [result.flatten(1) for result in results]
