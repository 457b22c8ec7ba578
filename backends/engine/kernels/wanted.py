"""Whether the fused kernels are to be tried, which the planner asks without importing torch."""

import importlib.util
import os


def wants_triton() -> bool:
    """Whether Triton is installed, and not turned off by `SHOEHORN_KERNELS`."""
    return os.environ.get("SHOEHORN_KERNELS", "").lower() != "torch" and importlib.util.find_spec("triton") is not None
