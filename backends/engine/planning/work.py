"""Amounts of work, in the units that `Speeds` gives rates for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """What one phase asks of the machine."""

    products: float = 0
    """Floating-point operations in matmuls. The next three count them likewise."""
    attention: float = 0
    convolutions: float = 0
    float32: float = 0
    traffic: float = 0
    """Bytes of device memory that the fused kernels read and write beside that arithmetic."""
    plain_traffic: float = 0
    """The same without them."""
    launches: float = 0
    round_trips: float = 0
    """Times that the device stands still while the host reads its result and sends it something back."""
    spilled: float = 0
    """Bytes between the device and ordinary RAM."""
    host_memory: float = 0
    written: float = 0
    """Bytes to disk."""
    host_pixels: float = 0
    """Work on pictures that the card waits for, as the pixels that could be compressed in its time."""
    saved_pixels: float = 0
    """Compressed on other threads meanwhile."""
    plain_launches: float = 0
    """Further ones without the fused kernels."""

    def __add__(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(amount * times for amount in vars(self).values()))
