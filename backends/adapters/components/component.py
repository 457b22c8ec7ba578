"""One network of a checkpoint: its sizes, and where its weights lie."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from backends.engine.weights.reader import WeightFile
from backends.engine.weights.stored import Weight

ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class Component(Generic[ConfigT]):
    config: ConfigT
    weights: dict[str, Weight]
    file: WeightFile | None = None
    """None while the weights are stand-ins for a download."""
    unused: tuple[str, ...] = ()
