"""What reading some weights, and expanding them for use, costs."""

from collections.abc import Iterable
from pathlib import Path

from backends.engine.planning.demand import Source
from backends.engine.planning.work import Work
from backends.engine.weights.stored import Delta, Weight, Weights

FUSED_BYTES_PER_VALUE = 4
PLAIN_BYTES_PER_VALUE = {"int8": 19, "fp8": 19, "nf4": 25}
PLAIN_GGML_BYTES_PER_VALUE = 60
ROTATION_BYTES_PER_VALUE = 4
KRONECKER_BYTES_PER_VALUE = 12
MERGE_BYTES_PER_VALUE = 24
DORA_BYTES_PER_VALUE = 24
"""These are counted from the operations' reads and writes."""


def source_of(*parts: Weights) -> Source:
    """How much has to be read, and from which files."""
    tensors = [tensor for weights in parts for weight in weights.values() for tensor in weight.tensors()]
    cast_bytes = sum(tensor.file_bytes for tensor in tensors if tensor.is_cast_on_host)
    paths = frozenset(tensor.path for tensor in tensors) - {Path()}
    return Source(sum(tensor.file_bytes for tensor in tensors), cast_bytes, paths)


def expansion_work(weights: Iterable[Weight]) -> Work:
    """Dequantizing each weight once, and merging its deltas."""
    fused = 0
    plain = 0
    launches = 0
    further = Work()
    for weight in weights:
        if packing := weight.packing:
            plain_bytes = PLAIN_BYTES_PER_VALUE.get(packing, PLAIN_GGML_BYTES_PER_VALUE)
            fused += (plain_bytes if weight.scale_blocks else FUSED_BYTES_PER_VALUE) * weight.count
            plain += plain_bytes * weight.count
            launches += 4
        launches += 8 * len(weight.low_ranks)
        if weight.rotation:
            traffic = ROTATION_BYTES_PER_VALUE * weight.count
            flops = 2 * weight.rotation * weight.count
            further += Work(products=flops, traffic=traffic, plain_traffic=traffic, launches=8)
        for delta in weight.deltas:
            further += _merge_work(delta, weight.count)
    return Work(traffic=fused, plain_traffic=plain, launches=launches) + further


def _merge_work(delta: Delta, count: int) -> Work:
    bytes_per_value = KRONECKER_BYTES_PER_VALUE if delta.is_kronecker else MERGE_BYTES_PER_VALUE * len(delta.factors)
    traffic = count * (bytes_per_value + (DORA_BYTES_PER_VALUE if delta.magnitude else 0))
    ranks = 0 if delta.is_kronecker else sum(factor[1].shape[0] for factor in delta.factors if len(factor) == 2)
    return Work(float32=2 * ranks * count, traffic=traffic, plain_traffic=traffic, launches=8)


def merging_bytes(weights: Iterable[Weight]) -> int:
    """The device memory that passes while deltas are merged in float32, one weight at a time."""
    return max((8 * weight.count for weight in weights if weight.deltas), default=0)


def low_rank_work(weights: Iterable[Weight], tokens: int, size: int) -> Work:
    """A LoRA's two thin matmuls, which read the input again and leave an output for the main matmul to add to."""
    updated = [weight for weight in weights if weight.low_ranks]
    values = sum(update.down.count + update.up.count for weight in updated for update in weight.low_ranks)
    traffic = size * tokens * sum(3 * weight.shape[0] + weight.count // weight.shape[0] for weight in updated)
    return Work(products=2 * tokens * values, traffic=traffic, plain_traffic=traffic)
