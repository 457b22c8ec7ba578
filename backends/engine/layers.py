"""A block's large products, with the operations that feed them. A model written on these runs at every speed."""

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
    def __call__(self, x: Any, out: Tensor | None = None) -> Tensor: ...

    def add_to(self, target: Tensor, x: Any) -> Tensor: ...


class Layers:
    """In the job's number format. Operands that are passed in may be overwritten."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels, self.dtype = kernels, dtype

    def linear(self, block: Block, name: str, into_stream: bool = False) -> Layer:
        linear = block.linear(name, self.dtype)
        return linear.into_stream() if into_stream else linear

    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Operand:
        return self.kernels.norm_modulate(x, scale, shift, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Operand:
        return F.rms_norm(x, x.shape[1:], weight, eps)

    def gelu_(self, x: Tensor, approximate: str) -> Operand:
        return self.kernels.gelu_(x) if approximate == "tanh" else torch.ops.aten.gelu_(x)

    def silu_gate_(self, gate: Tensor, x: Tensor) -> Operand:
        return self.kernels.silu_gate_(gate, x)

    def add_gated_(self, target: Tensor, layer: Layer, x: Operand, gate: Tensor) -> Tensor:
        """`target += layer(x) * gate`."""
        return self.kernels.add_gated_(target, layer(x), gate)


@dataclass(frozen=True)
class QuantizedLinear:
    products: Matmul
    dtype: torch.dtype
    weight: Quantized
    lora: tuple[Quantized, Tensor] | None
    """It stays a side product: merged, a small update would be rounded away."""
    finish: Finish

    def __call__(self, x: Operand, out: Tensor | None = None) -> Tensor:
        return self._multiply(x, out, self.finish)

    def add_to(self, target: Tensor, x: Operand, gate: Tensor | None = None) -> Tensor:
        return self._multiply(x, target, replace(self.finish, gate=gate, adds=True))

    def _multiply(self, x: Operand, out: Tensor | None, finish: Finish) -> Tensor:
        x = x if isinstance(x, Quantized) else self.products.round(x)

        def result_of(weight: Quantized) -> Tensor:
            return x.scales.new_empty(len(x.scales), len(weight.scales), dtype=self.dtype)

        if self.lora:
            down, up = self.lora
            finish = replace(finish, lora=(self.products.multiply(x, down, result_of(down), Finish()), up))
        return self.products.multiply(x, self.weight, result_of(self.weight) if out is None else out, finish)


class LowPrecisionLayers(Layers):
    """Weights are rounded each time their block runs, so they may be held in any format."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, products: Matmul) -> None:
        super().__init__(kernels, dtype)
        self._matmul = products

    def linear(self, block: Block, name: str, into_stream: bool = False) -> Layer:
        linear, rounded = block.linear(name, self.dtype), self._matmul.round
        lora = linear.lora and (rounded(linear.lora[0]), linear.lora[1])
        finish = Finish(linear.bias, linear.into_stream().scale if into_stream else 1.0)
        return QuantizedLinear(self._matmul, self.dtype, rounded(linear.weight), lora, finish)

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
