"""Reads a LoRA file in any dialect and attaches its updates to a model's weights."""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from backends.engine.weights.reader import open_weights
from backends.engine.weights.stored import Delta, LowRank, Weight, Weights
from backends.errors import BadInput

FindWeight = Callable[[str, str], str | None]
"""From a module's name in the file and "weight", "bias" or "modulation" to the model's name for it."""

_PREFIX = re.compile(r"^(?:(?:base_model|model|diffusion_model|transformer|pipe|dit|unet)\.|lora_unet_+)+")
_KEY = re.compile(
    r"(?P<module>.+?)\.(?:"
    r"(?P<down>lora_A|lora_down|lora\.down)(?:\.\w+)?\.weight|(?P<up>lora_B|lora_up|lora\.up)(?:\.\w+)?\.weight"
    r"|(?P<alpha>alpha)|(?P<weight>diff)|(?P<bias>diff_b)|(?P<modulation>diff_m))"
)
_NUMBER_CODES = {"F64": "d", "F32": "f", "F16": "e", "I64": "q", "I32": "i", "I16": "h", "I8": "b", "U8": "B"}


def apply_lora(weights: Weights, path: Path, strength: float, find: FindWeight) -> tuple[dict[str, Weight], list[str]]:
    """The weights with the LoRA's updates attached, and the file's keys that matched nothing."""
    source = open_weights(path).weights
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in source:
        if match := _KEY.fullmatch(_PREFIX.sub("", key)):
            modules[match["module"]].setdefault(str(match.lastgroup), key)

    patched = dict(weights)
    used: set[str] = set()
    misfits: list[str] = []
    for module, keys in modules.items():
        for part in ("weight", "bias", "modulation"):
            name = find(module, part)
            if name is None or name not in patched:
                continue
            if part in keys:
                difference = source[keys[part]]
                if _squeezed(difference) == _squeezed(patched[name]) and difference.is_readable:
                    deltas = (*patched[name].deltas, Delta(difference.held_as("F32"), strength))
                    patched[name] = replace(patched[name], deltas=deltas)
                    used.add(keys[part])
                else:
                    misfits.append(keys[part])
            if part == "weight" and "down" in keys and "up" in keys:
                down, up = source[keys["down"]], source[keys["up"]]
                if not _pair_fits(down, up, patched[name]):
                    misfits.append(keys["down"])
                    continue
                rank = down.shape[0]
                alpha = _number(path, keys["alpha"], source[keys["alpha"]]) if "alpha" in keys else rank
                low_ranks = (*patched[name].low_ranks, LowRank(down, up, strength * alpha / rank))
                patched[name] = replace(patched[name], low_ranks=low_ranks)
                used.update(keys[role] for role in ("down", "up", "alpha") if role in keys)

    # A text-to-video LoRA on an image-to-video model misfits in the input layer alone, and is still of use.
    if len(misfits) > len(used) // 2 or not used:
        why = f"{misfits[0]} has another size" if misfits else "none of its keys names a layer of the model"
        raise BadInput(f"{path} is not a LoRA for this model: {why}. Use a LoRA made for it.")
    return patched, [key for key in source if key not in used]


def _squeezed(weight: Weight) -> list[int]:
    return [side for side in weight.shape if side != 1]


def _pair_fits(down: Weight, up: Weight, weight: Weight) -> bool:
    if min(len(down.shape), len(up.shape), len(weight.shape)) < 2 or not (down.is_readable and up.is_readable):
        return False
    rank, rows = down.shape[0], weight.shape[0]
    fits_up = up.shape[:2] == (rows, rank) and up.count == rows * rank
    return rank > 0 and fits_up and down.count == rank * (weight.count // rows)


def _number(path: Path, key: str, weight: Weight) -> float:
    number = math.nan
    if weight.count == 1 and weight.data.type == "BF16":
        [number] = struct.unpack("<f", b"\0\0" + weight.data.read_bytes())
    elif weight.count == 1 and weight.data.type in _NUMBER_CODES:
        [number] = struct.unpack("<" + _NUMBER_CODES[weight.data.type], weight.data.read_bytes())
    if not math.isfinite(number):
        raise BadInput(f"{path} is damaged: {key} is not one number. Download it again.")
    return float(number)
