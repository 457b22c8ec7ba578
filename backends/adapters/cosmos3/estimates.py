"""The memory and arithmetic of Cosmos 3's own phases, counted from the loops in `text_tower` and `transformer`."""

from collections.abc import Sequence

from backends.adapters.components.qwen_config import (
    QUERY_CHUNKS,
    expansion_bytes,
    layer_work,
    lean_layer_bytes,
    roundable_layer,
)
from backends.adapters.cosmos3.config import GENERATION, PATCH, TEXT, TransformerConfig
from backends.adapters.cosmos3.sequence import TokenSequence
from backends.engine.kernels.limits import CAUSAL_QUERIES
from backends.engine.planning.demand import PhaseDemand, Setup, chunk_sizes, solver_work
from backends.engine.planning.work import Work
from backends.engine.sampling.passes import reuse_bytes
from backends.engine.weights.costs import expansion_work, source_of
from backends.engine.weights.layout import held_bytes
from backends.engine.weights.stored import Weight, Weights, bytes_of

SMALL_STEP_TOKENS = 4096
"""Up to here, counting all branches, launching kernels is a large share of a step, so it replays as one graph."""


def tower_blocks(config: TransformerConfig, weights: Weights, tower: int, type_name: str) -> list[dict[str, Weight]]:
    """A tower's layers, by role."""
    return [
        {f"{role}.weight": weights[name].held_as(type_name) for role, name in layer.items()}
        for layer in config.block_names(tower)
    ]


def text_estimate(config: TransformerConfig, weights: Weights, lengths: Sequence[int], type_name: str) -> PhaseDemand:
    """Of reading prompts of these lengths in one pass."""
    blocks = tower_blocks(config, weights, TEXT, type_name)
    size = bytes_of(type_name, 1)
    longest = max(lengths)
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
    sequence: TokenSequence,
    lengths: Sequence[int],
    passes: Sequence[int],
    type_name: str,
) -> PhaseDemand:
    """`lengths` are the prompts'. `passes` say how many of those each step reads, over all chunks."""
    blocks = tower_blocks(config, weights, GENERATION, type_name)
    size = bytes_of(type_name, 1)
    hidden_size = config.hidden_size
    patch = config.latent_channel * PATCH**2
    branches = sequence.branches(len(lengths))
    attended = [sequence.tokens(sequence.controls_at_once(branch)) for branch in branches]
    tokens = max(attended)
    keys = tokens + max(lengths)
    rows = sum(sequence.tokens(branch.controls) for branch in branches)
    values = sequence.tokens(controls=0) * patch
    control_values = sequence.controls * sequence.video_tokens * patch
    steps = len(passes)
    sweeps = sum(map(bool, passes))
    is_small = rows <= SMALL_STEP_TOKENS

    texts = 2 * config.kv_dim * config.num_hidden_layers * sum(lengths) * size
    steady = (
        texts
        + 2 * config.kv_dim * keys * size  # The keys and values of the branch that attends.
        + (rows + sequence.mixing_rows) * hidden_size * size
        + sum(attended) * 4 * config.head_dim  # RoPE's cos and sin.
        + control_values * size
        + 8 * rows  # The order of the patches.
        + 4 * hidden_size * (patch + config.sound_dim) * size
    )
    # Outside the blocks: the patches on their way in, and the velocity on its way out.
    ends = values * (2 * size + 8) + 2 * control_values * size
    groups = config.num_attention_heads // config.num_key_value_heads
    expanding = expansion_work(blocks[0].values())

    def work(chunk: int) -> Work:
        layer = expanding * sweeps
        for branch, at_once in zip(branches, attended, strict=True):
            runs = sum(count > branch.text for count in passes)
            calls = max(branch.controls, 1) if sequence.control_weights else 1
            own = sequence.tokens(branch.controls)
            mean_keys = (at_once + lengths[branch.text]) * calls * at_once / own
            layer += layer_work(config, type_name, own, mean_keys, chunk) * runs
        return layer * len(blocks) + solver_work(values, steps)

    setups = tuple(
        Setup(
            steady
            + ends
            + chunk * config.values_per_token() * size
            + expansion_bytes(blocks[0], type_name, tokens, groups * tokens * keys),
            settings={"chunk_tokens": chunk, "small_step": int(is_small)},
            ram_bytes=64 * values + 8 * control_values + texts + reuse_bytes(values, 0 in passes),
            sweeps=sweeps,
            slowdown=1 + 128 / chunk,
            lean_bytes=steady
            + max(ends, lean_layer_bytes(config, blocks[0], type_name, min(QUERY_CHUNKS * chunk, tokens), chunk)),
            work=work(chunk),
            roundable=roundable_layer(config, blocks[0], type_name, keys, chunk),
        )
        for chunk in chunk_sizes(rows if is_small else tokens)
    )
    return PhaseDemand(
        "denoise",
        setups,
        tuple(map(held_bytes, blocks)),
        source=source_of(*blocks),
        prelude_bytes=12 * hidden_size * (hidden_size + steps),
    )
