"""The memory and work of SheetSage2's two phases, counted from the loops in `encoder` and `decoder`."""

from backends.adapters.components.component import Component
from backends.adapters.yue2.sheetsage.config import (
    FRAMES_PER_SECOND,
    HEAD_DIM,
    SAMPLE_RATE,
    WINDOW_SECONDS,
    SheetSageConfig,
    decoder_tables,
    working_dtype,
)
from backends.adapters.yue2.sheetsage.recording import Recording
from backends.adapters.yue2.sheetsage.vocabulary import VOCABULARY_SIZE
from backends.engine.kernels.limits import CAUSAL_QUERIES, SCORE_BYTES
from backends.engine.planning.demand import PhaseDemand, Setup
from backends.engine.planning.work import Work
from backends.engine.weights.costs import source_of
from backends.engine.weights.layout import held_bytes
from backends.engine.weights.stored import TYPE_OF_DTYPE, bytes_of

FRAMES = WINDOW_SECONDS * FRAMES_PER_SECOND
TOKENS_PER_SECOND = 17
"""A window's 5,120 tokens over its 300 seconds, which dense music comes close to."""
LAUNCHES_PER_LAYER = 30
SPECTROGRAM_BYTES_PER_SAMPLE = 400
"""What the host moves to make a window's spectrogram."""


def listening_estimate(model: Component[SheetSageConfig], recording: Recording, dtype: str) -> PhaseDemand:
    """One pass over the encoder for each window."""
    config = model.config
    type_name = TYPE_OF_DTYPE[working_dtype(dtype)]
    blocks = config.encoder_blocks(model.weights, type_name)
    windows = len(recording.windows())
    rows = [4 * FRAMES, 2 * FRAMES, *(FRAMES for _ in blocks[2:])]
    state = max(count * channels for count, channels in zip(rows, config.stage_channels, strict=False))
    matmul_flops = sum(
        2 * count * each.count for count, block in zip(rows, blocks, strict=True) for each in block.values()
    )
    traffic = bytes_of(type_name, 60 * state * (config.encoder_layers + sum(config.stage_depths)))
    work = Work(
        products=matmul_flops,
        attention=4 * FRAMES**2 * config.hidden_size * config.encoder_layers,
        traffic=traffic,
        plain_traffic=traffic,
        launches=LAUNCHES_PER_LAYER * (config.encoder_layers + sum(config.stage_depths)),
        host_memory=SPECTROGRAM_BYTES_PER_SAMPLE * WINDOW_SECONDS * SAMPLE_RATE,
    )
    # Four copies of the state, and a feed-forward's four times as much, which its norm reads as float32.
    # An H200 reserved five copies more than that, so seven are added.
    working = bytes_of(type_name, (8 + 7) * state) + max(16 * state, SCORE_BYTES)
    setup = Setup(working, ram_bytes=32 * WINDOW_SECONDS * SAMPLE_RATE, sweeps=windows, work=work * windows)
    return PhaseDemand("listen", (setup,), tuple(map(held_bytes, blocks)), source=source_of(*blocks))


def transcribing_estimate(model: Component[SheetSageConfig], recording: Recording, dtype: str) -> PhaseDemand:
    """One pass over the decoder for each token."""
    config = model.config
    type_name = TYPE_OF_DTYPE[working_dtype(dtype)]
    blocks = config.decoder_blocks(model.weights, type_name)
    tables = decoder_tables(model.weights, type_name)
    tokens = min(round(TOKENS_PER_SECOND * recording.seconds), config.max_tokens * len(recording.windows()))
    cache = bytes_of(type_name, 2 * config.decoder_layers * (config.max_tokens + FRAMES) * config.decoder_size)
    traffic = tokens * (cache + sum(map(held_bytes, blocks)) + held_bytes(tables) // 2)
    launches = tokens * LAUNCHES_PER_LAYER * config.decoder_layers
    reading = bytes_of(type_name, (8 * config.max_tokens + 3 * FRAMES) * config.decoder_size)
    scores = max(SCORE_BYTES, 8 * CAUSAL_QUERIES * config.max_tokens * config.decoder_size // HEAD_DIM)
    setup = Setup(
        reading + scores + 64 * VOCABULARY_SIZE,
        {"small_step": 1},
        sweeps=tokens,
        exact_bytes=cache,
        work=Work(traffic=traffic, plain_traffic=traffic, launches=launches, round_trips=tokens / 4),
    )
    sizes = tuple(map(held_bytes, blocks))
    return PhaseDemand("transcribe", (setup,), sizes, held_bytes(tables), source_of(tables, *blocks))
