"""The memory and arithmetic of Transfer's own phases, counted from the loops in `text_encoder` and `network`."""

from dataclasses import replace
from pathlib import Path

from backends.adapters.qwen_geometry import expansion_bytes
from backends.adapters.transfer.components import ESTIMATORS
from backends.adapters.transfer.geometry import LATENT_CHANNELS, PATCH, TEXT_TOKENS, TextGeometry
from backends.adapters.transfer.weights import Nets, text_blocks, text_type
from backends.engine.kernels.limits import scratch_bytes
from backends.engine.planning.demand import PhaseDemand, Setup, chunk_sizes
from backends.engine.weights.layout import file_bytes, held_bytes
from backends.engine.weights.reader import open_weights
from backends.engine.weights.stored import Weights, bytes_of
from backends.units import MIB

# By phase: the estimator, and for the default one its working memory and its arithmetic for each frame.
ESTIMATES = {
    "depth": ("depth", 768 * MIB, 1e12),
    "detect": ("detector", 2048 * MIB, 4e12),
    "track": ("tracker", 2048 * MIB, 6e12),
    "style": ("style", 256 * MIB, 3e11),
}
STYLE_SHARE = 0.38
"""Of SigLIP's file that is its vision tower."""
PIXELS_PER_SECOND = 2e7
"""An estimate for work on the CPU: decoding, filtering and encoding a frame."""


def repeated(demand: PhaseDemand, times: int) -> PhaseDemand:
    setups = tuple(replace(setup, spill_traffic_bytes=times * setup.spill_traffic_bytes) for setup in demand.setups)
    return replace(demand, setups=setups, flops=times * demand.flops)


def host_demand(name: str, pixels: int, frames: int, waiting_frames: int = 0) -> PhaseDemand:
    setup = Setup(0, ram_bytes=3 * pixels * (48 + waiting_frames))
    return PhaseDemand(name, (setup,), 0, host_seconds=pixels * frames / PIXELS_PER_SECOND)


def estimator_demand(name: str, folder: Path | None, frames: int) -> PhaseDemand:
    """transformers runs these, so their memory is measured for the defaults and not counted."""
    estimator, working, flops = ESTIMATES[name]
    default = ESTIMATORS[estimator][0]
    nbytes = 4 * sum(weight.count for weight in open_weights(folder).weights.values()) if folder else default
    share, held = min(1.0, 20 * nbytes / default), int(nbytes * (STYLE_SHARE if name == "style" else 1))
    setup = Setup(int(working * share), ram_bytes=held + int(1024 * MIB * share))
    return PhaseDemand(name, (setup,), frames * flops * nbytes / default, fixed_bytes=held, file_bytes=nbytes)


def text_demand(geometry: TextGeometry, weights: Weights, prompts: int, type_name: str) -> PhaseDemand:
    type_name = text_type(type_name)
    blocks, size, tokens = text_blocks(geometry, weights, type_name), bytes_of(type_name, 1), prompts * TEXT_TOKENS
    working = (3 * tokens * geometry.hidden_size + TEXT_TOKENS * (geometry.values_per_token() + TEXT_TOKENS)) * size
    working += 16 * TEXT_TOKENS * geometry.hidden_size + expansion_bytes(blocks[0], type_name, TEXT_TOKENS)
    setup = Setup(working, ram_bytes=3 * tokens * geometry.hidden_size * len(blocks) * size)
    flops = 2 * tokens * sum(weight.count for block in blocks for weight in block.values())
    return PhaseDemand("text", (setup,), flops, tuple(map(held_bytes, blocks)), 0, sum(map(file_bytes, blocks)))


def denoise_demand(nets: Nets, tokens: int, passes: int, has_style: bool, type_name: str) -> PhaseDemand:
    geometry, blocks, size = nets.geometry, nets.blocks(type_name, has_style), bytes_of(type_name, 1)
    width, count, patch = geometry.width, len(nets.weights), (LATENT_CHANNELS + 2) * PATCH**2
    expanded = max(sum(weight.expanded_bytes(type_name) for weight in block.values()) for block in blocks)
    steady = (
        tokens * (count + 2) * width * size  # Each net's state, and the keys and values of the one that is running.
        + tokens * ((count + 2) * patch * size + 4 * geometry.attention_head_dim + 8 * patch)
        + count * width * (2 * patch * size + 16 * 128)
        + TEXT_TOKENS * (2 * count * geometry.text_embed_dim + (4 + count) * width) * size
        + expanded + 16 * width * geometry.adaln_lora_dim
    )  # fmt: skip
    largest = max(weight.count for weight in blocks[0].values()) if expanded else 0
    setups = tuple(
        Setup(
            steady
            + chunk * max(3 * width + geometry.ffn_width, 6 * width) * size
            + scratch_bytes(max(largest, chunk * width), chunk * max(tokens, TEXT_TOKENS)),
            settings={"chunk_tokens": chunk},
            ram_bytes=4 * (12 + count) * tokens * patch + 2 * TEXT_TOKENS * geometry.crossattn_proj_in_channels * size,
            sweeps=passes,
            slowdown=1 + 256 / chunk,
        )
        for chunk in chunk_sizes(tokens)
    )
    products = 2 * width * (6 * width + 2 * geometry.ffn_width)
    projection = geometry.crossattn_proj_in_channels * (geometry.text_embed_dim + TEXT_TOKENS)
    return PhaseDemand(
        "denoise",
        setups,
        flops=passes * len(blocks) * tokens * (products + 4 * width * (tokens + TEXT_TOKENS)),
        block_bytes=tuple(map(held_bytes, blocks)),
        file_bytes=sum(map(file_bytes, blocks)),
        prelude_bytes=steady + max(projection * (size + 2), 20 * width * width),
    )
