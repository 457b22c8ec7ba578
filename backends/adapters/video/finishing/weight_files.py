"""Opens a finishing network's file, whichever program saved it."""

from pathlib import Path

from backends.engine.weights.reader import PICKLE_SUFFIXES, open_torch_weights, open_weights
from backends.engine.weights.stored import Shape, Weight, Weights, under
from backends.errors import BadInput

WRAPPERS = ("model_state_dict.", "state_dict.", "params_ema.", "params-ema.", "params.", "module.", "flownet.", "netG.")
"""What training code puts before every name. Where a file has both, the averaged weights are the better ones."""


def open_network(path: Path, field: str) -> dict[str, Weight]:
    """Its weights under their own names. A `torch.save` file is read as data, and none of its pickle runs."""
    if not path.is_file():
        raise BadInput(f'{path} is not a file. Correct the field "{field}".', field=field)
    weights = dict((open_torch_weights(path) if _is_torch_file(path) else open_weights(path)).weights)
    for wrapper in WRAPPERS:
        weights = under(weights, wrapper) or weights
    return weights


def _is_torch_file(path: Path) -> bool:
    """By its first bytes, since these files are often renamed."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError:
        return False  # The reader names the cause.
    is_safetensors = start[8:] == b"{"
    return not is_safetensors and (start.startswith((b"PK", b"\x80")) or path.suffix.lower() in PICKLE_SUFFIXES)


def shape_of(weights: Weights, name: str) -> Shape:
    """A convolution's, or zeros if there is none of that name."""
    weight = weights.get(f"{name}.weight")
    return weight.shape if weight and len(weight.shape) == 4 else (0, 0, 0, 0)


def conv_shapes(name: str, inputs: int, outputs: int) -> dict[str, Shape]:
    """Of a 3x3 convolution."""
    return {f"{name}.weight": (outputs, inputs, 3, 3), f"{name}.bias": (outputs,)}
