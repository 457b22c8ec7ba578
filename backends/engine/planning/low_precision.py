"""Which arithmetic below 16 bits a card has, and what a phase needs in order to use it."""

import importlib.metadata
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from backends.engine.kernels.limits import SLICE_BYTES_PER_VALUE, SLICE_VALUES
from backends.errors import BadInput

AUTOTUNE_VERSION = 1
"""Raise it when the kernels or their tiles change."""
MATMULS = {
    "int8": "matrix products in int8",
    "fp8": "matrix products in FP8",
    "fp16": "matrix products summed in float16",
}
ATTENTIONS = {"8-bit": "attention in 8 bits", "sage": "attention in 8 bits, by SageAttention"}
HEAD_DIMS = {"8-bit": (32, 64, 128), "sage": (128,)}
SAGE_HEADS = 8
"""It makes several copies of its operands, so it gets this many key heads at a time."""
ASSUMED_GAINS = {"fused": 2.0, "plain": 1.3, "8-bit": 1.3, "sage": 1.7}
"""For a GeForce that has not had its trial."""


@dataclass(frozen=True)
class Roundable:
    """Stated by a phase whose blocks are written on `Layers`."""

    values: int
    """The most weights and activations that it would hold rounded at once."""
    expanded_bytes: int
    """Those weights as they are otherwise expanded, which the rounded ones replace."""
    head_width: int
    key_heads: int
    rows: tuple[int, int]
    """For each key head in one call of attention: its keys, and its queries."""


@dataclass(frozen=True)
class KernelConfig:
    kind: str
    tile: int | None = None
    """Of our fused kernel, where that is used."""
    gain: float = 1.0


@dataclass(frozen=True)
class LowPrecision:
    products: KernelConfig | None = None
    attention: KernelConfig | None = None
    products_notice: str = ""
    attention_notice: str = ""
    is_tried: bool = True
    tried_with: str | None = None
    """The name of the engine's kernels then. Triton can break, or be mended, with no change of version."""

    @classmethod
    def assumed(cls, vendor: str, has_fused_kernels: bool) -> "LowPrecision":
        """What a plan counts on before the card's trial."""
        wanted, tile = wanted_matmul(), 0 if has_fused_kernels else None
        if vendor == "cpu":  # It gains nothing, but can show what a kind does to a result.
            return cls(KernelConfig(wanted) if wanted in MATMULS else None)
        gain = ASSUMED_GAINS["fused" if has_fused_kernels else "plain"] if vendor == "nvidia" else 1.0
        kind = "sage" if vendor == "nvidia" and "sageattention" in _versions() else "8-bit" * has_fused_kernels
        attention = KernelConfig(kind, gain=ASSUMED_GAINS[kind]) if kind else None
        return cls(None if wanted == "none" else KernelConfig(wanted or "int8", tile, gain), attention, is_tried=False)

    def at(self, speed: str) -> "LowPrecision":
        """The part of it that a speed allows."""
        if speed == "exact":
            return LowPrecision()
        return self if speed in ("fastest", "draft") else replace(self, attention=None, attention_notice="")

    def within(self, phase: Roundable | None) -> "LowPrecision":
        """The part of it that a phase uses."""
        if phase is None:
            return LowPrecision()
        is_taken = self.attention and phase.head_width in HEAD_DIMS[self.attention.kind]
        return self if is_taken else replace(self, attention=None)

    @property
    def notices(self) -> list[str]:
        return [notice for notice in (self.products_notice, self.attention_notice) if notice]

    def extra_bytes(self, phase: Roundable | None) -> int:
        used, nbytes = self.within(phase), 0
        if phase and used.products:
            nbytes += max(0, phase.values * (2 if used.products.kind == "fp16" else 1) - phase.expanded_bytes)
            if used.products.tile is None:
                nbytes += min(4 * phase.values, SLICE_VALUES) * SLICE_BYTES_PER_VALUE
        if phase and used.attention:
            sage, ours = 8 * min(phase.key_heads, SAGE_HEADS) * sum(phase.rows), 3 * phase.key_heads * phase.rows[0]
            nbytes += phase.head_width * (sage if used.attention.kind == "sage" else ours)
        return nbytes

    def lossy(self, phases: Sequence[Roundable]) -> list[str]:
        """With no such phase left to run, the job's kept results may have been made this way."""
        used, names = self.within(phases[0]) if phases else self, []
        if used.products:
            is_known = self.is_tried or wanted_matmul()
            names.append(MATMULS[used.products.kind] if is_known else "matrix products in 8 bits")
        if used.attention:
            names.append(ATTENTIONS[used.attention.kind])
        return names if self.is_tried else [f"{name}, if the card's trial keeps that" for name in names]


def wanted_matmul() -> str | None:
    """None leaves the choice to the trial."""
    wanted = os.environ.get("SHOEHORN_PRODUCTS", "").strip().lower()
    if wanted not in ("", "none", *MATMULS):
        raise BadInput(f"SHOEHORN_PRODUCTS is {wanted!r}. Use {', '.join(MATMULS)} or none, or leave it unset.")
    return wanted or None


def autotune_conditions() -> str:
    """A trial holds until one of these changes."""
    return repr((AUTOTUNE_VERSION, wanted_matmul(), _versions()))


@cache
def _versions() -> dict[str, str]:
    found = {}
    for name in ("torch", "triton", "triton-windows", "sageattention"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
