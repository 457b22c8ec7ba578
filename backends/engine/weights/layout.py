"""A block's tensors laid end to end, so that the block moves as one run of bytes."""

from dataclasses import dataclass

from backends.engine.weights.stored import StoredTensor, Weights

ALIGNMENT = 256  # Matrix kernels are fastest on aligned operands.


@dataclass
class Cast:
    """A run of bytes that arrives in the file's type, for the device to convert."""

    start: int
    stop: int
    type: str
    held_type: str


class Layout:
    """Where each stored tensor of some weights lies in their buffer."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.offsets: dict[StoredTensor, int] = {}
        self.casts: list[Cast] = []
        self.nbytes = 0
        for weight in weights.values():
            for tensor in weight.tensors():
                if tensor not in self.offsets:
                    self._append(tensor)

    def _append(self, tensor: StoredTensor) -> None:
        start = self.nbytes
        self.offsets[tensor] = start
        self.nbytes += _padded(tensor)
        if tensor.held_type == tensor.type or tensor.is_cast_on_host:
            return
        if self.casts and (self.casts[-1].stop, self.casts[-1].type) == (start, tensor.type):
            self.casts[-1].stop = self.nbytes  # Neighbours share one launch.
        else:
            self.casts.append(Cast(start, self.nbytes, tensor.type, tensor.held_type))


def held_bytes(weights: Weights) -> int:
    """The size of a `Layout` of these weights, which may be placeholders."""
    return sum(_padded(tensor) for weight in weights.values() for tensor in weight.tensors())


def _padded(tensor: StoredTensor) -> int:
    return tensor.held_bytes + -tensor.held_bytes % ALIGNMENT
