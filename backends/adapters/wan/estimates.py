"""The memory and arithmetic of Wan's own phases, counted from the loops in `transformer` and `text_encoder`."""

from collections.abc import Sequence

from backends.adapters.wan.config import PATCH, TEXT_TOKENS, TextConfig, TransformerConfig
from backends.engine.kernels.limits import scratch_bytes
from backends.engine.planning.demand import PhaseDemand, Setup, chunk_sizes, solver_work
from backends.engine.planning.low_precision import Roundable, quantized_values
from backends.engine.planning.work import Work
from backends.engine.sampling.passes import reuse_bytes
from backends.engine.weights.costs import expansion_work, low_rank_work, merging_bytes, source_of
from backends.engine.weights.layout import held_bytes
from backends.engine.weights.stored import Weight, Weights, bytes_of, under

STAGES = ("attn1.", "attn2.", "ffn.")
"""The parts of a block whose weights are expanded together."""
ENDS = ("patch_embedding.", "proj_out.")
TOKENIZER_SECONDS = 0.25
"""To build it from its 256,000 pieces."""
LAUNCHES_PER_BLOCK = 40
LAUNCHES_PER_CHUNK = 40


def held_for_compute(weights: Weights, type_name: str) -> dict[str, Weight]:
    """Norms, modulation and the timestep's embedder stay in float32, as in diffusers."""

    def is_precise(name: str) -> bool:
        return "norm" in name or "scale_shift_table" in name or "time_embedder" in name

    return {name: weight.held_as("F32" if is_precise(name) else type_name) for name, weight in weights.items()}


def transformer_blocks(weights: Weights, layers: int) -> list[dict[str, Weight]]:
    """Each block's weights, by their names within it."""
    blocks: list[dict[str, Weight]] = [{} for _ in range(layers)]
    for name, weight in weights.items():
        if name.startswith("blocks."):
            _, index, rest = name.split(".", 2)
            blocks[int(index)][rest] = weight
    return blocks


def text_blocks(weights: Weights, layers: int) -> list[dict[str, Weight]]:
    """The same for the text encoder."""
    return [under(weights, f"encoder.block.{index}.layer.") for index in range(layers)]


