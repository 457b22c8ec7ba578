"""What reading some weights, and expanding them for use, costs."""

from collections.abc import Iterable
from pathlib import Path

from backends.engine.planning.demand import Source
from backends.engine.planning.work import Work
from backends.engine.weights.stored import Weight, Weights

FUSED_BYTES_PER_VALUE = 4
PLAIN_BYTES_PER_VALUE = {"int8": 19, "fp8": 19, "nf4": 25}
PLAIN_GGML_BYTES_PER_VALUE = 60


def source_of(*parts: Weights) -> Source:
    tensors = [tensor for weights in parts for weight in weights.values() for tensor in weight.tensors()]
    cast_bytes = sum(tensor.file_bytes for tensor in tensors if tensor.is_cast_on_host)
    paths = frozenset(tensor.path for tensor in tensors) - {Path()}
    return Source(sum(tensor.file_bytes for tensor in tensors), cast_bytes, paths)


def expansion_work(weights: Iterable[Weight]) -> Work:
    fused = plain = launches = 0
    for weight in weights:
        if packing := weight.packing:
            fused += FUSED_BYTES_PER_VALUE * weight.count
            plain += PLAIN_BYTES_PER_VALUE.get(packing, PLAIN_GGML_BYTES_PER_VALUE) * weight.count
            launches += 4
        launches += 8 * len(weight.low_ranks)
    return Work(traffic=fused, plain_traffic=plain, launches=launches)


def low_rank_work(weights: Iterable[Weight], tokens: int, size: int) -> Work:
    """A LoRA's two thin products, which read the input again and leave an output for the main product to add to."""
    updated = [weight for weight in weights if weight.low_ranks]
    values = sum(update.down.count + update.up.count for weight in updated for update in weight.low_ranks)
    traffic = size * tokens * sum(3 * weight.shape[0] + weight.count // weight.shape[0] for weight in updated)
    return Work(products=2 * tokens * values, traffic=traffic, plain_traffic=traffic)
