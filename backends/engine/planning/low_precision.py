"""Which arithmetic below 16 bits a card has, and what a phase needs in order to use it."""

import importlib.metadata
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from backends.engine.kernels.attention.tiles import tile_of
from backends.engine.kernels.limits import SLICE_BYTES_PER_VALUE, SLICE_VALUES
from backends.engine.planning.attention import BACKENDS, ERROR_BOUND, Sizes, SparseOverrides
from backends.errors import BadInput

AUTOTUNE_VERSION = 1
"""Raise it when the kernels or their tiles change."""
MATMULS = {
    "int8": "matrix products in int8",
    "fp8": "matrix products in FP8",
    "fp16": "matrix products summed in float16",
}
FUSED_MATMUL_GAIN = 2.0
PLAIN_MATMUL_GAIN = 1.3
"""Both are assumed for a GeForce that has not been autotuned."""


@dataclass(frozen=True)
class Roundable:
    """What a phase whose blocks are written on `Layers` would hold quantized."""

    values: int
    """The most weights and activations at once."""
    expanded_bytes: int
    """Those weights as they are otherwise expanded, which the quantized ones replace."""
    head_width: int
    """Attention's `head_dim`."""
    key_heads: int
    rows: tuple[int, int]
    """For each key head in one call of attention: its keys, and its queries."""
    attention_slack: int | None = None
    """How far memory lies below the phase's peak during attention, whose workspace uses that room first."""
    attention_saving: int = 0
    """How much further, where attention's weights are held in 8 bits instead of expanded."""


def quantized_values(hidden_size: int, ffn_dim: int, chunk: int, value_bytes: int) -> int:
    """`Roundable.values` for a block with a GELU. The widened chunk is quantized once its input has gone."""
    return max(4 * hidden_size**2, ffn_dim * (2 * hidden_size + chunk) - chunk * hidden_size * value_bytes)


@dataclass(frozen=True)
class KernelConfig:
    """A kernel for matmuls or attention, and how many times faster it is than the usual one."""

    kind: str
    tile: int | None = None
    """Of our fused kernel, where that is used."""
    gain: float = 1.0


@dataclass(frozen=True)
class LowPrecision:
    """The kernels that a card uses at the fast speeds. `products` is the matmul's."""

    products: KernelConfig | None = None
    attention: KernelConfig | None = None
    products_notice: str = ""
    attention_notice: str = ""
    is_tried: bool = True
    tried_with: str | None = None
    """The name of the engine's kernels then. Triton can break, or be mended, with no change of version."""
    is_sparse: bool = False

    @classmethod
    def assumed(cls, vendor: str, has_fused_kernels: bool) -> "LowPrecision":
        """What a plan counts on before the card is autotuned."""
        wanted = wanted_matmul()
        if vendor == "cpu":  # It gains nothing, but can show what a kind does to a result.
            return cls(KernelConfig(wanted) if wanted in MATMULS else None)
        tile = 0 if has_fused_kernels else None
        gain = 1.0
        attention = None
        if vendor == "nvidia":
            gain = FUSED_MATMUL_GAIN if has_fused_kernels else PLAIN_MATMUL_GAIN
            if "sageattention" in _versions():
                attention = KernelConfig("sage", gain=BACKENDS["sage"].assumed_gain)
            elif has_fused_kernels:
                attention = KernelConfig("8-bit", gain=BACKENDS["8-bit"].assumed_gain)
        return cls(None if wanted == "none" else KernelConfig(wanted or "int8", tile, gain), attention, is_tried=False)

    def at(self, speed: str) -> "LowPrecision":
        """The part of it that a speed allows."""
        if speed == "exact":
            return LowPrecision()
        if speed == "fast":
            return replace(self, attention=None, attention_notice="", is_sparse=False)
        return replace(self, is_sparse=speed == "draft")

    def within(self, phase: Roundable | None) -> "LowPrecision":
        """The part of it that a phase uses."""
        if phase is None:
            return LowPrecision()
        is_supported = self.attention and phase.head_width in BACKENDS[self.attention.kind].head_dims
        is_sparse = self.is_sparse and phase.rows[0] >= SparseOverrides.from_environment().least_tokens
        if is_supported and is_sparse == self.is_sparse:
            return self
        return replace(self, attention=self.attention if is_supported else None, is_sparse=is_sparse)

    @property
    def sparse_backend(self) -> str | None:
        """Our kernel is built on 8-bit attention, so it runs only where that gains."""
        if not self.is_sparse:
            return None
        is_fused = self.attention and self.tried_with != "torch" and not SparseOverrides.from_environment().block
        return "sparse" if is_fused else "plain sparse"

    @property
    def notices(self) -> list[str]:
        """Why the autotuner dropped a kernel."""
        return [notice for notice in (self.products_notice, self.attention_notice) if notice]

    def extra_bytes(self, phase: Roundable | None) -> int:
        """The working memory that a phase needs beyond what it takes at the `exact` speed. It may need less."""
        if phase is None:
            return 0
        used = self.within(phase)
        nbytes = 0
        slack = phase.attention_slack
        if used.products:
            value_bytes = 2 if used.products.kind == "fp16" else 1
            if slack is not None and value_bytes == 1:
                slack += phase.attention_saving
            # A matrix is expanded before it is quantized, so only some of the expanded weights' room is saved.
            saved = min(phase.expanded_bytes // 3, max(slack or 0, 0))
            nbytes += max(-saved, phase.values * value_bytes - phase.expanded_bytes)
            if used.products.tile is None:
                nbytes += min(4 * phase.values, SLICE_VALUES) * SLICE_BYTES_PER_VALUE
        if backend := used.sparse_backend or (used.attention and used.attention.kind):
            tile = tile_of(used.attention.tile if used.attention else None)
            workspace = BACKENDS[backend].workspace_bytes(Sizes(phase.head_width, phase.key_heads, *phase.rows, tile))
            return nbytes + workspace if slack is None else max(nbytes, workspace - slack)
        return nbytes

    def lossy(self, phases: Sequence[Roundable]) -> list[str]:
        """With no such phase left to run, the job's kept results may have been made this way."""
        used = self.within(max(phases, key=lambda phase: phase.rows[0])) if phases else self
        names = []
        if used.products:
            is_known = self.is_tried or wanted_matmul()
            names.append(MATMULS[used.products.kind] if is_known else "matrix products in 8 bits")
        if used.attention and used.sparse_backend != "plain sparse":
            names.append(BACKENDS[used.attention.kind].description)
        if not self.is_tried:
            names = [f"{name}, if autotuning keeps that" for name in names]
        if used.sparse_backend:
            share = SparseOverrides.from_environment().share
            how = (
                f"{share:.0%} of the blocks kept, unchecked" if share else f"checked to {ERROR_BOUND:.0%} in each head"
            )
            names.append(f"{BACKENDS[used.sparse_backend].description}, {how}")
        return names


def wanted_matmul() -> str | None:
    """None leaves the choice to the autotuner."""
    wanted = os.environ.get("SHOEHORN_PRODUCTS", "").strip().lower()
    if wanted not in ("", "none", *MATMULS):
        raise BadInput(f"SHOEHORN_PRODUCTS is {wanted!r}. Use {', '.join(MATMULS)} or none, or leave it unset.")
    return wanted or None


def autotune_conditions() -> str:
    """An autotuning holds until one of these changes."""
    return repr((AUTOTUNE_VERSION, wanted_matmul(), _versions()))


@cache
def _versions() -> dict[str, str]:
    found = {}
    for name in ("torch", "triton", "triton-windows", "sageattention"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
