"""Attaches an adapter file's updates to any model's weights."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

from backends.engine.weights.lora_file import LoraFile, read_lora, without_prefix
from backends.engine.weights.stored import Delta, LowRank, Shape, Weight, Weights
from backends.errors import BadInput

FindWeight = Callable[[str, str], str | tuple[str, ...] | None]
"""From a module's name in the file and "weight", "bias" or "modulation" to the model's name for it.

Several names are the weights whose rows the module stacks, as a fused query, key and value projection does.
"""
Factor = tuple[Weight, ...]
SHOWN_KEYS = 4


@dataclass(frozen=True)
class _Found:
    """One update of a module, and the roles of the tensors that it is made of."""

    update: LowRank | Delta | None
    """None if it has another size than the layer."""
    roles: tuple[str, ...]


def apply_lora(
    weights: Weights, path: Path, strength: float, find: FindWeight, under: str = ""
) -> tuple[dict[str, Weight], list[str]]:
    """The weights with the file's updates attached, and its keys that matched nothing.

    Only keys that start with `under` count, for a file that holds the adapters of several networks.
    """
    shapes = tuple((name, weight.shape) for name, weight in weights.items())
    updates, left = _match(read_lora(path), shapes, strength, find, under)
    patched = dict(weights)
    for names, update in updates if strength else ():
        _attach(patched, names, update)
    return patched, list(left)


@lru_cache(maxsize=256)  # Each shot of a film, and each change of a form, applies the same LoRAs again.
def _match(
    lora: LoraFile, model: tuple[tuple[str, Shape], ...], strength: float, find: FindWeight, under: str
) -> tuple[list[tuple[tuple[str, ...], LowRank | Delta]], list[str]]:
    """Each update with the names of the weights that it is for, and the keys that are left over."""
    shapes = dict(model)
    updates = []
    used: set[str] = set()
    applied: set[str] = set()
    misfits: list[str] = []
    for module, keys in lora.modules.items():
        if not module.startswith(under):
            continue
        for part in ("weight", "bias", "modulation"):
            target = find(without_prefix(module.removeprefix(under)), part) or ()
            names = (target,) if isinstance(target, str) else target
            if not names or not all(name in shapes for name in names):
                continue
            shape = (sum(shapes[name][0] for name in names), *shapes[names[0]][1:])
            for found in _updates(lora, module, part, shape, strength):
                if found.update is None or not _can_split(found.update, len(names)):
                    misfits.append(keys[found.roles[0]])
                    continue
                updates.append((names, found.update))
                used.update(keys[role] for role in found.roles if role in keys)
                applied.add(module)

    # A text-to-video LoRA on an image-to-video model misfits in the input layer alone, and is still of use.
    if len(misfits) > len(used) // 2 or not used:
        why = f"{misfits[0]} has another size" if misfits else "none of its keys names a layer of the model"
        raise BadInput(f"{lora.file.path} is not a LoRA for this model: {why}. Use a LoRA made for it.")
    left = [key for key in lora.file.weights if key.startswith(under) and key not in used]
    lora.refuse_unknown_scales(applied, left)
    return updates, left


def unmatched_notice(path: Path, keys: Sequence[str]) -> str:
    """The warning for keys that `apply_lora` left over."""
    more = f" and {len(keys) - SHOWN_KEYS} more" if len(keys) > SHOWN_KEYS else ""
    shown = ", ".join(key[:200] for key in keys[:SHOWN_KEYS])
    return f"{path.name}: {len(keys)} keys match nothing in the model and were not applied: {shown}{more}."


def updated_shape(tensors: Mapping[str, Weight]) -> Shape | None:
    """The [rows, columns] of the layer that a module's tensors were made for."""
    if parts := _factors(tensors):
        return _product_shape(*parts[:2])
    return _matrix_shape((tensors["weight"],)) if "weight" in tensors else None


def kinds_of(lora: LoraFile) -> list[str]:
    """Such as "LoKr" or "LoRA, rank 32", the commonest first. Empty for a file that is no adapter."""
    kinds: Counter[str] = Counter()
    for module in lora.modules:
        tensors = lora.tensors(module)
        if parts := _factors(tensors):
            factors, is_kronecker, _ = parts
            kind = "LoKr" if is_kronecker else "LoHa" if len(factors) == 2 else "LoRA"
            if "magnitude" in tensors:
                kind = "DoRA" if kind == "LoRA" else f"{kind} with DoRA"
            rank = _rank([factor[1] for factor in factors if len(factor) == 2])
            kinds[f"{kind}, rank {rank}" if rank else kind] += 1
        elif "weight" in tensors:
            kinds.setdefault("differences", 0)
    return [kind for kind, _ in kinds.most_common()]


