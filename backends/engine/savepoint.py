"""Tensors that a job keeps on disk to go on from, and cached ones that save it work."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from backends.files import replacing

FORMAT_VERSION = 1


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    data = {name: tensor.cpu().clone().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(data, {"version": str(FORMAT_VERSION)}))


def load_tensors(path: Path) -> dict[str, Tensor] | None:
    """None if there is nothing whole at `path`."""
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError):
        return None
