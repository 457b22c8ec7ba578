"""The memory and arithmetic of Transfer's own phases, counted from the loops in `text_encoder` and `transformer`."""

from backends.adapters.components.qwen_config import expansion_bytes, layer_work, lean_layer_bytes
from backends.adapters.transfer.config import LATENT_CHANNELS, PATCH, TEXT_TOKENS, TextConfig
from backends.adapters.transfer.weights import Nets, text_blocks, text_type
from backends.engine.kernels.limits import CAUSAL_QUERIES, scratch_bytes
from backends.engine.planning.demand import PhaseDemand, Setup, chunk_sizes, solver_work
from backends.engine.planning.low_precision import Roundable, quantized_values
from backends.engine.planning.work import Work
from backends.engine.sampling.passes import reuse_bytes
from backends.engine.weights.costs import expansion_work, source_of
from backends.engine.weights.layout import held_bytes
from backends.engine.weights.stored import Weights, bytes_of, under

STAGES = ("attn1.", "attn2.", "ff.")


def text_estimate(config: TextConfig, weights: Weights, prompts: int, type_name: str) -> PhaseDemand:
    """Of reading so many prompts in one pass."""
    type_name = text_type(type_name)
    blocks = text_blocks(config, weights, type_name)
    size = bytes_of(type_name, 1)
    tokens = prompts * TEXT_TOKENS
    steady = 3 * tokens * config.hidden_size * size + 16 * TEXT_TOKENS * config.hidden_size
    working = TEXT_TOKENS * (config.values_per_token() + TEXT_TOKENS) * size
    results = tokens * config.hidden_size * len(blocks) * size
    layer = layer_work(config, type_name, tokens, TEXT_TOKENS, CAUSAL_QUERIES) + expansion_work(blocks[0].values())
    setup = Setup(
        steady + working + expansion_bytes(blocks[0], type_name, TEXT_TOKENS),
        ram_bytes=3 * results,
        lean_bytes=steady + lean_layer_bytes(config, blocks[0], type_name, TEXT_TOKENS, TEXT_TOKENS),
        work=layer * len(blocks) + Work(spilled=results),
    )
    return PhaseDemand("text", (setup,), tuple(map(held_bytes, blocks)), source=source_of(*blocks))


def denoise_estimate(
    nets: Nets, tokens: int, passes: int, has_style: bool, type_name: str, skips_steps: bool = False
) -> PhaseDemand:
    """`passes` are those of all chunks."""
    config = nets.config
    blocks = nets.blocks(type_name, has_style)
    size = bytes_of(type_name, 1)
    hidden_size = config.hidden_size
    count = len(nets.weights)
    patch = (LATENT_CHANNELS + 2) * PATCH**2

    def expanded_under(prefix: str) -> int:
        return max(sum(each.expanded_bytes(type_name) for each in under(block, prefix).values()) for block in blocks)

    # A block expands one stage at a time, beside its control's joint. The plain count keeps room for them all.
    expanded = expanded_under("")
    at_once = max(map(expanded_under, STAGES)) + expanded_under("before_proj.")
    steady = (
        tokens * (count + 2) * hidden_size * size  # Each net's state, and one's keys and values.
        + tokens * ((count + 2) * patch * size + 4 * config.attention_head_dim + 8 * patch)
        + count * hidden_size * (2 * patch * size + 16 * 128)
        + TEXT_TOKENS * (2 * count * config.text_embed_dim + (4 + count) * hidden_size) * size
        + 16 * hidden_size * config.adaln_lora_dim
    )
    largest = max(weight.count for weight in blocks[0].values()) if expanded else 0
    traffic = 30 * tokens * hidden_size * size
    layer = Work(
        products=2 * tokens * hidden_size * (6 * hidden_size + 2 * config.ffn_dim),
        attention=4 * tokens * hidden_size * (tokens + TEXT_TOKENS),
        traffic=traffic,
        plain_traffic=3 * traffic,
        launches=80,
    )
    work = (layer + expansion_work(blocks[0].values())) * (passes * len(blocks))
    values = tokens * LATENT_CHANNELS * PATCH**2
    work += solver_work(values, passes)
    ram = 4 * (12 + count) * tokens * patch + 2 * TEXT_TOKENS * config.crossattn_proj_in_channels * size
    heads = config.attention_head_dim, config.num_attention_heads

    feeding = expanded_under("ff.")

    def roundable(chunk: int) -> Roundable:
        quantized = quantized_values(hidden_size, config.ffn_dim, chunk, size)
        slack = chunk * (config.ffn_dim - 2 * hidden_size) * size - 4 * hidden_size**2
        return Roundable(quantized, feeding, *heads, (tokens, chunk), slack)

    setups = tuple(
        Setup(
            steady
            + expanded
            + chunk * max(3 * hidden_size + config.ffn_dim, 6 * hidden_size) * size
            + scratch_bytes(max(largest, chunk * hidden_size), chunk * max(tokens, TEXT_TOKENS)),
            settings={"chunk_tokens": chunk},
            ram_bytes=ram + reuse_bytes(values, skips_steps),
            sweeps=passes,
            slowdown=1 + 256 / chunk,
            lean_bytes=steady + at_once + chunk * max(hidden_size + config.ffn_dim, 4 * hidden_size) * size,
            work=work + Work(launches=40 * -(-tokens // chunk) * passes * len(blocks)),
            roundable=roundable(chunk),
        )
        for chunk in chunk_sizes(tokens)
    )
    projection = config.crossattn_proj_in_channels * (config.text_embed_dim + TEXT_TOKENS)
    prelude = max(projection * (size + 2), steady + expanded + 20 * hidden_size * hidden_size)
    return PhaseDemand(
        "denoise", setups, tuple(map(held_bytes, blocks)), source=source_of(*blocks), prelude_bytes=prelude
    )
