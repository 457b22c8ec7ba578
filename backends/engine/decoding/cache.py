"""The keys and values of the tokens so far, for one or two guidance branches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class LayerCache:
    """One layer's rows."""

    data: Tensor
    """[(keys, values), rows, heads, head_dim]."""
    scales: Tensor | None
    """For int8 data: float32 [(keys, values), rows, heads]."""

    def write(self, rows: slice | Tensor, entries: Tensor) -> None:
        """`entries` is [(keys, values), tokens, heads * head_dim]."""
        entries = entries.unflatten(2, self.data.shape[2:])
        if self.scales is not None:
            entries = entries.float()
            scales = entries.abs().amax(dim=3).div_(127).clamp_min_(1e-20)
            _put(self.scales, rows, scales)
            entries = (entries / scales[..., None]).round_().to(torch.int8)
        _put(self.data, rows, entries)

    def read(self, rows: slice, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """In the shape that `write` takes. Without `out`, it may be a view."""
        if self.scales is None:
            entries = self.data[:, rows].flatten(2)
            return entries if out is None else out.copy_(entries)
        data = self.data[:, rows]
        if out is None:
            out = torch.empty(data.shape, dtype=dtype, device=data.device).flatten(2)
        out.unflatten(2, data.shape[2:]).copy_(data).mul_(self.scales[:, rows, :, None])
        return out


def _put(target: Tensor, rows: slice | Tensor, values: Tensor) -> None:
    if isinstance(rows, slice):
        target[:, rows] = values
    else:
        target.index_copy_(1, rows, values)


class KeyValueCache:
    """Each layer is one allocation, with the branches' rows one after the other."""

    def __init__(
        self,
        layers: int,
        heads: int,
        head_dim: int,
        capacities: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.starts = [0, *itertools.accumulate(capacities[:-1])]
        shape = (2, sum(capacities), heads)
        # Zeros, because the plain attention multiplies rows that it has masked.
        self.layers = [
            LayerCache(
                torch.zeros(*shape, head_dim, dtype=dtype, device=device),
                torch.zeros(shape, device=device) if dtype == torch.int8 else None,
            )
            for _ in range(layers)
        ]

    def keep_first_branch(self, rows: int) -> None:
        """Frees all but so many rows of it."""
        if len(self.starts) > 1:
            self.starts = [0]
            for layer in self.layers:
                layer.data = layer.data[:, :rows].clone()
                layer.scales = None if layer.scales is None else layer.scales[:, :rows].clone()

    def state(self, rows: int) -> dict[str, Tensor]:
        """The first rows, as views."""
        return {name: tensor[:, :rows] for name, tensor in self.tensors().items()}

    def restore(self, state: dict[str, Tensor]) -> int:
        """Returns how many rows it filled."""
        for name, tensor in self.tensors().items():
            for half, saved in zip(tensor, state[name], strict=True):
                half[: len(saved)] = saved
        return state["0.data"].shape[1]

    def tensors(self) -> dict[str, Tensor]:
        """By the names that saved states use."""
        parts = ((index, name, part) for index, layer in enumerate(self.layers) for name, part in vars(layer).items())
        return {f"{index}.{name}": part for index, name, part in parts if part is not None}


@dataclass
class Cursor:
    """Where each branch's current token goes. The tensors are on the device, so a recorded step can move them."""

    starts: Tensor
    positions: Tensor
    rotary: Tensor
    """[positions, pairs, (cos, sin)]."""
    spans: list[slice]
    """Rows that are known on the host to hold each branch's tokens. Only the plain attention needs them."""
