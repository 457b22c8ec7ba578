"""Ways to make a request smaller, each a ladder whose every rung needs no more memory than the one before."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

SIDE_STEP = 32
LEAST_SIDE = 192
FRAMES_STEP = 4
LEAST_FRAMES = 17


@dataclass(frozen=True)
class Reduction:
    """One rung: the fields that it changes, and how to say so."""

    fields: Mapping[str, Any]
    """A field set to None is to be left out."""
    words: str
    """To follow "Use"."""
    kept: float
    """The share of the job's area or length that is left."""


Ladder = Callable[[Mapping[str, Any]], Iterable[Reduction]]
"""From a request's fields, with the defaults filled in."""


def smaller_sizes(request: Mapping[str, Any]) -> Iterator[Reduction]:
    """The same proportions, if the request has a width and a height."""
    if "width" not in request:
        return
    size = request["width"], request["height"]
    longer = max(size)
    for side in range((longer - 1) // SIDE_STEP * SIDE_STEP, 0, -SIDE_STEP):
        width, height = (round(each * side / longer / SIDE_STEP) * SIDE_STEP for each in size)
        if min(width, height) >= LEAST_SIDE and width <= size[0] and height <= size[1]:
            yield Reduction(
                {"width": width, "height": height}, f"{width}x{height}", width * height / (size[0] * size[1])
            )


def fewer_frames(request: Mapping[str, Any], name: str = "frames", words: str = "{} frames") -> Iterator[Reduction]:
    """Lowers the field `name`, if the request has it, but not to its `overlap`. A shot that has its own is capped."""
    least = max(LEAST_FRAMES, request.get("overlap", 0) + 1)
    shots = request.get("shots") or ()
    longest = max(each.get(name) or 0 for each in (request, *shots))
    for frames in range(longest - FRAMES_STEP, least - 1, -FRAMES_STEP):
        fields: dict[str, Any] = {name: frames} if (request.get(name) or 0) > frames else {}
        if any((shot.get(name) or 0) > frames for shot in shots):
            fields["shots"] = [shot | {name: min(shot[name], frames)} if shot.get(name) else shot for shot in shots]
        yield Reduction(fields, words.format(frames), frames / longest)
