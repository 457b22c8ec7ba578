"""Gives each of a request's LoRAs to the experts that it is meant for, and says what it inferred."""

from dataclasses import replace

from backends.adapters.components.file_names import Expert, everyday_level, half_beside, named_expert
from backends.adapters.contract import Context
from backends.adapters.request import given
from backends.adapters.wan import catalogue
from backends.adapters.wan.components import Components
from backends.adapters.wan.experts import LEVELS
from backends.adapters.wan.names import lora_halves, lora_target
from backends.adapters.wan.published_loras import OwnFiles, has_own_transformer, lightning_experts, svi_experts
from backends.adapters.wan.request import Lora, WanRequest
from backends.adapters.wan.variants import VARIANTS
from backends.engine.weights.lora import apply_lora, unmatched_notice
from backends.engine.weights.lora_file import read_lora
from backends.errors import BadInput

OTHER = {"high": "low", "low": "high"}


def attach_loras(request: WanRequest, found: Components, context: Context) -> WanRequest:
    """Patches `found`'s experts, and returns the request with its LoRA fields filled in."""
    variant = VARIANTS[request.model]
    has_experts = len(variant.experts) == 2
    loras = []
    for index, lora in enumerate(request.loras):
        if not lora.path.exists():
            field = f"loras.{index}.path"
            raise BadInput(f'{lora.path} is not a file. Correct the field "{field}".', field=field)
        expert = _expert_of(lora, index, found) if has_experts else _only_expert(lora, index, found)
        loras.append(lora.model_copy(update={"expert": expert}))
        _attach(loras[-1], found, has_experts)
    _note_lone_halves(request, loras, found)
    request = request.model_copy(update={"loras": tuple(loras)})

    own = _own_files(request, found)
    accelerated = lightning_experts(request, own, found.notices)
    for name in accelerated:
        _attach_published(given(catalogue.lightning_lora(variant, name)), name, found, context)
    for name in svi_experts(request, own, found.notices):
        _attach_published(catalogue.svi_lora(name), name, found, context)
    found.notices[:] = dict.fromkeys(found.notices)
    # For one half there is no value to fill in, and the same request decides alike again.
    is_partial = 0 < len(accelerated) < len(found.experts)
    return request.model_copy(update={"lightning_loras": None if is_partial else bool(accelerated)})


def _only_expert(lora: Lora, index: int, found: Components) -> Expert:
    for field, is_set in (("expert", lora.expert == "low"), ("strength_2", lora.strength_2 is not None)):
        if is_set:
            raise BadInput(
                f'The field "loras.{index}.{field}" is for the low-noise expert, but this model has one expert. '
                "Leave it out.",
                field=f"loras.{index}.{field}",
            )
    named = named_expert(lora.path)
    if named and not named.is_guess:
        found.notices.append(f"{lora.path.name} is named as a {named.expert}-noise LoRA but applies to every step.")
    return "both"


def _expert_of(lora: Lora, index: int, found: Components) -> Expert:
    name = lora.path.name
    field = f'"loras.{index}.expert"'
    if halves := lora_halves(read_lora(lora.path).modules):
        held: Expert = "both" if len(halves) == 2 else next(iter(halves))
        if lora.expert not in (None, "both", *halves):
            raise BadInput(f"{lora.path} holds only a {held}-noise LoRA. Leave out {field}.", field=field.strip('"'))
        return held if lora.expert in (None, "both") else lora.expert
    named = named_expert(lora.path)
    if lora.expert:
        if named and named.expert not in (lora.expert, "both"):
            found.notices.append(f'{name} is named as a {named.expert}-noise LoRA but is applied to "{lora.expert}".')
        return lora.expert
    if named and named.is_guess:
        whom = "both experts" if named.expert == "both" else f"the {named.expert}-noise expert alone"
        found.notices.append(f'{name} is applied to {whom}, a guess from "{named.word}". If it is wrong, set {field}.')
    elif not named and (word := everyday_level(lora.path)):
        found.notices.append(
            f'{name} is applied to both experts, since its "{word}" seems to be an everyday word. '
            f"If it names an expert, set {field}."
        )
    return named.expert if named else "both"


def _strengths(lora: Lora, found: Components) -> dict[str, float]:
    """By the running experts that the LoRA is for."""
    low = lora.strength if lora.strength_2 is None else lora.strength_2
    strengths = {"transformer": lora.strength, "transformer_2": low}
    return {name: strengths[name] for name in found.experts if lora.expert in ("both", LEVELS[name])}


def _attach(lora: Lora, found: Components, has_experts: bool) -> None:
    file = read_lora(lora.path)
    halves = lora_halves(file.modules)
    strengths = _strengths(lora, found)
    found.notices += file.notices
    if not strengths:
        found.notices.append(f"{lora.path.name} is not used, since the {lora.expert}-noise expert runs no step.")
    if lora.expert == "high" and lora.strength_2 is not None:
        found.notices.append(f'{lora.path.name} is for the high-noise expert alone, so its "strength_2" is not used.')
    if len(halves) == 2 and not has_experts:
        found.notices.append(f"{lora.path.name} holds a LoRA for each of two experts. Only the low-noise one is used.")
    for name, strength in strengths.items():
        under = (halves[LEVELS[name]] if has_experts else halves.get("low") or halves["high"]) if halves else ""
        expert = found.experts[name]
        weights, unmatched = apply_lora(expert.weights, lora.path, strength, lora_target, under)
        found.experts[name] = replace(expert, weights=weights)
        unmatched += [key for key in file.file.weights if halves and not key.startswith(tuple(halves.values()))]
        if unmatched:
            found.notices.append(unmatched_notice(lora.path, unmatched))


def _note_lone_halves(request: WanRequest, loras: list[Lora], found: Components) -> None:
    """Half a pair is seldom meant, unless the request itself names its expert."""
    if len(found.experts) == 1:
        return
    listed = {lora.path for lora in loras}
    for asked, lora in zip(request.loras, loras, strict=True):
        if asked.expert or lora.expert not in OTHER:
            continue
        other = OTHER[lora.expert]
        beside = half_beside(lora.path, lora.expert)
        alone = f"{lora.path.name} changes only the {lora.expert}-noise steps."
        if beside and beside not in listed:
            found.notices.append(f'{alone} Its other half seems to be {beside.name}: add that to "loras" too.')
        elif not any(each.expert == other for each in loras):
            found.notices.append(f'{alone} If it is half of a pair, add the {other}-noise half to "loras" too.')


def _own_files(request: WanRequest, found: Components) -> OwnFiles:
    own = {name: [lora.path for lora in request.loras if _strengths(lora, found).get(name)] for name in found.experts}
    for name, expert in found.experts.items():
        if expert.file and has_own_transformer(request):
            own[name].append(expert.file.path)
    return own


def _attach_published(lora: catalogue.PublishedLora, name: str, found: Components, context: Context) -> None:
    if path := context.find(lora.file):
        _attach(Lora.model_validate({"path": path, "expert": LEVELS[name]}), found, has_experts=True)
    else:
        found.downloads.append(lora.file)
        expert = found.experts[name]
        found.experts[name] = replace(expert, weights=catalogue.with_lora_stand_ins(expert.weights, lora))
