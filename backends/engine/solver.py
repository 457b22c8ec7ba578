"""A released import path. The code is in `backends.engine.sampling.solver`."""

from backends.engine.sampling.solver import Solver

__all__ = ["Solver"]
