"""The memory and arithmetic of Wan's own phases, counted from the loops in `transformer` and `text_encoder`."""

from collections.abc import Sequence

from backends.adapters.wan.geometry import PATCH, TEXT_TOKENS, TextGeometry, TransformerGeometry
from backends.engine.kernels.limits import scratch_bytes
from backends.engine.planning.demand import PhaseDemand, Setup, chunk_sizes
from backends.engine.weights.layout import file_bytes, held_bytes
from backends.engine.weights.stored import Weight, Weights, bytes_of, under

STAGES = ("attn1.", "attn2.", "ffn.")
"""The parts of a block whose weights are expanded together."""
ENDS = ("patch_embedding.", "proj_out.")


def held_for_compute(weights: Weights, type_name: str) -> dict[str, Weight]:
    """Norms, modulation and the timestep's embedder stay in float32, as in diffusers."""

    def is_precise(name: str) -> bool:
        return "norm" in name or "scale_shift_table" in name or "time_embedder" in name

    return {name: weight.held_as("F32" if is_precise(name) else type_name) for name, weight in weights.items()}


def transformer_blocks(weights: Weights, layers: int) -> list[dict[str, Weight]]:
    blocks: list[dict[str, Weight]] = [{} for _ in range(layers)]
    for name, weight in weights.items():
        if name.startswith("blocks."):
            _, index, rest = name.split(".", 2)
            blocks[int(index)][rest] = weight
    return blocks


def text_blocks(weights: Weights, layers: int) -> list[dict[str, Weight]]:
    return [under(weights, f"encoder.block.{index}.layer.") for index in range(layers)]


def denoise_demand(
    name: str, geometry: TransformerGeometry, weights: Weights, tokens: int, steps: int, branches: int, type_name: str
) -> PhaseDemand:
    weights = held_for_compute(weights, type_name)
    blocks = transformer_blocks(weights, geometry.layers)
    width, size = geometry.width, bytes_of(type_name, 1)

    def expanded(chosen: Sequence[Weight]) -> int:
        # A weight with a delta passes through float32, one weight at a time.
        passing = max((8 * weight.count for weight in chosen if weight.deltas), default=0)
        return passing + sum(weight.expanded_bytes(type_name) for weight in chosen)

    stage = max(expanded(list(under(block, prefix).values())) for block in blocks for prefix in STAGES)
    ends = {key: weight for key, weight in weights.items() if key.startswith(ENDS)}
    packed = max((weight.count for block in blocks for weight in block.values() if weight.packing), default=0)
    patches = tokens * PATCH**2 * (geometry.in_channels * size + geometry.out_channels * (2 * size + 4))
    steady = (
        stage + held_bytes(ends) + expanded(list(ends.values())) + patches
        + 2 * tokens * width * size  # Keys and values.
        + 4 * tokens * geometry.head_width  # Rotary angles.
        + (branches + 2) * TEXT_TOKENS * width * size  # The prompts, and their keys and values.
    )  # fmt: skip

    setups = []
    for together in sorted({branches, 1}, reverse=True):
        for chunk in chunk_sizes(tokens):
            scratch = scratch_bytes(packed, chunk * max(tokens, TEXT_TOKENS)) + 4 * tokens * geometry.head_width
            setups.append(
                Setup(
                    vram_bytes=steady
                    + scratch
                    + (together * tokens * width + chunk * (4 * width + geometry.ffn_width)) * size,
                    settings={"chunk_tokens": chunk, "branches_together": together},
                    ram_bytes=16 * 4 * tokens * PATCH**2 * geometry.in_channels + 4 * 14 * width * steps,
                    sweeps=steps * branches // together,
                    slowdown=1 + 128 / chunk + 64 / (tokens * together),
                )
            )

    stem = [weight for key, weight in weights.items() if key.startswith("condition_embedder.")]
    prelude = max(held_bytes({"": weight}) + expanded([weight]) for weight in stem)
    prelude += scratch_bytes(max(weight.count for weight in stem), 0)
    prelude += 4 * TEXT_TOKENS * branches * (geometry.text_width + 2 * width) + 4 * 16 * width * (steps + 1)
    block_flops = tokens * width * (12 * width + 4 * geometry.ffn_width + 4 * tokens + 4 * TEXT_TOKENS)
    return PhaseDemand(
        name,
        tuple(setups),
        flops=steps * branches * geometry.layers * (block_flops + 4 * TEXT_TOKENS * width**2),
        block_bytes=tuple(held_bytes(block) for block in blocks),
        file_bytes=file_bytes(weights),
        prelude_bytes=prelude,
    )


def text_demand(name: str, geometry: TextGeometry, weights: Weights) -> PhaseDemand:
    blocks = text_blocks(weights, geometry.layers)
    largest = max(weight.count for weight in blocks[0].values())
    scores = geometry.heads * TEXT_TOKENS**2
    activations = TEXT_TOKENS * (8 * max(geometry.width, geometry.heads * geometry.head_width) + 3 * geometry.ffn_width)
    return PhaseDemand(
        name,
        (Setup(vram_bytes=4 * (largest + 3 * scores + activations) + scratch_bytes(largest, 0) + 32 * TEXT_TOKENS**2),),
        # Two prompts of middling length, in float32 at about a quarter of the 16-bit rate.
        flops=4 * 2 * 256 * sum(weight.count for block in blocks for weight in block.values()),
        block_bytes=tuple(held_bytes(block) for block in blocks),
        file_bytes=sum(file_bytes(block) for block in blocks),
    )
