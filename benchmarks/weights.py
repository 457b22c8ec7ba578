"""Full-size random weights, made on the GPU and written in the published formats."""

import itertools
import math
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from backends.adapters.wan import catalogue
from backends.adapters.wan.config import TextConfig
from backends.adapters.wan.variants import Variant
from backends.engine.weights.host import TORCH_TYPES
from backends.engine.weights.safetensors_file import safetensors_header
from backends.engine.weights.stored import Shape, bytes_of
from tests.support import ggml, spellings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _generator(name: str, seed: int) -> torch.Generator:
    return torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()) + seed)


def random_weight(name: str, shape: Shape, seed: int = 0) -> torch.Tensor:
    """The same bfloat16 values for the same name, so a peer can make them without reading a file."""
    noise = torch.randn(shape, generator=_generator(name, seed), device=DEVICE)
    if "norm" in name and not name.endswith("bias"):
        return (1 + 0.1 * noise).bfloat16()
    is_vector = len(shape) == 1 or "table" in name
    return noise.mul_(0.1 if is_vector else math.prod(shape[1:]) ** -0.5).bfloat16()


def write_safetensors(
    path: Path, shapes: Mapping[str, Shape], spell: Callable[[str], str], seed: int = 0, type_name: str = "BF16"
) -> Path:
    header = safetensors_header({spell(name): (type_name, shape) for name, shape in shapes.items()}, {})
    path.write_bytes(header)

    def write(name: str, start: int) -> None:
        values = random_weight(name, shapes[name], seed).to(TORCH_TYPES[type_name])
        with path.open("r+b") as file:
            file.seek(start)
            file.write(values.flatten().view(torch.uint8).cpu().numpy().data)

    sizes = (bytes_of(type_name, math.prod(shape)) for shape in shapes.values())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, shapes, itertools.accumulate(sizes, initial=len(header))))
    return path


def write_transformer(path: Path, variant: Variant, seed: int = 0, type_name: str = "BF16") -> Path:
    """Safetensors, or Q4_K_M if the path ends in .gguf."""
    shapes = variant.transformer.shapes()
    if path.suffix != ".gguf":
        return write_safetensors(path, shapes, spellings.original_transformer, seed, type_name)
    tensors: dict[str, Any] = {}
    tensor: Any
    for name, weight in catalogue.stand_ins(shapes, "Q4_K").items():
        if weight.packing:
            tensor = ggml.random_blocks(weight.packing, weight.shape, _generator(name, seed)), weight.packing
        else:
            dtype = torch.float32 if name == "patch_embedding.weight" else torch.float16
            tensor = random_weight(name, weight.shape, seed).to(dtype).cpu().numpy()
        tensors[spellings.original_transformer(name)] = tensor
    ggml.write_gguf(path, tensors)
    return path


def write_text_encoder(path: Path) -> Path:
    """UMT5-XXL as Q4_K_M, with a vocabulary of the real length inside."""
    config = TextConfig()
    tensors: dict[str, Any] = {}
    tensor: Any
    for name, shape in config.shapes().items():
        if len(shape) == 1 or "relative" in name:
            tensor = random_weight(name, shape).float().cpu().numpy()
        else:
            packing = "Q6_K" if name.endswith(("shared.weight", "wo.weight")) else "Q4_K"
            tensor = ggml.random_blocks(packing, shape, _generator(name, 0)), packing
        tensors[spellings.llama_cpp_text(name)] = tensor
    pieces = ["<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 127))]
    pieces += [f"▁w{number}" for number in range(config.vocabulary - len(pieces))]
    vocabulary = [(piece, -5.0) for piece in pieces]
    ggml.write_gguf(path, tensors, "t5encoder", lambda writer: ggml.embed_vocabulary(writer, vocabulary))
    return path


def write_vae(path: Path, variant: Variant) -> Path:
    shapes = variant.vae.encoder_shapes() | variant.vae.decoder_shapes()
    return write_safetensors(path, shapes, lambda name: spellings.original_vae(name, variant.vae.has_shortcuts))


def write_lightning_lora(path: Path, variant: Variant) -> Path:
    """As the published pair: rank 64, float32, on every linear layer of every block."""
    from safetensors.torch import save_file

    tensors = {}
    rank = catalogue.LIGHTNING_RANK
    for name, shape in variant.transformer.shapes().items():
        if name.startswith("blocks.") and len(shape) == 2:
            module = "diffusion_model." + spellings.original_transformer(name).removesuffix(".weight")
            tensors[f"{module}.lora_down.weight"] = random_weight(f"{name}.down", (rank, shape[1])).float().cpu()
            tensors[f"{module}.lora_up.weight"] = random_weight(f"{name}.up", (shape[0], rank)).float().cpu()
            tensors[f"{module}.alpha"] = torch.tensor(8)
    save_file(tensors, path)
    return path
