"""The memory and arithmetic of Cosmos 3's own phases, counted from the loops in `towers`."""

from collections.abc import Sequence

from backends.adapters.cosmos3.geometry import GENERATION, PATCH, TEXT, Geometry
from backends.adapters.qwen_geometry import expansion_bytes
from backends.engine.kernels.limits import CAUSAL_QUERIES
from backends.engine.planning.demand import PhaseDemand, Setup, chunk_sizes
from backends.engine.weights.layout import file_bytes, held_bytes
from backends.engine.weights.stored import Weight, Weights, bytes_of

SMALL_STEP_TOKENS = 4096
"""Up to here, counting both branches, launching kernels is a large share of a step, so it replays as one graph."""


def tower_blocks(geometry: Geometry, weights: Weights, tower: int, type_name: str) -> list[dict[str, Weight]]:
    return [
        {f"{role}.weight": weights[name].held_as(type_name) for role, name in layer.items()}
        for layer in geometry.block_names(tower)
    ]


def text_demand(geometry: Geometry, weights: Weights, lengths: Sequence[int], type_name: str) -> PhaseDemand:
    blocks, size, longest = tower_blocks(geometry, weights, TEXT, type_name), bytes_of(type_name, 1), max(lengths)
    states = (3 * sum(lengths) * geometry.hidden_size + longest * geometry.values_per_token()) * size
    mask = 2 * CAUSAL_QUERIES * (longest + geometry.query_width) * size
    cached = 2 * geometry.num_hidden_layers * geometry.key_width * sum(lengths) * size
    setup = Setup(states + mask + expansion_bytes(blocks[0], type_name, longest), ram_bytes=4 * cached)
    return PhaseDemand(
        "text",
        (setup,),
        flops=2 * sum(lengths) * sum(weight.count for block in blocks for weight in block.values()),
        block_bytes=tuple(map(held_bytes, blocks)),
        file_bytes=sum(map(file_bytes, blocks)),
    )


def denoise_demand(
    geometry: Geometry, weights: Weights, tokens: int, lengths: Sequence[int], steps: int, type_name: str
) -> PhaseDemand:
    blocks, size = tower_blocks(geometry, weights, GENERATION, type_name), bytes_of(type_name, 1)
    width, patch, keys = geometry.hidden_size, geometry.latent_channel * PATCH**2, tokens + max(lengths)
    rows = len(lengths) * tokens
    is_small = rows <= SMALL_STEP_TOKENS
    steady = (
        2 * geometry.key_width * (geometry.num_hidden_layers * sum(lengths) + keys) * size  # Text's keys, and ours.
        + rows * (width * size + 4 * geometry.head_dim)  # Each branch's state and rotary angles.
        + tokens * patch * (2 * size + 8)
        + 4 * width * (patch + geometry.sound_dim) * size
    )  # fmt: skip
    groups = geometry.num_attention_heads // geometry.num_key_value_heads
    setups = tuple(
        Setup(
            steady
            + chunk * geometry.values_per_token() * size
            + expansion_bytes(blocks[0], type_name, tokens, groups * tokens * keys),
            settings={"chunk_tokens": chunk, "small_step": int(is_small)},
            ram_bytes=64 * tokens * patch + 2 * geometry.key_width * geometry.num_hidden_layers * sum(lengths) * size,
            sweeps=steps,
            slowdown=1 + 128 / chunk,
        )
        for chunk in chunk_sizes(rows if is_small else tokens)
    )
    products = 2 * sum(weight.count for weight in blocks[0].values())
    per_layer = sum(tokens * (products + 4 * geometry.query_width * (tokens + length)) for length in lengths)
    return PhaseDemand(
        "denoise",
        setups,
        flops=steps * geometry.num_hidden_layers * per_layer,
        block_bytes=tuple(map(held_bytes, blocks)),
        file_bytes=sum(map(file_bytes, blocks)),
        prelude_bytes=12 * width * (width + steps),
    )
