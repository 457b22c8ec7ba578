"""The kernels that every block uses, in Triton."""

from backends.engine.kernels.dequant.fused import FusedDequant
from backends.engine.kernels.norm.fused import FusedNorms
from backends.engine.kernels.plain import Kernels


class FusedKernels(FusedNorms, FusedDequant, Kernels):
    """The operations of `Kernels`, in Triton."""

    name = "triton"
