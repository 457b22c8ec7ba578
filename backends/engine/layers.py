"""A block's large matmuls, with the operations that feed them. A model written on these runs at every speed."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.kernels.matmul.plain import Finish, Matmul, Quantized
from backends.engine.kernels.plain import Kernels
from backends.engine.streaming.block import Block

Operand = Tensor | Quantized
"""Of use only to a layer from the same `Layers`."""


class Layer(Protocol):
    """A linear layer on [tokens, channels]."""

    def __call__(self, x: Any, out: Tensor | None = None) -> Tensor: ...

    def add_to(self, target: Tensor, x: Any) -> Tensor:
        """`target += self(x)`."""


class Layers:
    """In the job's number format. Operands are [tokens, channels], and those that are passed in may be overwritten."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels = kernels
        self.dtype = dtype

    def linear(self, block: Block, name: str, into_stream: bool = False) -> Layer:
        """The block's layer of that name. With `into_stream`, its result is on the residual stream's scale."""
        linear = block.linear(name, self.dtype)
        return linear.into_stream() if into_stream else linear

    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Operand:
        """Layer norm, times `scale`, plus `shift`."""
        return self.kernels.norm_modulate(x, scale, shift, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Operand:
        return F.rms_norm(x, x.shape[1:], weight, eps)

    def gelu_(self, x: Tensor, approximate: str) -> Operand:
        """`approximate` is "tanh" or "none"."""
        return self.kernels.gelu_(x) if approximate == "tanh" else torch.ops.aten.gelu_(x)

    def silu_gate_(self, gate: Tensor, x: Tensor) -> Operand:
        """`silu(gate) * x`."""
        return self.kernels.silu_gate_(gate, x)

    def add_gated_(self, target: Tensor, layer: Layer, x: Operand, gate: Tensor) -> Tensor:
        """`target += layer(x) * gate`."""
        return self.kernels.add_gated_(target, layer(x), gate)


@dataclass(frozen=True)
class QuantizedLinear:
    """A `Layer` that multiplies in low precision."""

    matmul: Matmul
    dtype: torch.dtype
    weight: Quantized
    lora: tuple[Quantized, Tensor] | None
    """It stays a side matmul: merged, a small update would be rounded away."""
    finish: Finish

    def __call__(self, x: Operand, out: Tensor | None = None) -> Tensor:
        return self._multiply(x, out, self.finish)

    def add_to(self, target: Tensor, x: Operand, gate: Tensor | None = None) -> Tensor:
        """`target += self(x) * gate`."""
        return self._multiply(x, target, replace(self.finish, gate=gate, adds=True))

    def _multiply(self, x: Operand, out: Tensor | None, finish: Finish) -> Tensor:
        x = x if isinstance(x, Quantized) else self.matmul.quantize(x)

        def result_of(weight: Quantized) -> Tensor:
            return x.scales.new_empty(len(x.scales), len(weight.scales), dtype=self.dtype)

        if self.lora:
            down, up = self.lora
            finish = replace(finish, lora=(self.matmul.multiply(x, down, result_of(down), Finish()), up))
        return self.matmul.multiply(x, self.weight, result_of(self.weight) if out is None else out, finish)


class LowPrecisionLayers(Layers):
    """Weights are quantized each time their block runs, so they may be held in any format."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, matmul: Matmul) -> None:
        super().__init__(kernels, dtype)
        self._matmul = matmul

    def linear(self, block: Block, name: str, into_stream: bool = False) -> Layer:
        linear = block.linear(name, self.dtype)
        quantize = self._matmul.quantize
        lora = linear.lora and (quantize(linear.lora[0]), linear.lora[1])
        finish = Finish(linear.bias, linear.into_stream().scale if into_stream else 1.0)
        return QuantizedLinear(self._matmul, self.dtype, quantize(linear.weight), lora, finish)

    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Operand:
        return self._matmul.norm_modulate(x, scale, shift, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Operand:
        return self._matmul.rms_norm(x, weight, eps)

    def gelu_(self, x: Tensor, approximate: str) -> Operand:
        return self._matmul.gelu(x, approximate)

    def silu_gate_(self, gate: Tensor, x: Tensor) -> Operand:
        return self._matmul.silu_gate(gate, x)

    def add_gated_(self, target: Tensor, layer: Layer, x: Operand, gate: Tensor) -> Tensor:
        assert isinstance(layer, QuantizedLinear)
        return layer.add_to(target, x, gate)