def denoise_estimate(
    name: str, config: TransformerConfig, weights: Weights, tokens: int, passes: Sequence[int], type_name: str
) -> PhaseDemand:
    """`passes` are each step's."""
    steps = len(passes)
    branches = max(passes, default=1)
    values = tokens * PATCH**2 * config.out_channels
    weights = held_for_compute(weights, type_name)
    blocks = transformer_blocks(weights, config.layers)
    hidden_size = config.hidden_size
    size = bytes_of(type_name, 1)

    def expanded(chosen: Sequence[Weight]) -> int:
        return merging_bytes(chosen) + sum(weight.expanded_bytes(type_name) for weight in chosen)

    *attention, feeding = (max(expanded(list(under(block, stage).values())) for block in blocks) for stage in STAGES)
    ends = {key: weight for key, weight in weights.items() if key.startswith(ENDS)}
    held = [weight for block in blocks for weight in block.values()]
    packed = max((weight.count for weight in held if weight.packing), default=0)
    is_attention_packed = min(attention) >= 4 * hidden_size**2 * size
    patches = tokens * PATCH**2 * (config.in_channels * size + config.out_channels * (2 * size + 4))
    keys_and_values = 2 * tokens * hidden_size * size
    rope = 4 * tokens * config.head_dim
    prompts = (branches + 2) * TEXT_TOKENS * hidden_size * size  # With their keys and values.
    steady = held_bytes(ends) + expanded(list(ends.values())) + patches + keys_and_values + rope + prompts
    one_pass = _layer_work(config, tokens, size) * config.layers + low_rank_work(held, tokens, size)
    work = one_pass * sum(passes) + solver_work(values, steps)
    ram = (
        16 * 4 * tokens * PATCH**2 * config.in_channels
        + 4 * 14 * hidden_size * steps
        + reuse_bytes(values, 0 in passes)
    )
    sweep = expansion_work(held) + Work(launches=LAUNCHES_PER_BLOCK * config.layers)

    setups = []
    for together in sorted({branches, 1}, reverse=True):
        sweeps = sum(-(-count // together) for count in passes)
        states = together * tokens * hidden_size * size
        for chunk in chunk_sizes(tokens):
            scratch = scratch_bytes(packed, chunk * max(tokens, TEXT_TOKENS)) + 4 * tokens * config.head_dim
            stage = max(
                max(attention) + 2 * chunk * hidden_size * size, feeding + chunk * (hidden_size + config.ffn_dim) * size
            )
            quantized = quantized_values(hidden_size, config.ffn_dim, chunk, size)
            slack = stage - max(*attention, 4 * hidden_size**2) - 2 * chunk * hidden_size * size
            launches = LAUNCHES_PER_CHUNK * -(-tokens // chunk) * config.layers * sum(passes)
            setups.append(
                Setup(
                    steady
                    + states
                    + scratch
                    + max(*attention, feeding)
                    + chunk * (4 * hidden_size + config.ffn_dim) * size,
                    settings={"chunk_tokens": chunk, "branches_together": together},
                    ram_bytes=ram,
                    sweeps=sweeps,
                    slowdown=1 + (128 if chunk == tokens else 256) / chunk + 64 / (tokens * together),
                    lean_bytes=steady + states + stage,
                    work=work + sweep * sweeps + Work(launches=launches),
                    roundable=Roundable(
                        quantized,
                        feeding if packed else 0,
                        config.head_dim,
                        config.heads,
                        (tokens, chunk),
                        attention_slack=slack,
                        attention_saving=4 * hidden_size**2 * (size - 1) if is_attention_packed else 0,
                    ),
                )
            )

    stem = [weight for key, weight in weights.items() if key.startswith("condition_embedder.")]
    prelude = max(held_bytes({"": weight}) + expanded([weight]) for weight in stem)
    prelude += scratch_bytes(max(weight.count for weight in stem), 0)
    prelude += 4 * TEXT_TOKENS * branches * (config.text_dim + 2 * hidden_size) + 4 * 16 * hidden_size * (steps + 1)
    block_bytes = tuple(map(held_bytes, blocks))
    return PhaseDemand(name, tuple(setups), block_bytes, source=source_of(weights), prelude_bytes=prelude)


def _layer_work(config: TransformerConfig, tokens: int, size: int) -> Work:
    hidden_size = config.hidden_size
    traffic = tokens * (24 * config.hidden_size + 2 * config.ffn_dim) * size
    return Work(
        products=tokens * hidden_size * (12 * hidden_size + 4 * config.ffn_dim) + 4 * TEXT_TOKENS * hidden_size**2,
        attention=4 * tokens * hidden_size * (tokens + TEXT_TOKENS),
        traffic=traffic,
        plain_traffic=2.2 * traffic,
    )


def text_estimate(config: TextConfig, weights: Weights, prompts: Sequence[str]) -> PhaseDemand:
    """The tokenizer is not opened for a plan. A token is at least a byte, and typically four."""
    blocks = text_blocks(weights, config.layers)
    largest = max(weight.count for weight in blocks[0].values())
    inner = config.heads * config.head_dim
    lengths = [len(prompt.encode(errors="replace")) + 2 for prompt in prompts]
    most, typical = ([min(length // share, TEXT_TOKENS) for length in lengths] for share in (1, 4))
    scores = config.heads * (max(most) ** 2 + sum(length**2 for length in most))
    attention = max(config.hidden_size * inner, scores) + 4 * sum(most) * inner
    feeding = largest + 2 * sum(most) * config.ffn_dim
    lean = 4 * (max(attention, feeding) + 3 * sum(most) * config.hidden_size) + 16 * max(most) ** 2
    held = [weight for block in blocks for weight in block.values()]
    work = Work(float32=2 * sum(typical) * sum(weight.count for weight in held), launches=60 * len(blocks))
    setup = Setup(2 * lean + scratch_bytes(largest, 0), lean_bytes=lean, work=work + expansion_work(held) * 2)
    sizes = tuple(map(held_bytes, blocks))
    return PhaseDemand("text", (setup,), sizes, source=source_of(*blocks), start_seconds=TOKENIZER_SECONDS)
