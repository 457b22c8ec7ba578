"""From the names in a `Quick` to the kernels. Triton is imported only for those that need it."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from backends.engine.devices.device import Device
from backends.engine.kernels.attention import attend_grouped
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.quick import Pick
from backends.engine.quick import sage
from backends.engine.quick.plain import Products

AttentionOver = Callable[[Tensor, Tensor, int], Callable[[Tensor], Tensor]]
"""From keys, values and their number of heads, to what attends a chunk of queries to them."""


def make_products(pick: Pick, kernels: Kernels, device: Device) -> Products:
    if pick.tile is None:
        return Products(pick.kind, kernels, device)
    from backends.engine.quick.fused import TILES, FusedProducts

    return FusedProducts(pick.kind, kernels, device, TILES[pick.tile])


def make_attention(pick: Pick) -> AttentionOver:
    if pick.tile is None:
        return sage.attention_over
    from backends.engine.quick.fused_attention import TILES, attention_over

    return partial(attention_over, TILES[pick.tile])


def usual_attention(backend: str) -> AttentionOver:
    return lambda key, value, key_heads: partial(attend_grouped, backend, key=key, value=value, key_heads=key_heads)


def fused_picks(kind: str, kernels: Kernels) -> list[Pick]:
    """Every tile of our kernel for a kind of product or attention."""
    if type(kernels) is Kernels or kind == "fp16":
        return []
    from backends.engine.quick import fused, fused_attention

    return [Pick(kind, tile) for tile in range(len(fused_attention.TILES if kind == "8-bit" else fused.TILES))]
