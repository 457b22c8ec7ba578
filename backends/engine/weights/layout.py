"""A block's tensors laid end to end, so that the block moves as one run of bytes."""

from backends.engine.weights.stored import StoredTensor, Weights

ALIGNMENT = 256  # Matrix kernels are fastest on aligned operands.


class Layout:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.offsets: dict[StoredTensor, int] = {}
        self.nbytes = 0
        for weight in weights.values():
            for tensor in weight.tensors():
                if tensor not in self.offsets:
                    self.offsets[tensor] = self.nbytes
                    self.nbytes += _padded(tensor)


def held_bytes(weights: Weights) -> int:
    """The size of a `Layout` of these weights, which may be placeholders."""
    return sum(_padded(tensor) for weight in weights.values() for tensor in weight.tensors())


def _padded(tensor: StoredTensor) -> int:
    return tensor.held_bytes + -tensor.held_bytes % ALIGNMENT
