"""How many three-shot starter films follow each prompt in turn with no jump at a join, read from their pixels.

python -m benchmarks.quality.films [--films 50] [--workers 16] [--fields JSON] [--sheet PNG]

The shape must stay in the frame to be read. So films from text go there, back and there again, and every other film
starts from a picture of the shape in a corner and turns twice.
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from backends.engine.planning.options import MemoryOptions
from backends.jobs.runner import Runner
from backends.store.home import Home
from training.evaluate import generate
from training.scenes import COLOURS, DIRECTIONS, SHAPES, SIDE, Scene, outlines
from training.scorer import Pixels, exam, read_clip

CLOCKWISE = ("right", "down", "left", "up")
FROM_CENTRE = 12
SHAPE_SIZE = 10.0
SMOOTH = (0.5, 2.0)
"""A join's change from frame to frame, over the median of the two shots'. Less is a stall, and more a jump."""


def scenes_of(seed: int) -> list[Scene]:
    """One for each shot."""
    first = exam(seed + 1)[seed]
    quarter_turns = 1 if seed % 2 else 2
    start = CLOCKWISE.index(first.direction)
    return [first._replace(direction=CLOCKWISE[(start + shot * quarter_turns) % 4]) for shot in range(3)]


def corner_picture(scenes: list[Scene], path: Path) -> str:
    """The shape where it has room for its first two moves."""
    x, y = SIDE / 2 - FROM_CENTRE * np.add(DIRECTIONS[scenes[0].direction], DIRECTIONS[scenes[1].direction])
    places = torch.arange(SIDE) + 0.5
    outside = outlines(places - x, places[:, None] - y, torch.tensor(SHAPE_SIZE))[SHAPES.index(scenes[0].shape)]
    cover = (0.5 - outside).clamp(0, 1).numpy()[..., None]
    Image.fromarray((128 + cover * (np.array(COLOURS[scenes[0].colour]) - 128)).astype(np.uint8)).save(path)
    return str(path)


def join_ratios(film: Pixels, starts: list[int]) -> list[float]:
    """As `SMOOTH`, for each join."""
    changes = np.abs(np.diff(film.astype(np.float32), axis=0)).mean((1, 2, 3))
    ends = [*starts[2:], len(film)]
    spans = zip(starts, starts[1:], ends, strict=False)
    return [float(changes[join - 1] / np.median(changes[first : end - 1])) for first, join, end in spans]


def make(root: Path, device: str | None, fields: dict[str, Any], seed: int) -> tuple[dict[str, Any], Pixels]:
    """One film's marks, and every fourth frame of it."""
    scenes = scenes_of(seed)
    request = {"shots": [{"prompt": scene.prompt} for scene in scenes], "seed": 3 * seed} | fields
    if seed % 2:
        request["image"] = corner_picture(scenes, root / f"{seed}.png")
    film, result = generate(_runner(root / "home", device), request, MemoryOptions(device=device), root / str(seed))
    shots = [film[shot["first_frame"] :][: shot["frames"]] for shot in result["shots"]]
    ratios = join_ratios(film, [shot["first_frame"] for shot in result["shots"]])
    follows = list(map(read_clip, shots)) == scenes
    return {
        "follows": follows,
        "smooth": all(SMOOTH[0] <= ratio <= SMOOTH[1] for ratio in ratios),
        "ratios": ratios,
    }, film[::4]


@cache
def _runner(home: Path, device: str | None) -> Runner:
    torch.set_num_threads(1)
    return Runner(Home(home), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--films", type=int, default=50)
    parser.add_argument("--workers", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--device")
    parser.add_argument("--fields", type=json.loads, default={}, help='of each request: {"hold_colour": false}')
    parser.add_argument("--sheet", type=Path, help="where to save a picture with a row for each film")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(arguments.workers, context) as pool:
        work = partial(make, Path(root), arguments.device, arguments.fields)
        marks, strips = zip(*pool.map(work, range(arguments.films)), strict=True)
    if arguments.sheet:
        Image.fromarray(np.vstack([np.hstack(list(strip)) for strip in strips])).save(arguments.sheet)
    ratios = [ratio for mark in marks for ratio in mark["ratios"]]
    missed = [seed for seed, mark in enumerate(marks) if not (mark["follows"] and mark["smooth"])]
    row = {"films": len(marks), "right": len(marks) - len(missed), "missed": missed}
    row |= {name: sum(mark[name] for mark in marks) for name in ("follows", "smooth")}
    print(json.dumps(row | {"join_ratio_least_median_most": np.percentile(ratios, [0, 50, 100]).round(2).tolist()}))


if __name__ == "__main__":
    main()
