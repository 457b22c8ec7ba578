"""Starts the convolution kernel."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from backends.engine.kernels.conv import triton_conv
from backends.engine.kernels.conv.triton_conv import ROWS, STEP
from backends.engine.kernels.launch import launch


@dataclass(frozen=True)
class FusedConv:
    """The fields are the kernel's config, which changes no result."""

    columns: int = 64
    warps: int = 4
    stages: int = 3

    @staticmethod
    def supports(conv: nn.Conv2d) -> bool:
        """Whether the kernel's tiles hold a 3x3 convolution's channels."""
        return conv.out_channels in (32, 64) and conv.in_channels % STEP.value == 0

    def __call__(
        self,
        conv: nn.Conv2d,
        x: Tensor,
        out: Tensor,
        slope: float | None = None,
        scale: float | None = None,
        skip: Tensor | None = None,
    ) -> None:
        """Writes `conv` of the first channels of `x` into the first of `out`. Both are [rows, columns, channels].

        `slope` adds a leaky ReLU. `scale` makes it `x + scale * result`, and `skip` then `skip + scale * result`.
        The weight must have its channels last, and `skip` must be contiguous.
        """
        rows, columns, _ = x.shape
        launch(
            triton_conv.conv3x3,
            (math.ceil(columns / self.columns), math.ceil(rows / ROWS.value)),
            x,
            conv.weight,
            out,
            conv.bias,
            skip,
            rows,
            columns,
            X_STRIDE=x.stride(1),
            OUT_STRIDE=out.stride(1),
            INPUTS=conv.in_channels,
            OUTPUTS=conv.out_channels,
            SLOPE=slope,
            SCALE=scale,
            COLUMNS=self.columns,
            num_warps=self.warps,
            num_stages=self.stages,
        )
