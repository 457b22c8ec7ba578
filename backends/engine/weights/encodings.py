"""Joins a quantized weight with the companion tensors that decode it."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from backends.engine.weights.safetensors_file import MAX_DIMENSIONS
from backends.engine.weights.stored import FLOAT_TYPES, FP8_TYPES, NF4, ScaleBlocks, StoredTensor, Weight
from backends.errors import BadInput

FP8_MARKER = "scaled_fp8"
WEIGHT_SCALES = (".scale_weight", ".weight_scale", ".weight_scale_inv", ".weight._scale", ".weight_quantizer._scale")
"""ComfyUI's old and new, transformers', quanto's and ModelOpt's. The data is multiplied by each, `_inv` too."""
ACTIVATION_SCALES = re.compile(r"\.(scale_input|(input|output)_scale|(input|output)_quantizer\._(scale|amax))$")
"""Only a matmul in 8 bits would need them."""
CALIBRATION = ".weight_quantizer._amax"
"""What ModelOpt worked its scale out from."""
QUANTO_DATA = ".weight._data"
COMFY_FORMATS = (
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fn_rowwise",
    "float8_e4m3fn_blockwise",
    "int8_tensorwise",
    "int8_blockwise",
)
ROTATIONS = (4, 16, 64, 256, 1024)
BNB_STATE = ".quant_state.bitsandbytes__"
MAX_STATE_BYTES = 1 << 16

_PART = re.compile(r"(model\.diffusion_model\.|text_encoders\.|vae\.)?")
_SCALE_WORD = re.compile(r"(?<![a-z])(w?scales?|amax|absmax|zero_?points?|q?zeros|scb)(?![a-z])", re.IGNORECASE)


def is_scale_name(name: str) -> bool:
    """Whether a tensor is named like something that dequantizes another."""
    return bool(_SCALE_WORD.search(name)) and not name.endswith(("logit_scale", "scale_shift_table"))


def gather_weights(path: Path, tensors: dict[str, StoredTensor], metadata: dict[str, Any]) -> dict[str, Weight]:
    """Every weight by name. Scales and markers are folded in and do not appear themselves."""
    left = {_without_quanto_suffix(path, name): tensor for name, tensor in tensors.items()}
    weights = {}
    try:
        rotations = _announced_layers(path, left, metadata)
        for state in [name for name in left if BNB_STATE in name]:
            name = state.partition(BNB_STATE)[0]
            weights[name] = _nf4_weight(path, name, _json_in(left.pop(state)), left)
    except KeyError as error:
        raise BadInput(f"{path} is incomplete: it lacks {error.args[0]}. Download it again.") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BadInput(f"{path} has damaged quantization records ({error}). Download it again.") from error

    _refuse_unknown_scales(path, left)
    # Each network of an all-in-one file is stored in its own way.
    scaled_parts = {_part_of(name) for name in left if name.endswith((FP8_MARKER, *WEIGHT_SCALES))}
    for name, tensor in left.items():
        if name.endswith((FP8_MARKER, CALIBRATION, *WEIGHT_SCALES)) or ACTIVATION_SCALES.search(name):
            continue
        layer = name.removesuffix(".weight")
        rotation = rotations.get(layer, rotations.get(layer.removeprefix(_part_of(layer))))
        scales = [left[layer + end] for end in WEIGHT_SCALES if layer + end in left]
        is_8_bit = tensor.type in (*FP8_TYPES, "I8")
        if len(scales) > 1:
            raise _unknown_format(path, f"two scales on {layer}")
        if is_8_bit and not scales and layer + CALIBRATION in left:
            raise _unknown_format(path, f"{layer + CALIBRATION} with no scale")
        needs_scale = is_8_bit and len(tensor.shape) == 2 and (rotation is not None or _part_of(name) in scaled_parts)
        if needs_scale and not scales:
            raise BadInput(f"{path} is incomplete: it lacks the scale of {name}. Download it again.")
        if tensor.type == "I8" and scales and rotation is None and any(rotations.values()):
            raise _unknown_format(path, f"some layers are rotated, and nothing says whether {layer} is")
        if scales:
            weights[name] = _scaled_weight(path, layer, tensor, scales[0], rotation or 0)
        else:
            weights[name] = Weight(tensor.shape, tensor)
    return weights


def _part_of(name: str) -> str:
    match = _PART.match(name)
    return match[0] if match else ""


def _without_quanto_suffix(path: Path, name: str) -> str:
    if f"{QUANTO_DATA}." in name:
        raise _unknown_format(path, "quanto's 4-bit or 2-bit weights")
    return name.removesuffix("._data") if name.endswith(QUANTO_DATA) else name


def _refuse_unknown_scales(path: Path, tensors: dict[str, StoredTensor]) -> None:
    """Anything that is named like a scale and belongs to a matrix must be one that we apply, or know to be unused."""
    for name in filter(is_scale_name, tensors):
        if name.endswith((CALIBRATION, *WEIGHT_SCALES)) or ACTIVATION_SCALES.search(name):
            continue
        for depth in (1, 2):
            owner = tensors.get(name.rsplit(".", depth)[0] + ".weight")
            if owner and len(owner.shape) == 2 and not name.endswith((".weight", ".bias")):
                is_nvfp4 = owner.type == "U8" and name.endswith(".weight_scale_2")
                raise _unknown_format(path, f"nvfp4, going by {name[:200]}" if is_nvfp4 else name[:200])


def _scaled_weight(path: Path, layer: str, data: StoredTensor, scale: StoredTensor, rotation: int) -> Weight:
    # Some converters leave a scale beside a layer that they kept in 16 bits; ComfyUI applies it.
    if scale.type not in FLOAT_TYPES or data.type not in (*FP8_TYPES, "I8", *FLOAT_TYPES):
        raise _unknown_format(path, f"{layer} is {data.type} with {scale.type} scales")
    is_per_row = scale.count == math.prod(data.shape[:1]) and scale.shape[:1] == data.shape[:1]
    if scale.count == 1 or is_per_row:
        if rotation and (len(data.shape) != 2 or data.shape[1] % rotation):
            raise _unknown_format(path, f"{layer} is rotated in groups of {rotation}, which do not divide its rows")
        return Weight(data.shape, data, scale, rotation=rotation)
    if len(data.shape) == len(scale.shape) == 2 and not rotation:
        rows = _block_size(data.shape[0], scale.shape[0])
        columns = _block_size(data.shape[1], scale.shape[1])
        if rows and columns:
            return Weight(data.shape, data, scale, scale_blocks=ScaleBlocks(rows, columns))
    raise _unknown_format(path, f"block scales of shape {list(scale.shape)} on {layer}")


def _block_size(length: int, blocks: int) -> int | None:
    """The power of two that cuts `length` into so many blocks, of which the last may be short."""
    sizes = (1 << power for power in range(length.bit_length() + 1))
    return next((size for size in sizes if -(-length // size) == blocks), None)


def _unknown_format(path: Path, what: str) -> BadInput:
    return BadInput(
        f"{path} is quantized in a way that Shoehorn cannot read ({what}). "
        "Use a 16-bit, FP8, int8, NF4 or GGUF edition of the model."
    )


def _json_in(tensor: StoredTensor) -> Any:
    if tensor.file_bytes > MAX_STATE_BYTES:
        raise ValueError("a record is too long")
    return json.loads(tensor.read_bytes())


def _announced_layers(path: Path, left: dict[str, StoredTensor], metadata: dict[str, Any]) -> dict[str, int]:
    """The layers that ComfyUI's records call quantized, each with its rotation or 0. Refuses other formats."""
    records = dict(json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {}))
    for name in [name for name in left if name.endswith(".comfy_quant")]:
        records[name.removesuffix(".comfy_quant")] = _json_in(left.pop(name))
    rotations = {}
    for layer, record in records.items():
        settings = {"format": record} if isinstance(record, str) else record.get("params", {}) | record
        rotation = settings.get("convrot_groupsize", 256) if settings.get("convrot") else 0
        if settings.get("format") not in COMFY_FORMATS or rotation not in (0, *ROTATIONS):
            raise _unknown_format(path, f"{layer}: {json.dumps(record)[:200]}")
        rotations[layer] = int(rotation)
    return rotations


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
    data = replace(packed, type="U8", shape=(packed.file_bytes,))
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
