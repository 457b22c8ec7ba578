"""The kernels that every block uses, in plain torch."""

from backends.engine.kernels.dequant.plain import Dequant
from backends.engine.kernels.norm.plain import Norms


class Kernels(Norms, Dequant):
    """The definition that `FusedKernels` is checked against."""

    name = "torch"
