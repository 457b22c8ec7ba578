"""Full-size finishing networks with random weights."""

import math
from pathlib import Path

import torch
from safetensors.torch import save_file

from backends.adapters.video.finishing.rife_config import RifeConfig
from backends.adapters.video.finishing.upscaler_config import RrdbConfig
from backends.engine.weights.stored import Shape


def random_networks(folder: Path, is_tiny: bool = False) -> dict[str, str]:
    """Writes RIFE 4.26 and RealESRGAN_x4plus, and returns the fields of `finish` that name them."""
    rife = RifeConfig(block_channels=(16, 16, 16, 16, 16)) if is_tiny else RifeConfig()
    upscaler = RrdbConfig(channels=32, blocks=1) if is_tiny else RrdbConfig()
    folder.mkdir(parents=True, exist_ok=True)
    fields = {}
    for field, shapes in (("interpolator", rife.shapes()), ("upscaler", upscaler.shapes())):
        weights = _random_weights(shapes)
        if field == "upscaler":
            weights["conv_last.bias"] += 0.5  # Pictures of mid-grey, which no clipping makes cheap to compress.
        fields[field] = str(folder / f"{field}.safetensors")
        save_file(weights, fields[field])
    return fields


def _random_weights(shapes: dict[str, Shape]) -> dict[str, torch.Tensor]:
    """Small enough that 69 residual blocks do not overflow float16."""
    generator = torch.Generator().manual_seed(0)

    def values(shape: Shape) -> torch.Tensor:
        deviation = 0.5 / math.sqrt(math.prod(shape[1:])) if len(shape) == 4 else 0.01
        return deviation * torch.randn(shape, generator=generator)

    return {name: values(shape) for name, shape in shapes.items()}
