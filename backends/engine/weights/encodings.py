"""Joins a quantized weight with the companion tensors that decode it."""

import json
import math
from pathlib import Path
from typing import Any

from backends.engine.weights.safetensors_file import MAX_DIMENSIONS
from backends.engine.weights.stored import FLOAT_TYPES, FP8_TYPES, NF4, StoredTensor, Weight
from backends.errors import BadInput

FP8_MARKER = "scaled_fp8"
WEIGHT_SCALES = (".scale_weight", ".weight_scale")
INPUT_SCALES = (".scale_input", ".input_scale")  # Only an FP8 matrix product would need them.
COMFY_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
BNB_STATE = ".quant_state.bitsandbytes__"
MAX_STATE_BYTES = 1 << 16


def gather_weights(path: Path, tensors: dict[str, StoredTensor], metadata: dict[str, Any]) -> dict[str, Weight]:
    """Every weight by name. Scales and markers are folded in and do not appear themselves."""
    left = dict(tensors)
    weights = {}
    try:
        announced = _announced_layers(path, left, metadata)
        for state in [name for name in left if BNB_STATE in name]:
            name = state.partition(BNB_STATE)[0]
            weights[name] = _nf4_weight(path, name, _json_in(left.pop(state)), left)
    except KeyError as error:
        raise BadInput(f"{path} is incomplete: it lacks {error.args[0]}. Download it again.") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BadInput(f"{path} has damaged quantization records ({error}). Download it again.") from error

    is_scaled = any(name.endswith((FP8_MARKER, *WEIGHT_SCALES)) for name in left)
    for name, tensor in left.items():
        if name.endswith((FP8_MARKER, *WEIGHT_SCALES, *INPUT_SCALES)):
            continue
        layer = name.removesuffix(".weight")
        scale = next((left[layer + end] for end in WEIGHT_SCALES if layer + end in left), None)
        is_8_bit = tensor.type in (*FP8_TYPES, "I8")
        if scale is None and is_8_bit and len(tensor.shape) == 2 and (is_scaled or layer in announced):
            raise BadInput(f"{path} is incomplete: it lacks the scale of {name}. Download it again.")
        # Some converters leave a scale beside a layer that they kept in 16 bits; ComfyUI applies it.
        if scale and not (_fits(scale, tensor) and (is_8_bit or tensor.type in FLOAT_TYPES)):
            raise _unknown_format(path, f"block scales on {layer}")
        weights[name] = Weight(tensor.shape, tensor, scale)
    return weights


def _fits(scale: StoredTensor, data: StoredTensor) -> bool:
    per_row = scale.count == math.prod(data.shape[:1]) and scale.shape[:1] == data.shape[:1]
    return scale.type in FLOAT_TYPES and (scale.count == 1 or per_row)


def _unknown_format(path: Path, what: str) -> BadInput:
    return BadInput(
        f"{path} is quantized in a way that Shoehorn cannot read ({what}). "
        "Use a 16-bit, FP8, NF4 or GGUF edition of the model."
    )


def _json_in(tensor: StoredTensor) -> Any:
    if tensor.file_bytes > MAX_STATE_BYTES:
        raise ValueError("a record is too long")
    return json.loads(tensor.read_bytes())


def _announced_layers(path: Path, left: dict[str, StoredTensor], metadata: dict[str, Any]) -> set[str]:
    """The layers that ComfyUI's records call quantized, after refusing formats that would decode wrongly."""
    records = dict(json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {}))
    for name in [name for name in left if name.endswith(".comfy_quant")]:
        records[name.removesuffix(".comfy_quant")] = _json_in(left.pop(name))
    for layer, record in records.items():
        text = json.dumps(record)
        record = {"format": record} if isinstance(record, str) else record
        rotated = record.get("convrot") or record.get("params", {}).get("convrot")
        if record.get("format") not in COMFY_FORMATS or rotated:
            raise _unknown_format(path, f"{layer}: {text[:200]}")
    return set(records)


def _nf4_weight(path: Path, name: str, state: dict[str, Any], left: dict[str, StoredTensor]) -> Weight:
    if state["quant_type"] not in ("nf4", "fp4"):  # Both are a table of 16 values, which the file holds.
        raise _unknown_format(path, f"bitsandbytes {state['quant_type']}")
    nested = "nested_blocksize" in state
    nf4 = NF4(
        codebook=left.pop(f"{name}.quant_map"),
        absmax=left.pop(f"{name}.absmax"),
        block_size=int(state["blocksize"]),
        nested_codebook=left.pop(f"{name}.nested_quant_map") if nested else None,
        nested_absmax=left.pop(f"{name}.nested_absmax") if nested else None,
        nested_block_size=int(state.get("nested_blocksize", 256)),
        nested_offset=float(state.get("nested_offset", 0.0)),
    )
    shape = tuple(int(side) for side in state["shape"])
    if not 0 < len(shape) <= MAX_DIMENSIONS or min(shape) < 1 or not math.isfinite(nf4.nested_offset):
        raise ValueError(f"the state of {name}")
    packed = left.pop(name)
    # The codes may be stored under any type of the same total size.
    data = StoredTensor(packed.path, packed.offset, "U8", (packed.file_bytes,))
    count = math.prod(shape)
    if nf4.block_size < 16 or nf4.block_size % 16 or nf4.nested_block_size < 1:
        raise ValueError(f"the block size of {name}")
    blocks = -(-count // nf4.block_size)
    sizes = [(data.count, (count + 1) // 2), (nf4.absmax.count, blocks), (nf4.codebook.count, 16)]
    if nf4.nested_absmax and nf4.nested_codebook:
        sizes += [(nf4.nested_absmax.count, -(-blocks // nf4.nested_block_size)), (nf4.nested_codebook.count, 256)]
    if any(found != needed for found, needed in sizes) or (nf4.absmax.type == "U8") != nested:
        raise ValueError(f"the size of {name}")
    return Weight(shape, data, nf4=nf4)
