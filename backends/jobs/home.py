"""A released import path. The code is in `backends.store.home`."""

from backends.store.home import Home

__all__ = ["Home"]
