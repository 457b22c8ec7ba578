"""What a device offers, as plain numbers, and how to name one."""

import re
from dataclasses import dataclass

from backends.engine.devices.ram import total_and_available_bytes
from backends.errors import BadInput
from backends.units import MIB

CONTEXT_BYTES = 384 * MIB
"""What the driver takes for a process before it allocates anything. An estimate for consumer cards."""
MARGIN_BYTES = 256 * MIB
"""Left for kernels that load later and for the desktop's swings."""
DEVICE_HELP = "cuda:0, xpu:0 or cpu"


@dataclass(frozen=True)
class Card:
    """A GPU, or the CPU in its place."""

    device: str
    name: str
    total_bytes: int
    usable_bytes: int
    """What torch could reserve now, the driver's context and a margin taken off."""
    has_bfloat16: bool = True

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def vendor(self) -> str:
        """Which of "nvidia", "intel" and "cpu" it is."""
        return {"cuda": "nvidia", "xpu": "intel", "cpu": "cpu"}[self.device.partition(":")[0]]


def cpu_card() -> Card:
    """The CPU as a card, with RAM for its memory."""
    return Card("cpu", "CPU", *total_and_available_bytes())


def parse_device(text: str) -> tuple[str, int]:
    """The kind and index in a name such as "cuda:1"."""
    match = re.fullmatch(r"(cuda|xpu)(?::(\d{1,2}))?|cpu", text.strip().lower())
    if not match:
        raise BadInput(f"--device {text!r} is not a device. Use {DEVICE_HELP}.")
    return match[1] or "cpu", int(match[2] or 0)
