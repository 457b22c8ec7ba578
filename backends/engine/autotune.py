"""Tries each optional kernel on this card, and keeps those that agree with the plain path and beat it."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from backends.engine.calibration import seconds_each
from backends.engine.devices.device import Device
from backends.engine.devices.shortage import short_of
from backends.engine.kernels.choice import LARGEST_ERROR, first_line
from backends.engine.kernels.crashes import CrashLog
from backends.engine.kernels.low_precision import (
    AttentionOver,
    fused_configs,
    make_attention,
    make_matmul,
    usual_attention,
)
from backends.engine.kernels.matmul.plain import Finish
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.attention import BACKENDS, SAGE_HEADS
from backends.engine.planning.low_precision import MATMULS, KernelConfig, LowPrecision, wanted_matmul
from backends.engine.runtime import Engine
from backends.threads import mapped

LEAST_GAIN = 1.05
"""Low, since attention gains more at a clip's length than at the autotuner's."""
BURST_SECONDS = 0.15
HEAD_DIM = 128
Result = TypeVar("Result")
Noise = Callable[..., Tensor]
Kinds = Mapping[str, Sequence[KernelConfig]]


class Rejected(Exception):
    """Its text follows the kernel's name."""


class Wrong(Rejected):
    """A kernel that runs, but disagrees with the plain path."""


class Contest(Protocol):
    """One operation, on which kernels are timed and checked."""

    def work(self, config: KernelConfig | None) -> Callable[[], object]:
        """What is timed. None is the usual way."""

    def results(self, config: KernelConfig) -> tuple[Tensor, Tensor]:
        """The config's, and the plain path's."""


def autotune_kernels(engine: Engine, dtype_name: str, side: int = 4096) -> LowPrecision:
    """The fastest low-precision kernels that are right on this card. `side` is that of the matrices."""
    generator = torch.Generator(engine.device.torch).manual_seed(0)
    kernels = engine.kernels
    wanted = wanted_matmul()

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=getattr(torch, dtype_name), device=engine.device.torch)

    def seconds(work: Callable[[], object]) -> float:
        return seconds_each(engine.device, work, BURST_SECONDS * side / 4096)

    def best(contest: Contest, kinds: Kinds, least: float) -> tuple[KernelConfig | None, dict[str, Rejected]]:
        with CrashLog(engine.cache, engine.device) as crashes:
            _compile_together(engine.device, contest, kinds, crashes)
            return _best(contest, kinds, seconds, least, crashes)

    def ours(kind: str) -> list[KernelConfig]:
        return fused_configs(kind, kernels, engine.device.capability)

    kinds = {kind: [*ours(kind), KernelConfig(kind)] for kind in MATMULS if wanted in (None, kind)}
    # A kind that the user has asked for need only be right.
    matmul, dropped = best(_Matmul(engine, noise, side), kinds, 0.0 if wanted else LEAST_GAIN)
    if matmul:  # That another kind lost the race is no news.
        dropped = {kind: why for kind, why in dropped.items() if isinstance(why, Wrong)}
    low_precision = LowPrecision(matmul, products_notice=_notice("matrix products", dropped), tried_with=kernels.name)

    kinds = {"8-bit": configs} if (configs := ours("8-bit")) else {}
    kinds |= {"SageAttention": [KernelConfig("sage")]} if importlib.util.find_spec("sageattention") else {}
    if kinds:
        attention, dropped = best(_Attention(engine, noise, 2 * side), kinds, LEAST_GAIN)
        low_precision = replace(low_precision, attention=attention, attention_notice=_notice("attention", dropped))
    engine.tidy()
    return low_precision


def _compile_together(device: Device, contest: Contest, kinds: Kinds, crashes: CrashLog) -> None:
    """One after another, compiling our kernels would take most of the autotuning."""

    def first_call(config: KernelConfig) -> None:
        with suppress(Exception), device.using(None):  # It fails again when it is timed, and is judged there.
            contest.work(config)()

    ours = [config for configs in kinds.values() for config in configs if config.tile is not None]
    if ours and crashes.allows_several:
        with crashes.watching(*map(_name, ours)):
            list(mapped(first_call, ours))


