"""The memory and arithmetic of Cosmos 3's own phases, counted from the loops in `towers`."""

from collections.abc import Sequence

from backends.adapters.components.qwen_config import (
    QUERY_CHUNKS,
    expansion_bytes,
    layer_work,
    lean_layer_bytes,
    roundable_layer,
)
from backends.adapters.cosmos3.config import GENERATION, PATCH, TEXT, TransformerConfig
from backends.engine.kernels.limits import CAUSAL_QUERIES
from backends.engine.planning.demand import PhaseDemand, Setup, chunk_sizes, solver_work
from backends.engine.planning.work import Work
from backends.engine.sampling.passes import reuse_bytes
from backends.engine.weights.costs import expansion_work, source_of
from backends.engine.weights.layout import held_bytes
from backends.engine.weights.stored import Weight, Weights, bytes_of

SMALL_STEP_TOKENS = 4096
"""Up to here, counting both branches, launching kernels is a large share of a step, so it replays as one graph."""


def tower_blocks(config: TransformerConfig, weights: Weights, tower: int, type_name: str) -> list[dict[str, Weight]]:
    return [
        {f"{role}.weight": weights[name].held_as(type_name) for role, name in layer.items()}
        for layer in config.block_names(tower)
    ]


def text_estimate(config: TransformerConfig, weights: Weights, lengths: Sequence[int], type_name: str) -> PhaseDemand:
    blocks, size, longest = tower_blocks(config, weights, TEXT, type_name), bytes_of(type_name, 1), max(lengths)
    states = 3 * sum(lengths) * config.hidden_size * size
    mask = 2 * CAUSAL_QUERIES * (longest + config.query_dim) * size
    cached = 2 * config.num_hidden_layers * config.kv_dim * sum(lengths) * size
    layer = sum((layer_work(config, type_name, each, each / 2, CAUSAL_QUERIES) for each in lengths), Work())
    setup = Setup(
        states + mask + longest * config.values_per_token() * size + expansion_bytes(blocks[0], type_name, longest),
        ram_bytes=4 * cached,
        lean_bytes=states + lean_layer_bytes(config, blocks[0], type_name, longest, longest),
        work=(layer + expansion_work(blocks[0].values())) * len(blocks) + Work(spilled=cached),
    )
    return PhaseDemand("text", (setup,), tuple(map(held_bytes, blocks)), source=source_of(*blocks))


def denoise_estimate(
    config: TransformerConfig,
    weights: Weights,
    tokens: int,
    lengths: Sequence[int],
    passes: Sequence[int],
    type_name: str,
) -> PhaseDemand:
    """`passes` are each step's."""
    blocks, size = tower_blocks(config, weights, GENERATION, type_name), bytes_of(type_name, 1)
    width, patch, keys = config.hidden_size, config.latent_channel * PATCH**2, tokens + max(lengths)
    rows, steps, sweeps = len(lengths) * tokens, len(passes), sum(map(bool, passes))
    is_small = rows <= SMALL_STEP_TOKENS
    steady = (
        2 * config.kv_dim * (config.num_hidden_layers * sum(lengths) + keys) * size  # Text's keys, and ours.
        + rows * (width * size + 4 * config.head_dim)  # Each branch's state and rotary angles.
        + tokens * patch * (2 * size + 8)
        + 4 * width * (patch + config.sound_dim) * size
    )  # fmt: skip
    groups = config.num_attention_heads // config.num_key_value_heads
    expanding = expansion_work(blocks[0].values())
    texts = 2 * config.kv_dim * config.num_hidden_layers * sum(lengths) * size

    def work(chunk: int) -> Work:
        layer = expanding * sweeps
        for branch, length in enumerate(lengths):
            runs = sum(count > branch for count in passes)
            layer += layer_work(config, type_name, tokens, tokens + length, chunk) * runs
        return layer * len(blocks) + solver_work(tokens * patch, steps)

    setups = tuple(
        Setup(
            steady
            + chunk * config.values_per_token() * size
            + expansion_bytes(blocks[0], type_name, tokens, groups * tokens * keys),
            settings={"chunk_tokens": chunk, "small_step": int(is_small)},
            ram_bytes=64 * tokens * patch + texts + reuse_bytes(tokens * patch, 0 in passes),
            sweeps=sweeps,
            slowdown=1 + 128 / chunk,
            lean_bytes=steady
            + lean_layer_bytes(config, blocks[0], type_name, min(QUERY_CHUNKS * chunk, tokens), chunk),
            work=work(chunk),
            roundable=roundable_layer(config, blocks[0], type_name, keys, chunk),
        )
        for chunk in chunk_sizes(rows if is_small else tokens)
    )
    block_bytes, prelude = tuple(map(held_bytes, blocks)), 12 * width * (width + steps)
    return PhaseDemand("denoise", setups, block_bytes, source=source_of(*blocks), prelude_bytes=prelude)
