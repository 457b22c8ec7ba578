"""Tensors that a job keeps on disk to go on from, and cached ones that save it work."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.safetensors_file import safetensors_header
from backends.files import replacing

FORMAT_VERSION = 1


class NotSaved(OSError):
    """Carries the state that the disk would not take, so that the process can try again later."""

    def __init__(self, error: OSError, path: Path, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(error.errno, error.strerror, str(path))
        self.path = path
        self.tensors = tensors


def save_state(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """For a solver's tensors, which are on the host."""
    try:
        save_tensors(path, tensors)
    except OSError as error:
        raise NotSaved(error, path, tensors) from error


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Straight from each tensor's memory: the library's writer would copy all of them twice first."""
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))  # Keeps each one aligned.
    index = {name: (TYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in ordered.items()}
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(safetensors_header(index, {"version": str(FORMAT_VERSION)}))
        for tensor in ordered.values():
            file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def load_tensors(path: Path) -> dict[str, Tensor] | None:
    """None if there is nothing whole at `path`."""
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError):
        return None