def _best(
    contest: Contest, kinds: Kinds, seconds: Callable[[Callable[[], object]], float], least: float, crashes: CrashLog
) -> tuple[KernelConfig | None, dict[str, Rejected]]:
    """The fastest config that is right and gains enough, and why each kind that fails that does."""
    usual = seconds(contest.work(None))

    def with_gain(config: KernelConfig) -> KernelConfig:
        return replace(config, gain=usual / seconds(contest.work(config)))

    def guarded(work: Callable[[KernelConfig], Result], config: KernelConfig) -> Result:
        try:
            with crashes.watching(_name(config)):
                return work(config)
        except Exception as error:  # Triton, cuBLAS and other people's packages each fail in ways of their own.
            if short_of(error):
                raise
            raise Rejected(f"does not run here ({first_line(error)})") from error

    def best_of(configs: Sequence[KernelConfig]) -> KernelConfig:
        timed = []
        for config in configs:
            try:
                timed.append(guarded(with_gain, config))
            except Rejected:
                if config is configs[-1] and not timed:
                    raise
        best = max(timed, key=lambda config: config.gain)
        if best.gain < least:
            raise Rejected(f"gains too little here ({1 / best.gain:.2f} times the usual time)")
        found, expected = guarded(contest.results, best)
        error = float(torch.dist(found.float(), expected.float()) / expected.float().norm())
        if not error <= LARGEST_ERROR:
            raise Wrong(f"gives wrong results here (off by {error:.0%})")
        return best

    kept = []
    dropped = {}
    for kind, configs in kinds.items():
        try:
            kept.append(best_of(configs))
        except Rejected as why:
            dropped[kind] = type(why)(str(why))  # Without the frames, which hold tensors.
    return max(kept, key=lambda config: config.gain, default=None), dropped


def _name(config: KernelConfig) -> str:
    return config.kind if config.tile is None else f"{config.kind}, tile {config.tile}"


class _Matmul:
    """A norm and the matmul that it feeds, on inputs with an outlier channel."""

    def __init__(self, engine: Engine, noise: Noise, side: int) -> None:
        self._engine = engine
        self._noise = noise
        self._x = noise(2 * side, side)
        self._weight = noise(side, side) / side**0.5
        self._out = noise(2 * side, side)
        self._bias = noise(side) / 10
        scale = 1 + noise(side).float() / 10
        scale[side // 3] = 50
        self._norm = scale, self._bias.float(), 1e-6

    def work(self, config: KernelConfig | None) -> Callable[[], object]:
        kernels = self._engine.kernels
        x = self._x
        out = self._out
        if config is None:
            return lambda: torch.mm(kernels.norm_modulate(x, *self._norm), self._weight.T, out=out)
        matmul = make_matmul(config, kernels, self._engine.device)
        weight = matmul.quantize(self._weight)
        return lambda: matmul.multiply(matmul.norm_modulate(x, *self._norm), weight, out, Finish())

    def results(self, config: KernelConfig) -> tuple[Tensor, Tensor]:
        """With every part of a finish, and a last tile that is not full."""
        matmul = make_matmul(config, self._engine.kernels, self._engine.device)
        x = self._x[: len(self._x) // 8 - 3]
        start = self._noise(*x.shape) / 2
        gate = self._noise(x.shape[1]).float()
        low = self._noise(len(x), 48) / 4
        up = self._noise(x.shape[1], 48) / 4
        operands = matmul.norm_modulate(x, *self._norm), matmul.quantize(self._weight)
        found = matmul.multiply(*operands, start.clone(), Finish(self._bias, 0.5, (low, up), gate, adds=True))
        exact = Kernels().norm_modulate(x, *self._norm) @ self._weight.T
        return found, start + (exact + low @ up.T + self._bias) * gate / 2


class _Attention:
    """With lengths that fill no tile, two query heads to each key head, and keys whose mean is not zero."""

    def __init__(self, engine: Engine, noise: Noise, tokens: int) -> None:
        width = SAGE_HEADS * HEAD_DIM
        self._query = noise(tokens - 5, 2 * width)
        self._key, self._value = noise(2, tokens + 3, width)
        self._key += noise(width)
        self._usual = usual_attention(engine.attention_backend(self._query.dtype, HEAD_DIM))

    def work(self, config: KernelConfig | None) -> Callable[[], Tensor]:
        over: AttentionOver = make_attention(config) if config else self._usual
        return lambda: over(self._key.clone(), self._value, SAGE_HEADS)(self._query)

    def results(self, config: KernelConfig) -> tuple[Tensor, Tensor]:
        reference = BACKENDS[config.kind].reference
        return self.work(config)(), self.work(KernelConfig(reference) if reference else None)()


def _notice(use: str, dropped: Mapping[str, Rejected]) -> str:
    return f"Not used for {use}: {'; '.join(f'{kind} {why}' for kind, why in dropped.items())}." if dropped else ""
