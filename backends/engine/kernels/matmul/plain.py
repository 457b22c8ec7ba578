"""Matmuls of quantized rows in plain torch: the definition of each kind, and the path for machines without Triton.

Each row of both operands is divided by a scale of its own and quantized to the kind's codes. So a token's result does
not depend on which others share its chunk.
"""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.devices.device import Device
from backends.engine.kernels.limits import SLICE_VALUES
from backends.engine.kernels.plain import Kernels

GROUP = 256
"""Rows are padded to a multiple of this, and int8 mixes this many channels."""
CODES = {"fp8": (torch.float8_e4m3fn, 448.0), "int8": (torch.int8, 127.0), "fp16": (torch.float16, 1.0)}
"""Each kind's type and largest code. With codes up to 1, no row's float16 sum can overflow."""


@dataclass(frozen=True)
class Quantized:
    """A matrix as [rows, padded columns] codes, and a scale for each row."""

    codes: Tensor
    scales: Tensor
    """One float32 for each row."""


@dataclass(frozen=True)
class Finish:
    """What follows a matmul before its result is rounded: `(product + low @ up.T + bias) * scale * gate`."""

    bias: Tensor | None = None
    scale: float = 1.0
    lora: tuple[Tensor, Tensor] | None = None
    gate: Tensor | None = None
    adds: bool = False
    """Whether that is added to the output, or takes its place."""


@cache
def mixing_matrix() -> Tensor:
    """A Hadamard rotation. Applied to both operands it cancels, but it spreads an outlier over 256 channels.

    The rows' signs follow a bent function, which keeps a constant offset spread out as well.
    """
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    signs = torch.tensor([(-1) ** (row & row >> 4 & 15).bit_count() for row in range(GROUP)])
    return (signs[:, None] * matrix).div_(GROUP**0.5)


class Matmul:
    """One kind of low-precision matmul. Each operation that feeds it returns its result quantized."""

    def __init__(self, kind: str, kernels: Kernels, device: Device) -> None:
        self.kind = kind
        self._kernels = kernels
        self._device = device
        self.code_type, self._largest = CODES[kind]
        self._mixing = mixing_matrix().to(device.torch) if kind == "int8" else None

    def quantize(self, x: Tensor) -> Quantized:
        """[rows, columns] to codes, a slice of rows at a time."""
        quantized = self._empty(x)
        step = max(1, SLICE_VALUES // x.shape[1])
        between = torch.float16 if x.element_size() == 2 else torch.float32  # It has bits to spare for any code.
        padding = quantized.codes.shape[1] - x.shape[1]
        for rows, codes, scales in zip(
            x.split(step), quantized.codes.split(step), quantized.scales.split(step), strict=True
        ):
            rows = F.pad(rows, (0, padding)) if padding else rows
            if self._mixing is not None:
                rows = (rows.reshape(-1, GROUP) @ self._mixing.to(x.dtype)).view(codes.shape)
            scales.copy_(torch.linalg.vector_norm(rows, torch.inf, dim=1)).add_(1e-30).div_(self._largest)
            values = torch.div(rows, scales[:, None], out=torch.empty_like(rows, dtype=between))
            codes.copy_(values.round_() if self.kind == "int8" else values)
        return quantized

    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Quantized:
        return self.quantize(self._kernels.norm_modulate(x, scale, shift, eps))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Quantized:
        return self.quantize(F.rms_norm(x, x.shape[1:], weight, eps))

    def gelu(self, x: Tensor, approximate: str) -> Quantized:
        return self.quantize(torch.ops.aten.gelu_(x, approximate=approximate))

    def silu_gate(self, gate: Tensor, x: Tensor) -> Quantized:
        return self.quantize(self._kernels.silu_gate_(gate, x))

    def multiply(self, x: Quantized, weight: Quantized, out: Tensor, finish: Finish) -> Tensor:
        """Writes `x @ weight.T`, finished, into `out`, which is [tokens, the weight's rows]."""
        step = max(32, SLICE_VALUES // out.shape[1] // 32 * 32)
        is_bare = not finish.adds and finish.gate is None and finish.scale == 1
        # These steps are fastest in one narrow type, but float16 would overflow between the two scales.
        between = torch.bfloat16 if out.dtype == torch.bfloat16 else torch.float32
        x_scales = x.scales.to(between)
        weight_scales = weight.scales.to(between)
        gate = None if finish.gate is None else finish.gate.to(between)
        for start in range(0, len(out), step):
            part = slice(start, start + step)
            sums = self._sums(x.codes[part], weight.codes)
            result = torch.mul(sums, x_scales[part, None], out=torch.empty_like(out[part], dtype=between))
            del sums
            target = out[part] if is_bare else result
            # A LoRA goes in before the rounding, which would otherwise take a small update away.
            offset = F.linear(finish.lora[0][part], finish.lora[1], finish.bias) if finish.lora else finish.bias
            if offset is None:
                torch.mul(result, weight_scales, out=target)
            else:
                torch.addcmul(offset, result, weight_scales, out=target)
            del offset
            if not is_bare:
                base = out[part] if finish.adds else out[part].zero_()
                if gate is None:
                    base.add_(result, alpha=finish.scale)
                else:
                    base.addcmul_(result, gate, value=finish.scale)
        return out

    def _empty(self, x: Tensor) -> Quantized:
        rows, columns = x.shape
        codes = x.new_empty(rows, columns + -columns % GROUP, dtype=self.code_type)
        return Quantized(codes, x.new_empty(rows, dtype=torch.float32))

    def _sums(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.is_cpu:
            return x.float() @ weight.float().T
        if self.kind == "fp16":
            with self._device.summing_in_float16():
                return x @ weight.T
        rows = len(x)
        columns = len(weight)
        x = _with_whole_tiles(x)
        weight = _with_whole_tiles(weight)
        if self.kind == "int8":
            return torch._int_mm(x, weight.T)[:rows, :columns]
        one = x.new_ones((), dtype=torch.float32)  # torch's own row scales are not built on Windows.
        return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)[:rows, :columns]


def _with_whole_tiles(codes: Tensor) -> Tensor:
    """cuBLAS refuses other shapes."""
    missing = -len(codes) % 32
    return F.pad(codes.view(torch.uint8), (0, 0, 0, missing)).view(codes.dtype) if missing else codes
