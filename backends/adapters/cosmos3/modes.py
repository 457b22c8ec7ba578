"""From a Cosmos 3 request to its task: one clip, a film of shots, or video to video."""

from collections.abc import Iterator, Mapping
from typing import Any

from backends.adapters.contract import Context, Task
from backends.adapters.cosmos3.controlled.task import prepare_controlled
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.cosmos3.settings import check_mode, recipe_of
from backends.adapters.cosmos3.sizes import VIDEO_SIZES
from backends.adapters.cosmos3.task import prepare_clip
from backends.adapters.reductions import Reduction, fewer_frames, smaller_sizes
from backends.adapters.request import Request
from backends.adapters.video.controls.settings import SIDE_MULTIPLE
from backends.adapters.video.controls.task import lower_resolutions, shorter_chunks, with_finishing
from backends.adapters.video.film import Family, prepare_film
from backends.adapters.video.finishing.assembly import finished


def prepare(request: Request, context: Context) -> Task:
    """Checks a request, finds its files and fills in its defaults."""
    assert isinstance(request, CosmosRequest)
    if request.controls:
        return with_finishing(prepare_controlled(request, context), context)
    check_mode(request)
    if not (request.shots or request.join):
        return finished(prepare_clip(request, context), context)
    recipe = recipe_of(request.model, request.recipe)
    family = Family[CosmosRequest](
        lambda clip, continues: prepare_clip(clip, context, continues),
        fps=recipe["fps"],
        area=recipe["width"] * recipe["height"],
        multiple=SIDE_MULTIPLE,
    )
    return finished(prepare_film(request, context, family), context)


def lower_sizes(request: Mapping[str, Any]) -> Iterator[Reduction]:
    """For `Adapter.sizes`."""
    if actions := request.get("actions"):
        for lower in lower_resolutions(request, VIDEO_SIZES):
            fields = {"actions": actions | {"resolution": lower.fields["resolution"]}, "width": None, "height": None}
            yield Reduction(fields, lower.words, lower.kept)
    else:
        yield from lower_resolutions(request, VIDEO_SIZES) if request.get("controls") else smaller_sizes(request)


def lower_lengths(request: Mapping[str, Any]) -> Iterator[Reduction]:
    """For `Adapter.lengths`. A file of actions sets the length."""
    if request.get("controls"):
        yield from shorter_chunks(request)
    elif not request.get("actions", {}).get("file"):
        yield from fewer_frames(request)
