"""Gives each of a request's LoRAs to the experts that it is meant for."""

import re
from dataclasses import replace

from backends.adapters.contract import Context
from backends.adapters.wan import catalogue
from backends.adapters.wan.components import Components
from backends.adapters.wan.names import lora_target, noise_level
from backends.adapters.wan.request import Lora, WanRequest
from backends.adapters.wan.variants import VARIANTS
from backends.engine.weights.lora import apply_lora
from backends.errors import BadInput

EXPERTS = {"high": ("transformer",), "low": ("transformer_2",), "both": ("transformer", "transformer_2")}
DISTILLED = re.compile(r"lightning|lightx2v|distill|fastwan|turbo|\d[ _-]?steps?", re.IGNORECASE)


def attach_loras(request: WanRequest, found: Components, context: Context) -> WanRequest:
    """Patches `found`'s experts, and returns the request with its LoRA fields filled in."""
    loras = tuple(_with_expert(lora, index, found) for index, lora in enumerate(request.loras))
    for lora in loras:
        _attach(lora, found)
    lightning = _wants_lightning(request, found)
    for name, level in zip(found.experts, ("high", "low"), strict=True) if lightning else ():
        download = catalogue.lightning_lora(VARIANTS[request.model], name)
        if path := context.find(download):
            _attach(Lora.model_validate({"path": path, "expert": level}), found)
        else:
            found.downloads.append(download)
            expert = found.experts[name]
            found.experts[name] = replace(expert, weights=catalogue.with_lightning_stand_ins(expert.weights))
    return request.model_copy(update={"loras": loras, "lightning_loras": lightning})


def _with_expert(lora: Lora, index: int, found: Components) -> Lora:
    if not lora.path.is_file():
        raise BadInput(f'{lora.path} is not a file. Correct the field "loras.{index}.path".')
    if len(found.experts) == 1:
        if lora.expert == "low":
            raise BadInput(f'The field "loras.{index}.expert" is "low", but this model has one expert. Leave it out.')
        return lora.model_copy(update={"expert": "both"})
    named = noise_level(lora.path)
    if named and lora.expert not in (None, named):
        found.notices.append(f'{lora.path.name} is named as a {named}-noise LoRA but is applied to "{lora.expert}".')
    return lora.model_copy(update={"expert": lora.expert or named or "both"})


def _attach(lora: Lora, found: Components) -> None:
    for name in set(EXPERTS[str(lora.expert)]) & set(found.experts):
        expert = found.experts[name]
        weights, unmatched = apply_lora(expert.weights, lora.path, lora.strength, lora_target)
        found.experts[name] = replace(expert, weights=weights)
        more = f" and {len(unmatched) - 4} more" if len(unmatched) > 4 else ""
        notice = f"{lora.path.name}: {len(unmatched)} keys match nothing in the model and were not applied: "
        notice += f"{', '.join(unmatched[:4])}{more}."
        if unmatched and notice not in found.notices:
            found.notices.append(notice)


def _wants_lightning(request: WanRequest, found: Components) -> bool:
    """The published pair is added unasked only to the default weights: the user's own may have it merged in."""
    has_pair = len(found.experts) > 1
    if request.lightning_loras and not has_pair:
        raise BadInput('No Lightning LoRA is published for this model. Leave out "lightning_loras".')
    if request.lightning_loras is not None or request.recipe != "lightning":
        return bool(request.lightning_loras)
    own = [path for path in (request.files.transformer, request.files.transformer_2) if path]
    if any(DISTILLED.search("/".join(path.parts[-2:])) for path in [*own, *(lora.path for lora in request.loras)]):
        return False
    if has_pair and not own and not request.checkpoint:
        return True
    fix = 'set "lightning_loras" to true' if has_pair else 'add a distillation LoRA to "loras"'
    found.notices.append(f"The lightning recipe gives a blur unless the weights are distilled. If they are not, {fix}.")
    return False
