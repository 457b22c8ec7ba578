"""A decoding step's matmuls: one fused kernel for plain weights, and a few more with side updates."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.decoding.side_updates import has_side_work, main_part
from backends.engine.kernels.decode_step.plain import Norm, TokenKernels
from backends.engine.kernels.dequant.scaled import rotate
from backends.engine.kernels.headroom import to_stream_
from backends.engine.streaming.block import Block
from backends.engine.weights.stored import Delta, Weight


class StepMatmuls:
    """The matmuls of `TokenKernels`, for a block's layers by name. Activations are [branches, channels]."""

    def __init__(self, kernels: TokenKernels, block: Block) -> None:
        self._kernels = kernels
        self._block = block

    def project(self, x: Tensor, norm: Norm, names: Sequence[str], dtype: torch.dtype) -> Tensor:
        """The normed input times each layer, side by side."""
        if self._are_plain(names):
            return self._kernels.project(x, norm, [self._block.packed(name, x.dtype) for name in names], dtype)
        return torch.cat(self._each(F.rms_norm(x, x.shape[1:], *norm), names, dtype), dim=1)

    def gated(self, x: Tensor, norm: Norm, gate: str, up: str) -> Tensor:
        """SwiGLU's hidden values, on the residual stream's scale."""
        if self._are_plain((gate, up)):
            return self._kernels.gated(x, norm, self._block.packed(gate, x.dtype), self._block.packed(up, x.dtype))
        gates, values = self._each(F.rms_norm(x, x.shape[1:], *norm), (gate, up), x.dtype)
        return F.silu(gates, inplace=True).mul_(to_stream_(values))

    def add_to(self, target: Tensor, x: Tensor, name: str) -> None:
        """`target += layer(x)`."""
        if self._are_plain([name]):
            self._kernels.add_matvec_(target, x, self._block.packed(name, x.dtype))
        else:
            target += self._each(x, [name], x.dtype)[0]

    def _are_plain(self, names: Sequence[str]) -> bool:
        return not any(has_side_work(self._block.weight(name)) for name in names)

    def _each(self, x: Tensor, names: Sequence[str], dtype: torch.dtype) -> list[Tensor]:
        """The updates go first and the main matmul is added to them, so that a small update is not rounded away."""
        inputs = {0: x}  # By the size of their rotation.
        results = []
        for weight in map(self._block.weight, names):
            rotation = weight.rotation if has_side_work(weight) else 0
            if rotation not in inputs:
                inputs[rotation] = rotate(x, rotation)
            result = self._updates(x, weight).to(dtype)
            self._kernels.add_matvec_(result, inputs[rotation], self._block.pack(main_part(weight), x.dtype))
            results.append(result)
        return results

    def _updates(self, x: Tensor, weight: Weight) -> Tensor:
        rows = weight.shape[0]
        terms = []
        if has_side_work(weight):
            terms += [self._times(x, (update.up, update.down)).mul_(update.scale) for update in weight.low_ranks]
            terms += [self._kronecker(x, delta, rows) for delta in weight.deltas]
        return sum(terms[1:], terms[0]) if terms else x.new_zeros(len(x), rows)

    def _kronecker(self, x: Tensor, delta: Delta, rows: int) -> Tensor:
        """kron(A, B) times a vector is A X B^T, where X is the vector cut into rows."""
        outer, inner = delta.factors
        pieces = x.view(len(x), outer[-1].count // outer[-1].shape[0], -1)
        product = self._times(self._times(pieces, inner).mT, outer).mT.flatten(1)
        return product[:, delta.first_row :][:, :rows] * (delta.strength * delta.scale)

    def _times(self, x: Tensor, factor: Sequence[Weight]) -> Tensor:
        """`x` through the layer whose weight is the product of these matrices."""
        for weight in reversed(factor):
            matrix = replace(weight, shape=(weight.shape[0], weight.count // weight.shape[0]))
            x = x @ self._block.pack(matrix, x.dtype).expand(x.dtype).T
        return x
