"""A released import path. The code is in `backends.engine.planning.low_precision`."""

from backends.engine.planning.low_precision import LowPrecision as Quick
from backends.engine.planning.low_precision import Roundable

__all__ = ["Quick", "Roundable"]
