"""For tests of the fused kernels."""

import importlib.util

import pytest


def require_triton():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs a GPU machine with Triton, which has no build for this system")
