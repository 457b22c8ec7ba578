"""Which of a weight's updates a decoding step applies beside its matmul, so that the weight is read as it is held.

Merging or unrotating a weight goes over all of it several times, and a step would do that for every token.
"""

from dataclasses import replace

from backends.engine.weights.stored import Delta, Weight


def is_merged_for_each_token(weight: Weight) -> bool:
    """Whether a matrix has something that no side matmul or rotated input stands for."""
    return len(weight.shape) == 2 and bool(weight.scale_blocks or not all(map(_is_lokr, weight.deltas)))


def has_side_work(weight: Weight) -> bool:
    """Whether its matmul takes more than one kernel."""
    return bool(weight.low_ranks or weight.deltas or weight.rotation) and not is_merged_for_each_token(weight)


def main_part(weight: Weight) -> Weight:
    """What a step multiplies by, apart from its side work."""
    return replace(weight.bare(), rotation=0) if has_side_work(weight) else weight.merged()


def held_for_decoding(weight: Weight, type_name: str) -> Weight:
    """As `Weight.held_as`, with the side matmuls' factors converted too, which a step then uses as they lie."""
    if len(weight.shape) != 2 or not has_side_work(weight):
        return weight.held_as(type_name)
    low_ranks = tuple(
        replace(update, down=update.down.held_as(type_name), up=update.up.held_as(type_name))
        for update in weight.low_ranks
    )
    deltas = tuple(
        replace(delta, factors=tuple(tuple(each.held_as(type_name) for each in factor) for factor in delta.factors))
        for delta in weight.deltas
    )
    return replace(weight, data=weight.bare().held_as(type_name).data, low_ranks=low_ranks, deltas=deltas)


def _is_lokr(delta: Delta) -> bool:
    return delta.is_kronecker and delta.magnitude is None
