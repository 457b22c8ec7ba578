"""A block whose bytes are on the device: its weights stay packed until they are asked for."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from backends.engine.kernels.dequant.merge import Update, add_kronecker, merge_
from backends.engine.kernels.dequant.packed import Packed
from backends.engine.kernels.dequant.scaled import expand_block_scaled, expand_rotated
from backends.engine.kernels.headroom import stream_scale
from backends.engine.kernels.plain import Kernels
from backends.engine.weights.host import TORCH_TYPES, TYPE_NAMES
from backends.engine.weights.layout import Layout
from backends.engine.weights.quantized import NF4_BLOCK
from backends.engine.weights.stored import GGML_TYPES, NF4, Delta, StoredTensor, Weight


@dataclass(frozen=True)
class Linear:
    """A layer's dequantized [outputs, inputs] weight, ready to multiply [tokens, inputs] by."""

    weight: Tensor
    bias: Tensor | None
    lora: tuple[Tensor, Tensor] | None = None
    """Down and up matrices of all the layer's LoRAs, side by side."""
    scale: float = 1.0
    """Applied inside the matmul, before the result is rounded."""

    def into_stream(self) -> "Linear":
        """The layer with its result on the residual stream's scale."""
        scale = stream_scale(self.weight.dtype)
        return self if scale == 1 else replace(self, scale=scale)

    def within_stream(self) -> "Linear":
        """The same for a layer whose input is on that scale already."""
        scale = stream_scale(self.weight.dtype)
        return self if scale == 1 or self.bias is None else replace(self, bias=self.bias * scale)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self.lora is None:
            return self._with_bias(x, self.weight, out)
        # The update goes first and the main matmul accumulates onto it. Merged into 16-bit weights,
        # or added to a rounded output, a small update would be rounded away.
        down, up = self.lora
        return self._with_bias(x @ down.T, up, out).addmm_(x, self.weight.T, alpha=self.scale)

    def add_to(self, target: Tensor, x: Tensor) -> Tensor:
        """`target += self(x)`, inside the matmul where it is the only term."""
        is_bare = self.bias is None and self.lora is None
        return target.addmm_(x, self.weight.T, alpha=self.scale) if is_bare else target.add_(self(x))

    def _with_bias(self, x: Tensor, matrix: Tensor, out: Tensor | None) -> Tensor:
        if self.bias is None and self.scale == 1:
            return torch.mm(x, matrix.T, out=out)
        bias = x.new_zeros(len(matrix)) if self.bias is None else self.bias
        return torch.addmm(bias, x, matrix.T, beta=self.scale, alpha=self.scale, out=out)


