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

INT8_CAPABILITY = 80
"""Triton cannot compile an 8-bit matmul for an RTX 20, which uses torch's."""
FP8_CAPABILITY = 89
AttentionOver = Callable[[Tensor, Tensor, int], Callable[[Tensor], Tensor]]
"""From keys, values and their number of heads, to what attends a chunk of queries to them."""


def make_matmul(config: KernelConfig, kernels: Kernels, device: Device) -> Matmul:
    """Our fused kernel if the config has a tile, and otherwise torch's."""
    if config.tile is None:
        return Matmul(config.kind, kernels, device)
    from backends.engine.kernels.matmul.fused import TILES, FusedMatmul

    return FusedMatmul(config.kind, kernels, device, TILES[config.tile])


def make_attention(config: KernelConfig) -> AttentionOver:
    """Our fused kernel if the config has a tile, and otherwise SageAttention."""
    if config.tile is None:
        return sage.attention_over
    from backends.engine.kernels.attention.int8 import attention_over

    return partial(attention_over, tiles.TILES[config.tile])


def usual_attention(backend: str) -> AttentionOver:
    """One of torch's backends, called as the low-precision ones are."""
    return lambda key, value, key_heads: partial(attend_grouped, backend, key=key, value=value, key_heads=key_heads)


def fused_configs(kind: str, kernels: Kernels, capability: int) -> list[KernelConfig]:
    """Every tile of our kernel for a kind of matmul or attention, that Triton can compile for such a card."""
    has_fp8 = capability >= FP8_CAPABILITY
    if type(kernels) is Kernels or capability < INT8_CAPABILITY or kind == "fp16" or (kind == "fp8" and not has_fp8):
        return []
    if kind == "8-bit":
        return [KernelConfig(kind, number) for number, tile in enumerate(tiles.TILES) if has_fp8 or not tile.has_fp8]
    from backends.engine.kernels.matmul.fused import TILES

    return [KernelConfig(kind, number) for number in range(len(TILES))]
