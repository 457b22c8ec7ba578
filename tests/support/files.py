"""Tiny models rewritten as the single files that people download, each with its true values beside it."""

import itertools
import json
import math
import sys

import safetensors.torch
import torch
from safetensors.torch import save_file

from backends.engine.weights.safetensors_file import safetensors_header
from backends.engine.weights.stored import bytes_of
from tests.support import ggml


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, path, metadata)
    return str(path)


def load(path):
    """Without mapping the file, which Windows could then not replace."""
    return safetensors.torch.load(path.read_bytes())


def state_of(module):
    return {name: tensor for name, tensor in module.state_dict().items() if "embed_tokens" not in name}


def load_into(module, values, spell):
    """Gives a stock module the values of a file whose names are `spell`ed."""
    with torch.no_grad():
        for name, tensor in state_of(module).items():
            tensor.copy_(values[spell(name)].view_as(tensor))


def is_linear(name, tensor):
    return tensor.ndim == 2 and not any(part in name for part in ("shared", "token_emb", "rel", "pos_embedding"))


def json_tensor(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def as_16_bit(tensors, dtype=torch.float16):
    stored = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    return stored, stored


def as_fp8(tensors, spelling="scale_weight", dtype=torch.float8_e4m3fn, input_scales=True):
    stored, values = {}, {}
    for name, tensor in tensors.items():
        stored[name] = values[name] = tensor.half()
        if not is_linear(name, tensor):
            continue
        layer, scale = name.removesuffix(".weight"), tensor.abs().max() / 400 if spelling else torch.tensor(1.0)
        stored[name] = (tensor / scale).to(dtype)
        values[name] = stored[name].float() * scale
        if spelling:
            stored[f"{layer}.{spelling}"] = scale
        if spelling and input_scales:
            stored[f"{layer}.{'scale_input' if spelling == 'scale_weight' else 'input_scale'}"] = torch.tensor(3.0)
        if spelling == "weight_scale":
            stored[f"{layer}.comfy_quant"] = json_tensor({"format": str(dtype).removeprefix("torch.")})
    if spelling == "scale_weight":
        stored["scaled_fp8"] = torch.zeros(0, dtype=dtype)
    return stored, values


def as_nf4(tensors, nested=True, kind="nf4"):
    """Packed and expanded by bitsandbytes itself."""
    import bitsandbytes.functional as bnb

    stored, values = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if is_linear(name, tensor):
            stored[name], state = bnb.quantize_4bit(tensor, blocksize=64, quant_type=kind, compress_statistics=nested)
            stored |= {f"{name}.{key}": part for key, part in state.as_dict(packed=True).items()}
            values[name] = bnb.dequantize_4bit(stored[name], state)
    return stored, values


def convrot_matrix(size, device):
    """The regular Hadamard matrix, from its entries' closed form: a sign flips for each base-4 digit that sums to 3."""
    indices = torch.arange(size, device=device)
    flips = sum(
        (indices[:, None] >> shift & 3) + (indices >> shift & 3) == 3 for shift in range(0, size.bit_length(), 2)
    )
    return (1 - 2 * (flips % 2)) / size**0.5


def encode_convrot(weight, group=256):
    """A layer's tensors by the endings of their names, and the values that they stand for."""
    rotation = convrot_matrix(group, weight.device)
    rotated = (weight.float().view(-1, group) @ rotation).view(weight.shape)
    scale = rotated.abs().amax(dim=1, keepdim=True) / 127
    codes = (rotated / scale).round().to(torch.int8)
    record = json_tensor({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group})
    values = ((codes * scale).view(-1, group) @ rotation).view(weight.shape)
    return {"weight": codes, "weight_scale": scale, "comfy_quant": record}, values


def encode_quanto(weight):
    scale = weight.abs().amax(dim=1, keepdim=True) / 127
    codes = (weight / scale).round().to(torch.int8)
    unused = {"input_scale": torch.tensor(1.0), "output_scale": torch.tensor(1.0)}
    return {"weight._data": codes, "weight._scale": scale} | unused, codes * scale


def encode_block_fp8(weight, block=128):
    scale = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = torch.kron(scale, torch.ones(block, block))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scale}, codes.float() * spread


def encoded(tensors, *encoders, multiple=256):
    """The linear layers in each of the encodings in turn."""
    stored = {}
    values = dict(tensors)
    turns = itertools.cycle(encoders)
    for name, tensor in tensors.items():
        if name.endswith(".weight") and is_linear(name, tensor) and tensor.shape[1] % multiple == 0:
            parts, values[name] = next(turns)(tensor)
            stored |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
        else:
            stored[name] = tensor
    return stored, values


def write_header_only(path, shapes, type_name="F16", metadata=None):
    """A file of its full length that takes no room. Its first tensor starts with its name, to differ from others."""
    path.parent.mkdir(parents=True, exist_ok=True)
    header = safetensors_header({name: (type_name, shape) for name, shape in shapes.items()}, metadata or {})
    length = len(header) + sum(bytes_of(type_name, math.prod(shape)) for shape in shapes.values())
    with path.open("wb") as file:
        if sys.platform == "win32":
            _mark_sparse(file)
        file.write(header + path.name.encode()[: length - len(header) - 1])
        file.seek(length - 1)
        file.write(b"\0")
    return path


def _mark_sparse(file):
    """NTFS would otherwise write every zero."""
    import ctypes
    import msvcrt

    set_sparse = 0x900C4
    handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
    returned = ctypes.byref(ctypes.c_ulong())
    assert ctypes.windll.kernel32.DeviceIoControl(handle, set_sparse, None, 0, None, 0, returned, None)


def write_quantized_gguf(path, tensors, types, small="F16", architecture="wan", describe=None, seed=0):
    """Matrices become random blocks of `types` in turn. Returns the values as the `gguf` package reads them."""
    generator, stored = torch.Generator().manual_seed(seed), {}
    for index, (name, tensor) in enumerate(sorted(tensors.items())):
        if tensor.ndim == 2 and tensor.shape[1] % 256 == 0:
            type_name = types[len([entry for entry in stored.values() if isinstance(entry, tuple)]) % len(types)]
            stored[name] = ggml.random_blocks(type_name, tensor.shape, generator), type_name
        elif small == "BF16" and index % 2:
            stored[name] = tensor.bfloat16().contiguous().view(torch.uint8).numpy(), "BF16"
        else:
            stored[name] = (tensor.half() if small == "F16" and tensor.ndim < 5 else tensor).numpy()
    path.parent.mkdir(parents=True, exist_ok=True)
    return ggml.read_with_gguf(ggml.write_gguf(path, stored, architecture, describe))
