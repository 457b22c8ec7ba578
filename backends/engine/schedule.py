"""A released import path. The code is in `backends.engine.sampling.schedule`."""

from backends.engine.sampling.schedule import Schedule, make_schedule

__all__ = ["Schedule", "make_schedule"]
