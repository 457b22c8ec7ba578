"""Runs a phase on the meta device: no weight is read and nothing is computed, but every shape is the real one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backends.engine.devices.device import Device
from backends.engine.kernels.attention.sparse import PlainSparse, SparseBackend
from backends.engine.kernels.choice import fused_sparse
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.low_precision import KernelConfig
from backends.engine.planning.plan import PhasePlan, Plan
from backends.engine.progress import Listener
from backends.engine.runtime import Engine, Phase, Run
from backends.engine.streaming.uploader import HostCopy, Upload, Uploader
from backends.engine.weights.layout import Layout


def rehearse(plan: Plan, phase: PhasePlan, kernels: Kernels, card: Device, listener: Listener) -> None:
    """One pass of a phase whose estimate has a `rehearse`, as `card` would run it. Safe beside a running job."""
    assert phase.rehearse
    run = Run(_MetaEngine(kernels, card), replace(plan, phases=(phase,)), listener)
    with _AsOnACard():
        phase.rehearse(Phase(run, phase, piece=0, pieces=1))


class _MetaDevice(Device):
    def __init__(self, card: Device) -> None:
        self.torch = torch.device("meta")
        self.name = card.name
        self.cores = card.cores
        self.has_wide_matmul = card.has_wide_matmul

    @contextmanager
    def summing_in_float16(self) -> Iterator[None]:
        """That switch is the whole process's."""
        yield


class _MetaUploader(Uploader):
    def start(self, layout: Layout, buffer: Tensor, stream: Any = None, copy: HostCopy | None = None) -> Upload:
        return Upload(layout, buffer, stream, [])


class _MetaEngine(Engine):
    def __init__(self, kernels: Kernels, card: Device) -> None:
        self.device = _MetaDevice(card)
        self.uploader = _MetaUploader(self.device)
        self.saving_stream = None
        self.kernels = kernels
        self.kept = {}

    def attention_backend(self, dtype: torch.dtype, head_dim: int) -> str:
        return "flash"

    def checked_sparse(
        self, dense: KernelConfig, dtype: torch.dtype, head_dim: int, plain: PlainSparse
    ) -> SparseBackend:
        return fused_sparse(dense)


class _AsOnACard(TorchFunctionMode):
    """On the meta device torch refuses a copy to the host, and takes a norm apart that a card does in one kernel."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is F.rms_norm and args[0].is_meta:
            return torch.empty_like(args[0])
        if func is Tensor.copy_ and args[1].is_meta and not args[0].is_meta:
            return args[0]
        is_to_host = func is Tensor.cpu or (func is Tensor.to and len(args) > 1 and str(args[1]) == "cpu")
        if is_to_host and args[0].is_meta:
            return torch.empty(args[0].shape, dtype=args[0].dtype)
        return func(*args, **(kwargs or {}))
