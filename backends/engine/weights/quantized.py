"""What the engine's own quantized weights look like, known before they are made."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from backends.engine.planning.demand import PhaseDemand, Setup
from backends.engine.planning.work import Work
from backends.engine.weights.costs import source_of
from backends.engine.weights.layout import held_bytes
from backends.engine.weights.safetensors_file import read_safetensors
from backends.engine.weights.stored import NF4, Shape, StoredTensor, Weight, Weights, changed_file, paths_of
from backends.errors import BadInput
from backends.files import digest, fingerprint

FORMAT_VERSION = 1
NF4_BLOCK = 64
METHODS = ("fp8", "int8", "nf4")
SLICE_VALUES = 1 << 21
"""Quantized at a time."""
LAUNCHES_PER_SLICE = 120
"""The time of that many, with the waits for one thread's reading and for the card."""


def quantizable(weights: Weights) -> dict[str, Weight]:
    """The plain matrices. What a file already holds quantized runs as it is."""
    matrices = {name: weight for name, weight in weights.items() if len(weight.shape) == 2 and not weight.packing}
    return {name: weight for name, weight in matrices.items() if weight.count % NF4_BLOCK == 0}


def cached_parts(shape: Shape, method: str) -> dict[str, tuple[str, Shape]]:
    """The tensors that stand for one weight in the cache file, in the order they are written."""
    rows, columns = shape
    if method == "nf4":
        count = rows * columns
        return {"absmax": ("F32", (count // NF4_BLOCK,)), "codebook": ("F32", (16,)), "data": ("U8", (count // 2,))}
    return {"scale": ("F32", (rows,)), "data": ("F8_E4M3" if method == "fp8" else "I8", shape)}


def cache_path(cache: Path, weights: Weights, method: str) -> Path:
    """Where the quantized copy lies. It is named after the files as they were when the job read their headers."""
    chosen = quantizable(weights)
    for tensor in {weight.data.path: weight.data for weight in chosen.values()}.values():
        if not tensor.path.exists():
            raise changed_file(tensor.path)
        tensor.require_unchanged(tensor.path.stat())
    key = digest(FORMAT_VERSION, fingerprint(weight.data.path for weight in chosen.values()), sorted(chosen))
    return cache / "quantized" / f"{method}-{key}.safetensors"


def is_cached(weights: Weights, method: str, cache: Path) -> bool:
    """Whether a whole quantized copy is there. Also true where there is nothing to quantize."""
    try:
        read_quantized(weights, method, cache)
    except (FileNotFoundError, BadInput, KeyError):
        return False
    return True


def read_quantized(weights: Weights, method: str, cache: Path) -> dict[str, Weight]:
    """The weights with the cached copy's tensors in place of the plain matrices."""
    if method not in METHODS or not quantizable(weights):
        return dict(weights)
    stored, _ = read_safetensors(cache_path(cache, weights, method))
    return _substitute(weights, method, lambda name, *_: stored[name])


def as_if_quantized(weights: Weights, method: str) -> dict[str, Weight]:
    """Placeholders of the sizes that quantizing will give."""
    if method not in METHODS:
        return dict(weights)
    return _substitute(weights, method, lambda _, type_name, shape: StoredTensor(Path(), 0, type_name, shape))


def _substitute(weights: Weights, method: str, find: Callable[[str, str, Shape], StoredTensor]) -> dict[str, Weight]:
    """LoRA updates stay attached, so one cached copy serves every choice of LoRAs."""
    result = dict(weights)
    for name, weight in quantizable(weights).items():
        parts = {part: find(f"{name}:{part}", *spec) for part, spec in cached_parts(weight.shape, method).items()}
        nf4 = NF4(parts["codebook"], parts["absmax"], NF4_BLOCK) if method == "nf4" else None
        result[name] = replace(weight, data=parts["data"], scale=parts.get("scale"), nf4=nf4)
    return result


def quantizing_estimate(weights: Weights, method: str) -> PhaseDemand:
    """The resources of the phase that writes the quantized copy."""
    largest = max(weight.count for weight in weights.values())
    written = held_bytes(as_if_quantized(weights, method))
    slices = sum(-(-weight.count // SLICE_VALUES) for weight in weights.values())
    work = Work(spilled=written, written=written, launches=LAUNCHES_PER_SLICE * slices)
    setup = Setup(vram_bytes=24 * min(largest, SLICE_VALUES), ram_bytes=largest, work=work)
    return PhaseDemand("quantize", (setup,), source=source_of(weights))


def still_to_quantize(parts: Mapping[str, Weights], method: str, cache: Path) -> dict[str, Weight]:
    """The weights of the parts that are not in the cache, or not even downloaded."""
    pending: dict[str, Weight] = {}
    if method not in METHODS:
        return pending
    for part, weights in parts.items():
        if not paths_of(weights) or not is_cached(weights, method, cache):
            pending |= {f"{part}.{name}": weight for name, weight in quantizable(weights).items()}
    return pending


def lossy_parts(parts: Mapping[str, Weights]) -> list[str]:
    """A phrase for each part that holds quantized weights, with their encodings."""
    packings = {
        name: Counter(filter(None, (weight.packing for weight in part.values()))) for name, part in parts.items()
    }
    return [
        f"{name} weights in {' and '.join(packing for packing, _ in counts.most_common())}"
        for name, counts in packings.items()
        if counts
    ]
