"""Reads a clip's colour, shape and direction from its pixels alone, and scores clips against their prompts."""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from training.scenes import AREAS, COLOURS, DIRECTIONS, SCENES, SHAPES, Scene, outlines

Pixels = NDArray[np.uint8]
"""[frames, rows, columns, 3]"""
UNCLEAR = "?"
MIN_CONTRAST = 60
"""A distance in RGB."""
MAX_COLOUR_ERROR = 70
"""A distance in RGB."""
MIN_AREA = 0.01
"""A share of the frame."""
MIN_OVERLAP = 0.8
"""A share of the union with the ideal shape."""
MIN_MOVE = 0.1
"""A share of the frame's side."""
MIN_AGREEMENT = 0.75
"""A share of the frames."""


def read_clip(clip: Pixels) -> Scene:
    """What cannot be told is `UNCLEAR`, as is the direction of a single frame."""
    frames = torch.tensor(clip).float().permute(0, 3, 1, 2)
    frames = F.avg_pool2d(frames, 3, stride=1, padding=1, count_include_pad=False).permute(0, 2, 3, 1)
    colours, shapes, centres = zip(*map(_read_frame, frames), strict=True)
    return Scene(_agreed(colours), _agreed(shapes), _direction(centres[-1] - centres[0]))


def _read_frame(frame: Tensor) -> tuple[str, str, Tensor]:
    """The colour, the shape, and its centre in shares of the frame."""
    contrast = (frame - frame.flatten(0, 1).median(dim=0).values).norm(dim=2)
    peak = float(contrast.quantile(1 - MIN_AREA))
    if peak < MIN_CONTRAST:
        return UNCLEAR, UNCLEAR, torch.full((2,), torch.nan)
    mask = contrast > peak / 2
    errors = (torch.tensor(list(COLOURS.values())) - frame[mask].median(dim=0).values).norm(dim=1)
    colour = list(COLOURS)[int(errors.argmin())] if errors.min() < MAX_COLOUR_ERROR else UNCLEAR

    rows, columns = mask.shape
    y, x = mask.nonzero().float().mean(dim=0)
    offsets = torch.arange(columns) - x, torch.arange(rows)[:, None] - y
    ideals = [outlines(*offsets, (mask.sum() / area).sqrt())[index] < 0 for index, area in enumerate(AREAS)]
    overlaps = torch.stack([(ideal & mask).sum() / (ideal | mask).sum() for ideal in ideals])
    shape = SHAPES[int(overlaps.argmax())] if overlaps.max() > MIN_OVERLAP else UNCLEAR
    return colour, shape, torch.stack([x / columns, y / rows])


def _agreed(readings: Sequence[str]) -> str:
    word, count = Counter(readings).most_common(1)[0]
    return word if count >= MIN_AGREEMENT * len(readings) else UNCLEAR


def _direction(move: Tensor) -> str:
    along = torch.tensor(list(DIRECTIONS.values())).float() @ move
    is_clear = along.max() > MIN_MOVE and along.max() > 2 * move.abs().min()
    return list(DIRECTIONS)[int(along.argmax())] if is_clear else UNCLEAR


def exam(count: int) -> list[Scene]:
    """Every scene in a fixed shuffled order, and then again. A scene's place is its seed."""
    order = random.Random(0).sample(SCENES, len(SCENES))
    return [order[index % len(order)] for index in range(count)]


def score(asked: Sequence[Scene], clips: Sequence[Pixels], sheet: Path | None = None) -> dict[str, str]:
    """How many clips are right in every way, and in each. `sheet` is where to save a picture of them all."""
    pairs = list(zip(asked, map(read_clip, clips), strict=True))
    if sheet:
        _contact_sheet(pairs, clips).save(sheet)
    marks = {
        "all": [scene == seen for scene, seen in pairs],
        "trained": [scene == seen for scene, seen in pairs if not scene.is_held_out],
        "held out": [scene == seen for scene, seen in pairs if scene.is_held_out],
    }
    marks |= {word: [scene[at] == seen[at] for scene, seen in pairs] for at, word in enumerate(Scene._fields)}
    return {name: f"{sum(each)}/{len(each)}" for name, each in marks.items()}


def _contact_sheet(pairs: Sequence[tuple[Scene, Scene]], clips: Sequence[Pixels], columns: int = 5) -> Image.Image:
    """Each clip's first, middle and last frame. A star marks a scene left out of training, and red a miss."""
    strips = [Image.fromarray(np.hstack([clip[0], clip[len(clip) // 2], clip[-1]])) for clip in clips]
    width = strips[0].width + 6
    height = strips[0].height + 16
    sheet = Image.new("RGB", (columns * width, -(-len(strips) // columns) * height))
    for index, ((scene, seen), strip) in enumerate(zip(pairs, strips, strict=True)):
        left = index % columns * width
        top = index // columns * height
        sheet.paste(strip, (left, top + 14))
        label = f"{scene.prompt} *" if scene.is_held_out else scene.prompt
        ImageDraw.Draw(sheet).text((left, top + 1), label, "white" if seen == scene else "red")
    return sheet
