"""The floors of a token and of a solver pass, and transformers' Qwen3 of the same shape replayed as a CUDA graph."""

import math
import warnings
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel
from transformers import Qwen3Config, Qwen3ForCausalLM, StaticCache

from backends.adapters.yue2.config import TransformerConfig
from backends.adapters.yue2.protocol import VOCABULARIES
from backends.engine.kernels.attention.sdpa import BACKENDS
from benchmarks.measure import HAS_GPU, recorded, seconds_of
from benchmarks.weights import DEVICE
from benchmarks.yue2.shoehorn import CONTEXT, FRAMES, PREFIX

BYTES_PER_SECOND = 3.0e12
"""What an H100 reaches."""
REPEATS = 21
CHOICES = len(VOCABULARIES["semantic"].ids)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def _floors(config: TransformerConfig) -> None:
    layers = config.num_hidden_layers
    shapes = [shape for shape in config.role_shapes().values() if len(shape) == 2]
    with recorded(contender="floor") as row:
        values = layers * (sum(map(math.prod, shapes)) + 2 * CONTEXT * config.kv_dim) + CHOICES * config.hidden_size
        row["token_ms"] = round(2000 * values / BYTES_PER_SECOND, 3)
        pairs = [(_random(FRAMES + 2, columns), _random(rows, columns) * columns**-0.5) for rows, columns in shapes]
        q = _random(1, config.num_attention_heads, FRAMES + 2, config.head_dim)
        k, v = _random(2, 1, config.num_key_value_heads, PREFIX + 2 * FRAMES + 3, config.head_dim)

        def one_pass() -> None:
            for _ in range(layers):
                for x, weight in pairs:
                    F.linear(x, weight)
                F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

        times = []
        for backend in BACKENDS.values():
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"), sdpa_kernel(backend):
                times.append(seconds_of(one_pass, 5))
        row["pass"] = min(times)


@torch.no_grad()
def _qwen3(config: TransformerConfig) -> None:
    """It is given only the head's rows that a song can use, and does no sampling."""
    sizes = config.model_dump(include={"hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"})
    heads = config.model_dump(include={"num_attention_heads", "num_key_value_heads"})
    sizes_config, capacity = Qwen3Config(**sizes, **heads, vocab_size=CHOICES), CONTEXT + 2 * REPEATS
    with recorded(contender="transformers, CUDA graph") as row, torch.device(DEVICE):
        model, cache = (
            Qwen3ForCausalLM(sizes_config).bfloat16().eval(),
            StaticCache(config=sizes_config, max_cache_len=capacity),
        )
        ids, position = torch.randint(CHOICES, (1, CONTEXT)), torch.tensor([[CONTEXT]])
        mask = {"full_attention": (torch.arange(capacity) <= CONTEXT).view(1, 1, 1, -1)}
        model(ids, past_key_values=cache, logits_to_keep=1)

        def step() -> None:
            model(ids[:, :1], past_key_values=cache, position_ids=position, attention_mask=mask)

        seconds_of(step, 3)
        if HAS_GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            row["token_ms"] = round(1000 * seconds_of(graph.replay, REPEATS), 2)


def measure() -> None:
    _floors(TransformerConfig())
    _qwen3(TransformerConfig())
