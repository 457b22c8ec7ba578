"""Decides which published LoRAs a recipe adds to each expert, and says why when it leaves one out."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from backends.adapters.components.file_names import is_named_distilled
from backends.adapters.wan import catalogue
from backends.adapters.wan.experts import LEVELS
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.variants import VARIANTS
from backends.errors import BadInput

OwnFiles = Mapping[str, Sequence[Path]]
"""The user's LoRAs and transformer, for each expert that runs."""


def has_own_transformer(request: WanRequest) -> bool:
    """Whether it replaces any of the default transformers."""
    return bool(request.checkpoint or request.files.transformer or request.files.transformer_2)


def lightning_experts(request: WanRequest, own: OwnFiles, notices: list[str]) -> list[str]:
    """They are added unasked only to the default weights: the user's own may have them merged in."""
    is_published = catalogue.lightning_lora(VARIANTS[request.model], "transformer") is not None
    if request.lightning_loras and not is_published:
        raise BadInput(
            'Shoehorn knows no Lightning LoRA for this model. Leave out "lightning_loras".', field="lightning_loras"
        )
    distilled = _first_named(own, is_named_distilled)
    if request.lightning_loras:
        notices += [
            f"{path.name} is named as a distillation, and the Lightning LoRA is added on top of it."
            for path in distilled.values()
        ]
        return list(own)
    if request.lightning_loras is not None or not request.is_few_step:
        return []
    for name, path in distilled.items():
        if is_published:
            notices.append(
                f"The {_level(request, name)}Lightning LoRA is left out, because {path.name} is named as a "
                'distillation. If it is none, set "lightning_loras" to true.'
            )
        else:
            notices.append(f"{path.name} is taken, by its name, for the distillation that this recipe needs.")
    others = [name for name in own if name not in distilled]
    if is_published and not has_own_transformer(request):
        return others
    if others:
        fix = 'set "lightning_loras" to true' if is_published else 'add a distillation LoRA to "loras"'
        notices.append(
            f"The {request.recipe} recipe gives a blur unless the weights are distilled. If they are not, {fix}."
        )
    return []


def svi_experts(request: WanRequest, own: OwnFiles, notices: list[str]) -> list[str]:
    """Stable Video Infinity's pair goes on the user's own weights too, since few merges hold it."""
    if request.recipe != "svi" or request.svi_loras is False or not VARIANTS[request.model].needs_image:
        return []
    named = {} if request.svi_loras else _first_named(own, _is_named_svi)
    notices += [
        f'The {_level(request, name)}SVI LoRA is left out, because {path.name} has "SVI" in its name. '
        'If it lacks it, set "svi_loras" to true.'
        for name, path in named.items()
    ]
    return [name for name in own if name not in named]


def _is_named_svi(path: Path) -> bool:
    return bool(re.search(r"(?<![A-Z])SVI(?![A-Z]{2})|(?<![a-z])[Ss]vi(?![a-z])", path.name))


def _first_named(own: OwnFiles, is_named: Callable[[Path], bool]) -> dict[str, Path]:
    return {name: path for name, paths in own.items() if (path := next(filter(is_named, paths), None))}


def _level(request: WanRequest, expert: str) -> str:
    return f"{LEVELS[expert]}-noise " if len(VARIANTS[request.model].experts) == 2 else ""
