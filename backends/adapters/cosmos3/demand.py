"""The memory and arithmetic of Cosmos 3's own phases, counted from the loops in `towers` and `sound`."""

import math
from collections.abc import Sequence

from backends.adapters.cosmos3.geometry import GENERATION, PATCH, TEXT, Geometry, SoundGeometry
from backends.engine.kernels.limits import scratch_bytes
from backends.engine.planning.demand import PhaseDemand, Setup, chunk_sizes
from backends.engine.weights.layout import file_bytes, held_bytes
from backends.engine.weights.stored import Weight, Weights, bytes_of

CAUSAL_QUERIES = 128
"""The text tower attends with this many queries at a time."""
SMALL_STEP_TOKENS = 4096
"""Up to here, counting both branches, launching kernels is a large share of a step, so it replays as one graph."""
SOUND_CHUNKS = (128, 32, 8)


def tower_blocks(geometry: Geometry, weights: Weights, tower: int, type_name: str) -> list[dict[str, Weight]]:
    return [
        {f"{role}.weight": weights[name].held_as(type_name) for role, name in layer.items()}
        for layer in geometry.block_names(tower)
    ]


def _expanded(block: Weights, type_name: str) -> int:
    """Attention's weights are expanded together, and then the feed-forward's."""
    stages = ("q", "k", "v", "out"), ("gate", "up", "down")
    sizes = {name.removesuffix(".weight"): weight.expanded_bytes(type_name) for name, weight in block.items()}
    return max(sum(sizes.get(role, 0) for role in stage) for stage in stages)


def _largest_packed(block: Weights) -> int:
    return max((weight.count for weight in block.values() if weight.packing), default=0)


def _per_token(geometry: Geometry) -> int:
    """Values alive for each token of a chunk. Plain torch's rotary passes through float32."""
    return 2 * geometry.hidden_size + max(2 * geometry.intermediate_size, 7 * geometry.query_width)


def text_demand(geometry: Geometry, weights: Weights, lengths: Sequence[int], type_name: str) -> PhaseDemand:
    blocks, size, longest = tower_blocks(geometry, weights, TEXT, type_name), bytes_of(type_name, 1), max(lengths)
    states = (3 * sum(lengths) * geometry.hidden_size + longest * _per_token(geometry)) * size
    scores = 4 * (3 * geometry.num_attention_heads * CAUSAL_QUERIES + 3 * geometry.key_width) * longest
    cached = 2 * geometry.num_hidden_layers * geometry.key_width * sum(lengths) * size
    setup = Setup(
        states + scores + _expanded(blocks[0], type_name) + scratch_bytes(_largest_packed(blocks[0]), 0),
        ram_bytes=4 * cached,
    )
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
        _expanded(blocks[0], type_name)
        + 2 * geometry.key_width * (geometry.num_hidden_layers * sum(lengths) + keys) * size  # Text's keys, and ours.
        + rows * (width * size + 4 * geometry.head_dim)  # Each branch's state and rotary angles.
        + tokens * patch * (2 * size + 8)
        + 4 * width * (patch + geometry.sound_dim) * size
    )  # fmt: skip
    groups = geometry.num_attention_heads // geometry.num_key_value_heads
    setups = tuple(
        Setup(
            steady
            + chunk * _per_token(geometry) * size
            + scratch_bytes(_largest_packed(blocks[0]), groups * chunk * keys),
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


def sound_demand(geometry: SoundGeometry, frames: int) -> PhaseDemand:
    """In float32: the decoder's sines magnify rounding."""
    counts = [math.prod(shape) for shape in geometry.shapes().values()]
    rate, widest, flops = 1, 0, 0
    for inputs, outputs, stride in geometry.stages():
        rate *= stride
        widest, flops = max(widest, rate * outputs), flops + rate * outputs * (4 * inputs + 48 * outputs)
    setups = tuple(
        Setup(
            8 * 4 * widest * min(frames, chunk + 2 * geometry.reach()),
            settings={"chunk_frames": chunk},
            ram_bytes=16 * frames * geometry.hop,
            slowdown=4 * min(frames, chunk + 2 * geometry.reach()) / min(frames, chunk),
        )
        for chunk in SOUND_CHUNKS
    )
    weights = 4 * sum(counts)
    return PhaseDemand(
        "sound",
        setups,
        frames * flops,
        fixed_bytes=weights,
        file_bytes=weights // 2,
        prelude_bytes=weights + 6 * max(counts),
    )
