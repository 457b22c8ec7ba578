"""The user's memory settings."""

import math
from dataclasses import dataclass

import presets
from backends.engine.devices.card import parse_device
from backends.engine.weights.quantized import METHODS
from backends.engine.weights.stored import TYPE_OF_DTYPE
from backends.errors import BadInput

OFFLOAD_MODES = ("auto", "none", "phase", "stream", "disk")
QUANTIZATIONS = ("auto", "none", *METHODS)
DTYPES = tuple(TYPE_OF_DTYPE)
MAX_BUDGET_GIB = 1 << 16


@dataclass(frozen=True)
class MemoryOptions:
    """What is left at "auto" or None is up to the preset and the planner."""

    preset: str | None = None
    offload: str = "auto"
    quantization: str = "auto"
    budget_gib: float | None = None
    ram_budget_gib: float | None = None
    device: str | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        choices = {
            "preset": (None, *presets.card_classes()),
            "offload": OFFLOAD_MODES,
            "quantization": QUANTIZATIONS,
            "dtype": (None, *DTYPES),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise BadInput(f"{name} {getattr(self, name)!r} is unknown. Use {', '.join(filter(None, allowed))}.")
        for name, value in (("budget", self.budget_gib), ("ram-budget", self.ram_budget_gib)):
            if value is not None and not (math.isfinite(value) and 0 < value <= MAX_BUDGET_GIB):
                raise BadInput(f"{name} is {value}. Give a number of GiB above 0, or leave it out.")
        if self.device is not None:
            parse_device(self.device)

    @property
    def wanted_offload(self) -> str:
        """The user's choice, or else the preset's."""
        return presets.card_classes()[self.preset].offload if self.preset and self.offload == "auto" else self.offload

    @property
    def wanted_quantization(self) -> str:
        """The user's choice, or else the preset's."""
        if self.preset and self.quantization == "auto":
            return presets.card_classes()[self.preset].quantization
        return self.quantization
