"""From the names in a `LowPrecision` to the kernels. Triton is imported only for those that need it."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from backends.engine.devices.device import Device
from backends.engine.kernels.attention import sage, tiles
from backends.engine.kernels.attention.sdpa import attend_grouped
from backends.engine.kernels.matmul.plain import Matmul
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.low_precision import KernelConfig

AttentionOver = Callable[[Tensor, Tensor, int], Callable[[Tensor], Tensor]]
"""From keys, values and their number of heads, to what attends a chunk of queries to them."""


def make_matmul(config: KernelConfig, kernels: Kernels, device: Device) -> Matmul:
    if config.tile is None:
        return Matmul(config.kind, kernels, device)
    from backends.engine.kernels.matmul.fused import TILES, FusedMatmul

    return FusedMatmul(config.kind, kernels, device, TILES[config.tile])


def make_attention(config: KernelConfig) -> AttentionOver:
    if config.tile is None:
        return sage.attention_over
    from backends.engine.kernels.attention.int8 import attention_over

    return partial(attention_over, tiles.TILES[config.tile])


def usual_attention(backend: str) -> AttentionOver:
    return lambda key, value, key_heads: partial(attend_grouped, backend, key=key, value=value, key_heads=key_heads)


def fused_configs(kind: str, kernels: Kernels) -> list[KernelConfig]:
    """Every tile of our kernel for a kind of product or attention."""
    if type(kernels) is Kernels or kind == "fp16":
        return []
    from backends.engine.kernels.matmul import fused

    return [KernelConfig(kind, tile) for tile in range(len(tiles.TILES if kind == "8-bit" else fused.TILES))]
