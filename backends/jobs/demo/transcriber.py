"""A stand-in for SheetSage2 that hears the same tune in every recording. Random weights would write no score at all."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from backends.adapters.yue2.sheetsage.config import FIRST_POSITION, POSITIONS, WINDOW_SECONDS, SheetSageConfig
from backends.adapters.yue2.sheetsage.vocabulary import (
    END,
    IDS,
    METERS,
    NOTE_STEPS,
    PROMPT,
    STAMPS_PER_SECOND,
    VOCABULARY_SIZE,
)
from backends.files import replacing
from backends.media.score.model import COMMON_TIME, SECTIONS

TINY = SheetSageConfig((8, 8, 64), (1, 1, 1), encoder_layers=1, decoder_size=64, decoder_layers=1)
TUNE = ((60, 62), (64,), (67, 65), (64,), (62, 64), (62,), (59, 62), (60,))
"""The pitches of each beat of two bars in C major, at two beats a second."""
C_MAJOR_CHORD = 4


def write_transcriber(path: Path) -> Path:
    """At a size that any CPU runs in a second or two."""
    weights = {name: np.zeros(shape, np.float16) for name, shape in TINY.shapes().items()}
    with replacing(path) as partial:
        partial.write_bytes(save(weights | scripted_decoder(TINY)))
    return path


def scripted_decoder(config: SheetSageConfig) -> dict[str, NDArray[np.float16]]:
    """A decoder whose layers add nothing, and whose embedding of each position is the output row of the next token."""
    shapes = config.shapes()
    weights = {
        name: np.full(shape, "norm" in name and name.endswith("weight"), np.float16)
        for name, shape in shapes.items()
        if name.startswith(("decoder.", "token_embedding."))
    }
    signs = np.tile(np.repeat(np.array([-1, 1], np.float16), config.decoder_size // 2), (VOCABULARY_SIZE, 1))
    rows = np.random.default_rng(0).permuted(signs, axis=1)  # A layer norm leaves such a row as it is.
    tokens = itertools.islice(itertools.chain(PROMPT, _tune(), itertools.repeat(END)), 1, config.max_tokens + 1)
    weights[POSITIONS][FIRST_POSITION:] = rows[list(tokens)]
    return weights | {"output_projection.weight": rows}


def _tune() -> Iterator[int]:
    shift = 0
    for beat, pitches in zip(range(2 * WINDOW_SECONDS), itertools.cycle(TUNE)):
        steps = 4 // len(pitches)
        marks = [IDS["stamp"][beat * STAMPS_PER_SECOND // 2], IDS["eighth"][2 * (beat % 4)]]
        if beat % 4 == 0:
            marks += [IDS["meter"][METERS.index(COMMON_TIME)], IDS["section"][SECTIONS.index("verse")]]
            marks += [IDS["key"][0], IDS["chord"][C_MAJOR_CHORD]]
        for pitch in pitches:
            yield from (
                IDS["shift"][shift],
                *sorted(marks),
                IDS["pitch"][pitch],
                IDS["length"][NOTE_STEPS.index(steps)],
            )
            shift = steps
            marks = []
