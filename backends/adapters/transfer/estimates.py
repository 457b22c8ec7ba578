"""The memory and arithmetic of Transfer's own phases, counted from the loops in `text_encoder` and `network`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from backends.adapters.components.qwen_config import expansion_bytes, layer_work, lean_layer_bytes
from backends.adapters.transfer.components import ESTIMATORS
from backends.adapters.transfer.config import LATENT_CHANNELS, PATCH, TEXT_TOKENS, TextConfig
from backends.adapters.transfer.signals import Signal
from backends.adapters.transfer.weights import Nets, text_blocks, text_type
from backends.engine.kernels.limits import CAUSAL_QUERIES, scratch_bytes
from backends.engine.planning.demand import PhaseDemand, Setup, Source, chunk_sizes, solver_work
from backends.engine.planning.low_precision import Roundable
from backends.engine.planning.work import Work
from backends.engine.sampling.passes import reuse_bytes
from backends.engine.weights.costs import expansion_work, source_of
from backends.engine.weights.layout import held_bytes
from backends.engine.weights.reader import open_weights
from backends.engine.weights.stored import Weights, bytes_of, under
from backends.threads import THREADS
from backends.units import MIB

# By phase: the estimator, and for the default one its working memory and its work for each frame. The tracker's are
# for as many objects as it ever follows.
ESTIMATES = {
    "depth": ("depth", 440 * MIB, Work(float32=1e12, launches=1000)),
    "detect": ("detector", 1500 * MIB, Work(float32=4e12, launches=40_000)),
    "track": ("tracker", 1450 * MIB, Work(float32=6e12, launches=32_000)),
    "style": ("style", 64 * MIB, Work(products=3e11, launches=5000)),
}
IN_FLOAT32 = ("depth", "detect")
STYLE_SHARE = 0.38
"""Of SigLIP's file that is its vision tower."""
# A frame's costs on the CPU, in times its compression: reading it from footage, and the vis control's filter.
READING, BLURRING = 0.1, 1.0 / THREADS
STAGES = ("attn1.", "attn2.", "ff.")


def repeated(demand: PhaseDemand, rounds: int, times: int = 1) -> PhaseDemand:
    """So many times in each round."""
    setups = tuple(replace(setup, work=setup.work * (rounds * times)) for setup in demand.setups)
    return replace(demand, setups=setups, rounds=rounds)


def controls_estimate(signals: Sequence[Signal], pixels: int, frames: int) -> PhaseDemand:
    costs = [READING + BLURRING * (each.kind == "vis" and not each.supplied) for each in signals if not each.estimators]
    work = Work(host_pixels=sum(costs), saved_pixels=len(costs)) * (pixels * frames)
    return PhaseDemand("controls", (Setup(0, ram_bytes=3 * 48 * pixels, work=work),))


def finish_estimate(pixels: int, frames: float, waiting_frames: int) -> PhaseDemand:
    work = Work(saved_pixels=0.75) * (pixels * frames)
    return PhaseDemand("finish", (Setup(0, ram_bytes=3 * pixels * (48 + waiting_frames), work=work),))


def estimator_estimate(name: str, folder: Path | None, frames: int, type_name: str) -> PhaseDemand:
    """transformers runs these, so their memory and time are measured for the defaults and not counted."""
    estimator, working, work = ESTIMATES[name]
    default = ESTIMATORS[estimator][0] // 4 * (STYLE_SHARE if name == "style" else 1)
    weights = open_weights(folder).weights if folder else {}
    values = sum(each.count for key, each in weights.items() if not key.startswith("text_model.")) or int(default)
    share, held = min(1.0, 20 * values / default), bytes_of("F32" if name in IN_FLOAT32 else type_name, values)
    setup = Setup(
        int(working * share), ram_bytes=held + int(1024 * MIB * share), work=work * (frames * values / default)
    )
    return PhaseDemand(name, (setup,), fixed_bytes=held, source=Source(4 * values))


def text_estimate(config: TextConfig, weights: Weights, prompts: int, type_name: str) -> PhaseDemand:
    type_name = text_type(type_name)
    blocks, size, tokens = text_blocks(config, weights, type_name), bytes_of(type_name, 1), prompts * TEXT_TOKENS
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
    config, blocks, size = nets.config, nets.blocks(type_name, has_style), bytes_of(type_name, 1)
    width, count, patch = config.width, len(nets.weights), (LATENT_CHANNELS + 2) * PATCH**2

    def expanded_under(prefix: str) -> int:
        return max(sum(each.expanded_bytes(type_name) for each in under(block, prefix).values()) for block in blocks)

    # A block expands one stage at a time, beside its control's joint. The plain count keeps room for them all.
    expanded, at_once = expanded_under(""), max(map(expanded_under, STAGES)) + expanded_under("before_proj.")
    steady = (
        tokens * (count + 2) * width * size  # Each net's state, and the keys and values of the one that is running.
        + tokens * ((count + 2) * patch * size + 4 * config.attention_head_dim + 8 * patch)
        + count * width * (2 * patch * size + 16 * 128)
        + TEXT_TOKENS * (2 * count * config.text_embed_dim + (4 + count) * width) * size
        + 16 * width * config.adaln_lora_dim
    )  # fmt: skip
    largest = max(weight.count for weight in blocks[0].values()) if expanded else 0
    traffic = 30 * tokens * width * size
    layer = Work(
        products=2 * tokens * width * (6 * width + 2 * config.ffn_dim),
        attention=4 * tokens * width * (tokens + TEXT_TOKENS),
        traffic=traffic,
        plain_traffic=3 * traffic,
        launches=80,
    )
    work = (layer + expansion_work(blocks[0].values())) * (passes * len(blocks))
    values = tokens * LATENT_CHANNELS * PATCH**2
    work += solver_work(values, passes)
    ram = 4 * (12 + count) * tokens * patch + 2 * TEXT_TOKENS * config.crossattn_proj_in_channels * size
    heads = config.attention_head_dim, config.num_attention_heads
    setups = tuple(
        Setup(
            steady
            + expanded
            + chunk * max(3 * width + config.ffn_dim, 6 * width) * size
            + scratch_bytes(max(largest, chunk * width), chunk * max(tokens, TEXT_TOKENS)),
            settings={"chunk_tokens": chunk},
            ram_bytes=ram + reuse_bytes(values, skips_steps),
            sweeps=passes,
            slowdown=1 + 256 / chunk,
            lean_bytes=steady + at_once + chunk * max(2 * width + config.ffn_dim, 4 * width) * size,
            work=work + Work(launches=40 * -(-tokens // chunk) * passes * len(blocks)),
            roundable=Roundable(config.ffn_dim * (2 * width + chunk), expanded // 3, *heads, (tokens, chunk)),
        )
        for chunk in chunk_sizes(tokens)
    )
    projection = config.crossattn_proj_in_channels * (config.text_embed_dim + TEXT_TOKENS)
    prelude = max(projection * (size + 2), steady + expanded + 20 * width * width)
    return PhaseDemand(
        "denoise", setups, tuple(map(held_bytes, blocks)), source=source_of(*blocks), prelude_bytes=prelude
    )