class Block:
    """One buffer of weights, read by name."""

    def __init__(self, layout: Layout, buffer: Tensor, kernels: Kernels) -> None:
        self._layout = layout
        self._buffer = buffer
        self._kernels = kernels

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        """A weight's values with all its updates. It may be a view of the block: do not write to it."""
        return self._values(self._layout.weights[name].merged(), dtype)

    def linear(self, name: str, dtype: torch.dtype) -> Linear:
        """The layer `name`, with any dimensions of its weight past the second flattened."""
        weight = self._layout.weights[f"{name}.weight"]
        bias = self.tensor(f"{name}.bias", dtype) if f"{name}.bias" in self._layout.weights else None
        lora = None
        if weight.low_ranks:
            downs = [self._values(update.down, dtype).flatten(1) for update in weight.low_ranks]
            ups = [self._values(update.up, torch.float32).flatten(1) * update.scale for update in weight.low_ranks]
            lora = torch.cat(downs), torch.cat(ups, dim=1).to(dtype)
        return Linear(self._values(weight, dtype).flatten(1), bias, lora)

    def packed(self, name: str, dtype: torch.dtype) -> Packed:
        """The matrix `name`: as it is held if a decoding kernel reads that form, or else as `dtype`."""
        return self.pack(self.weight(name).merged(), dtype)

    def weight(self, name: str) -> Weight:
        """How the layer `name` is stored and updated. `pack` takes it, or any part of it."""
        return self._layout.weights[f"{name}.weight"]

    def pack(self, weight: Weight, dtype: torch.dtype) -> Packed:
        """As `packed`, for a matrix whose tensors the block holds. Its LoRAs are left out."""
        rows, columns = weight.shape
        nf4 = weight.nf4
        expand = partial(self._values, weight)
        is_as_held = not (weight.deltas or weight.rotation or weight.scale_blocks)
        if is_as_held and nf4 and nf4.block_size == NF4_BLOCK:
            parts = self._view(weight.data), self._nf4_scales(nf4), self._view(nf4.codebook).float()
            return Packed(rows, columns, "NF4", *parts, expand)
        if is_as_held and weight.scale and weight.scale.count == rows and weight.data.type in ("I8", "F8_E4M3"):
            scale = self._view(weight.scale).float()
            return Packed(rows, columns, weight.data.type, self._view(weight.data), scale, None, expand)
        values = expand(dtype)
        return Packed(rows, columns, TYPE_NAMES[dtype], values, None, None, values.to)

    def has(self, name: str) -> bool:
        """Whether the block has the layer `name`."""
        return f"{name}.weight" in self._layout.weights

    def release(self) -> None:
        """Lets go of the bytes, which a loop variable would otherwise keep on the device."""
        del self._buffer

    def _values(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        if weight.is_ready_as(TYPE_NAMES[dtype]):
            return self._view(weight.data).view(weight.shape)
        if not weight.deltas:
            return self._expand(weight, dtype)
        # Deltas are added before the one rounding to `dtype`, which would otherwise swallow the small ones.
        first = weight.deltas[0]
        if len(weight.deltas) == 1 and first.is_kronecker and not first.magnitude:
            update = self._update(first)
            if update.rows == weight.shape[0]:
                is_plain = not (weight.packing or weight.scale)
                base = self._view(weight.data) if is_plain else self._expand(weight, torch.float32)
                return add_kronecker(base, update, dtype).view(weight.shape)
        values = self._expand(weight, torch.float32)
        merge_(values.view(len(values), -1), [self._update(delta) for delta in weight.deltas])
        return values.to(dtype)

    def _update(self, delta: Delta) -> Update:
        def matrix(weight: Weight) -> Tensor:
            return self._values(weight, torch.float32).view(weight.shape[0], -1)

        factors = [[matrix(weight) for weight in factor] for factor in delta.factors]
        magnitude = matrix(delta.magnitude) if delta.magnitude else None
        return Update(delta, factors, magnitude)

    def _expand(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        data = self._view(weight.data)
        out = torch.empty(weight.shape, dtype=dtype, device=data.device)
        if weight.nf4:
            codebook = self._view(weight.nf4.codebook).float()
            self._kernels.expand_nf4(data, codebook, self._nf4_scales(weight.nf4), weight.nf4.block_size, out)
        elif weight.data.type in GGML_TYPES:
            self._kernels.expand_ggml(data, weight.data.type, out)
        elif weight.scale:
            rows = weight.shape[0]
            scale = self._view(weight.scale).float()
            if weight.scale_blocks:
                expand_block_scaled(data.view(rows, -1), scale.view(weight.scale.shape), weight.scale_blocks, out)
            elif weight.rotation:
                expand_rotated(self._kernels.expand_scaled, data.view(rows, -1), scale, weight.rotation, out)
            else:
                self._kernels.expand_scaled(data.view(rows, -1), scale.expand(rows), out.view(rows, -1))
        else:
            out.copy_(data.view(weight.shape))
        return out

    def _nf4_scales(self, nf4: NF4) -> Tensor:
        absmax = self._view(nf4.absmax)
        if nf4.nested_codebook is None or nf4.nested_absmax is None:
            return absmax.float()
        codebook = self._view(nf4.nested_codebook).float()
        groups = self._view(nf4.nested_absmax).float()
        return self._kernels.nested_scales(absmax, codebook, groups, nf4.nested_block_size, nf4.nested_offset)

    def _view(self, tensor: StoredTensor) -> Tensor:
        start = self._layout.offsets[tensor]
        return self._buffer[start : start + tensor.held_bytes].view(TORCH_TYPES.get(tensor.held_type, torch.uint8))