def _attach(weights: dict[str, Weight], names: Sequence[str], update: LowRank | Delta) -> None:
    start = 0
    for name in names:
        weight = weights[name]
        if isinstance(update, Delta):
            weights[name] = replace(weight, deltas=(*weight.deltas, replace(update, first_row=start)))
        else:
            own = update if len(names) == 1 else replace(update, up=update.up.rows(start, weight.shape[0]))
            weights[name] = replace(weight, low_ranks=(*weight.low_ranks, own))
        start += weight.shape[0]


def _can_split(update: LowRank | Delta, parts: int) -> bool:
    """A column's norm spans all the stacked weights."""
    return parts == 1 or not (isinstance(update, Delta) and update.has_column_magnitudes)


def _updates(lora: LoraFile, module: str, part: str, shape: Shape, strength: float) -> Iterator[_Found]:
    tensors = lora.tensors(module)
    scale = partial(lora.scale, module)
    if part in tensors:
        yield _Found(_difference(tensors[part], shape, strength), (part,))
    if part == "bias" and {"up_bias", "up", "down"} <= tensors.keys() and (rank := _rank([tensors["down"]])):
        yield _Found(_difference(tensors["up_bias"], shape, strength * scale(rank)), ("up_bias",))
    if part == "weight" and (parts := _factors(tensors)):
        factors, is_kronecker, roles = parts
        update = None
        if len(shape) > 1 and _product_shape(factors, is_kronecker) == (shape[0], math.prod(shape[1:])):
            rank = _rank([factor[1] for factor in factors if len(factor) == 2])
            delta = Delta(factors, strength, scale(rank), is_kronecker)
            update = _as_applied(delta, tensors.get("magnitude"), shape)
        yield _Found(update, (*roles, "alpha", "magnitude"))


def _difference(difference: Weight, shape: Shape, strength: float) -> Delta | None:
    sides = [side for side in difference.shape if side != 1]
    if sides != [side for side in shape if side != 1] or not difference.is_readable:
        return None
    return Delta(((replace(difference, shape=shape).held_as("F32"),),), strength)


def _factors(tensors: Mapping[str, Weight]) -> tuple[tuple[Factor, ...], bool, tuple[str, ...]] | None:
    """A module's factors as `Delta` takes them, whether their product is Kronecker's, and their roles."""
    lokr = [(name,) if name in tensors else (f"{name}_a", f"{name}_b") for name in ("lokr_w1", "lokr_w2")]
    loha = [(f"{name}_a", f"{name}_b") for name in ("hada_w1", "hada_w2")]
    kinds: tuple[Sequence[tuple[str, ...]], ...] = ([("up", "down")], lokr, loha)
    for kind in kinds:
        roles = tuple(role for factor in kind for role in factor)
        if all(role in tensors for role in roles):
            return tuple(tuple(tensors[role] for role in factor) for factor in kind), kind is lokr, roles[::-1]
    return None


def _rank(right_halves: Sequence[Weight]) -> int | None:
    """A LoKr with two whole factors has none."""
    return right_halves[-1].shape[0] if right_halves and right_halves[-1].shape else None


def _matrix_shape(factor: Factor) -> Shape | None:
    """With the dimensions past the second flattened, or None if the factor is not a matrix of numbers."""
    if not all(len(weight.shape) >= 2 and weight.count and weight.is_readable for weight in factor):
        return None
    shapes = [(weight.shape[0], weight.count // weight.shape[0]) for weight in factor]
    if len(shapes) == 2 and shapes[0][1] != shapes[1][0]:
        return None
    return shapes[0][0], shapes[-1][1]


def _product_shape(factors: Sequence[Factor], is_kronecker: bool) -> Shape | None:
    first = _matrix_shape(factors[0])
    last = _matrix_shape(factors[-1])
    if first and last and is_kronecker:
        return first[0] * last[0], first[1] * last[1]
    return first if first == last else None


def _as_applied(delta: Delta, magnitude: Weight | None, shape: Shape) -> LowRank | Delta | None:
    """A plain LoRA becomes a side matmul, and a DoRA gets its magnitudes as a column or a row."""
    if magnitude is None and len(delta.factors) == 1:
        [(up, down)] = delta.factors
        return LowRank(down, up, delta.strength * delta.scale)
    if magnitude is None:
        return delta
    if not magnitude.is_readable:
        return None
    if len(shape) == 2 and magnitude.shape == (1, shape[1]):
        return replace(delta, magnitude=magnitude)
    if magnitude.count == shape[0]:
        return replace(delta, magnitude=replace(magnitude, shape=(shape[0], 1)))
    return None
