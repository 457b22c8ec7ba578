"""Gives each LoRA's updates to the half that they are for, from m-a-p's layout or ComfyUI's."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from backends.adapters.yue2.config import ACOUSTIC_HALF, ACOUSTIC_LINEARS, FUSED, ROLES, TOKEN_HALF
from backends.adapters.yue2.request import Lora
from backends.engine.weights.lora import apply_lora, unmatched_notice
from backends.engine.weights.lora_file import LoraFile, read_lora
from backends.engine.weights.stored import Delta, Weight, Weights
from backends.errors import BadInput

COMFY_PREFIXES = {
    "text_encoders.": TOKEN_HALF,
    "diffusion_model.": ACOUSTIC_HALF,
    "model.diffusion_model.": ACOUSTIC_HALF,
}
"""Under these, both halves' layers have the token half's names."""
_OPENING = r"(?:(?:base_model|model|adapters)\.)*"
_LAYER = re.compile(_OPENING + r"layers\.(\d+)\.(.+)")
_END = re.compile(_OPENING + f"({'|'.join(map(re.escape, ACOUSTIC_LINEARS))})")


def attach_loras(weights: Weights, loras: Sequence[Lora]) -> tuple[dict[str, Weight], list[str]]:
    """The weights with every update attached, and what of the files was not used."""
    patched = dict(weights)
    notices: list[str] = []
    for index, lora in enumerate(loras):
        field = f"loras.{index}.path"
        if not lora.path.exists():
            raise BadInput(f'{lora.path} does not exist. Correct the field "{field}".', field=field)
        file = read_lora(lora.path)
        parts = parts_of(file)
        if not parts:
            raise BadInput(
                f"{lora.path} is not a LoRA for YuE2: none of its keys names one of its layers. Use one made for it.",
                field=field,
            )
        strengths = (lora.strength, lora.strength if lora.strength_2 is None else lora.strength_2)
        unused = set(file.file.weights)
        for prefix, half in parts:
            patched, left = apply_lora(patched, lora.path, strengths[half], partial(_target, prefix, half), prefix)
            unused -= {key for key in file.file.weights if key.startswith(prefix)} - set(left)
        unused -= set(_replace_ends(patched, file.file.weights, strengths[ACOUSTIC_HALF]))
        notices += file.notices
        if unused:
            notices.append(unmatched_notice(lora.path, sorted(unused)))
    return patched, notices


def parts_of(file: LoraFile) -> list[tuple[str, int]]:
    """Each half that the file updates, with the prefix of those keys. Empty if it is not for YuE2."""
    comfy = [pair for pair in COMFY_PREFIXES.items() if any(module.startswith(pair[0]) for module in file.modules)]
    return [
        (prefix, half)
        for prefix, half in comfy or [("", TOKEN_HALF), ("", ACOUSTIC_HALF)]
        if any(
            module.startswith(prefix) and _target(prefix, half, module.removeprefix(prefix), "weight")
            for module in file.modules
        )
    ]


def _target(prefix: str, half: int, module: str, part: str) -> tuple[str, ...] | None:
    """The weights of one half that a module stands for."""
    module = module.replace("-", ".")  # One trainer keeps its modules in a dictionary, whose keys take no dots.
    if end := _END.fullmatch(module):
        return (f"{end[1]}.{part}",) if half == ACOUSTIC_HALF else None
    layer = _LAYER.fullmatch(module)
    if layer is None:
        return None
    spelling = TOKEN_HALF if prefix else half
    roles: Sequence[str] = [role for role, names in ROLES.items() if names[spelling] == layer[2]]
    if spelling == TOKEN_HALF:
        roles = FUSED.get(layer[2], roles)
    return tuple(f"model.layers.{layer[1]}.{ROLES[role][half]}.{part}" for role in roles) or None


def _replace_ends(weights: dict[str, Weight], tensors: Weights, strength: float) -> Iterator[str]:
    """Some LoRAs hold the acoustic half's small outer layers whole. Yields their keys, having blended them in."""
    for key, new in tensors.items():
        module, _, part = key.rpartition(".")
        end = _END.fullmatch(module.replace("diffusion_model.", ""))
        name = f"{end[1]}.{part}" if end else ""
        if name in weights and new.shape == weights[name].shape and new.is_readable:
            old = weights[name]
            blend = Delta(((new,),), strength), Delta(((old.bare(),),), -strength)
            weights[name] = replace(old, deltas=(*old.deltas, *blend))
            yield key
