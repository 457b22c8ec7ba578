"""What an adapter runs on: the process's engine, one job's run, and one phase of it."""

import functools
import gc
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from backends.engine.devices import ram
from backends.engine.devices.device import Device
from backends.engine.kernels.attention.sdpa import fastest_backend
from backends.engine.kernels.attention.sparse import PlainSparse, SparseBackend
from backends.engine.kernels.attention.token_order import Grid
from backends.engine.kernels.choice import choose_kernels, choose_sparse
from backends.engine.kernels.crashes import CrashLog
from backends.engine.kernels.low_precision import AttentionOver, make_attention, make_matmul, usual_attention
from backends.engine.layers import Layers, LowPrecisionLayers
from backends.engine.planning.attention import SparseOverrides
from backends.engine.planning.demand import RING_SLABS
from backends.engine.planning.low_precision import KernelConfig, LowPrecision
from backends.engine.planning.plan import PhasePlan, Placement, Plan
from backends.engine.progress import Listener, Tracker
from backends.engine.streaming.block import Block, Linear
from backends.engine.streaming.repeat import Body, RepeatedPass
from backends.engine.streaming.store import BlockStore
from backends.engine.streaming.uploader import Uploader
from backends.engine.video_attention import SparseVideoAttention, SparsityTally, VideoAttention
from backends.engine.weights.layout import Layout
from backends.engine.weights.quantize import write_quantized
from backends.engine.weights.quantized import read_quantized
from backends.engine.weights.stored import Weight, Weights

Held = TypeVar("Held")


class Engine:
    """Lives as long as its process, so that a later job finds kernels compiled and, if all fit, weights loaded."""

    def __init__(self, device: Device, cache: Path) -> None:
        self.device = device
        self.cache = cache
        self.uploader = Uploader(device)
        self.saving_stream = device.new_stream()  # Made once: torch's streams come round, and one records graphs.
        self.kernels, self.notices = choose_kernels(device)
        _spare_imports_from_collection()
        self.kept: dict[tuple[str, Placement], Any] = {}
        self._kept_for: tuple[str, str, str, str] | None = None
        self._attention: dict[tuple[torch.dtype, int], str] = {}
        self._sparse: dict[tuple[KernelConfig, torch.dtype, int], SparseBackend | None] = {}

    @property
    def has_run(self) -> bool:
        """Whether any job has begun on it."""
        return self._kept_for is not None

    def attention_backend(self, dtype: torch.dtype, head_dim: int) -> str:
        """The fastest of torch's backends for such heads, found once."""
        if (dtype, head_dim) not in self._attention:
            self._attention[dtype, head_dim] = fastest_backend(self.device, dtype, head_dim, self.cache)
        return self._attention[dtype, head_dim]

    def sparse_backend(
        self, low_precision: LowPrecision, dtype: torch.dtype, head_dim: int, tokens: int
    ) -> SparseBackend:
        """Our kernel where the plan counts on it and it agrees with the plain path, and else that path."""
        plain = PlainSparse(self.attention_backend(dtype, head_dim), tokens, SparseOverrides.from_environment().block)
        if low_precision.attention is None or low_precision.sparse_backend == plain.name:
            return plain
        return self.checked_sparse(low_precision.attention, dtype, head_dim, plain)

    def checked_sparse(
        self, dense: KernelConfig, dtype: torch.dtype, head_dim: int, plain: PlainSparse
    ) -> SparseBackend:
        """Our kernel is compared with the plain path once in a process."""
        key = (dense, dtype, head_dim)
        if key not in self._sparse:
            with CrashLog(self.cache, self.device) as crashes:
                self._sparse[key], notices = choose_sparse(*key, plain, self.device, crashes)
            self.notices += notices
        return self._sparse[key] or plain

    def held(self, weights_key: str, dtype: str) -> frozenset[tuple[str, str]]:
        """As `Machine.held`."""
        if self._kept_for is None or (self._kept_for[0], self._kept_for[3]) != (weights_key, dtype):
            return frozenset()
        return frozenset((holder, self._kept_for[2]) for holder, _ in self.kept)

    @contextmanager
    def run(self, plan: Plan, listener: Listener, weights_key: str = "") -> Iterator["Run"]:
        """`weights_key` identifies the job's weights, to tell whether those of the last job will do."""
        key = (weights_key, plan.offload, plan.quantization, plan.dtype)
        self.drop(keep=[phase.holding for phase in plan.phases] if weights_key and key == self._kept_for else [])
        self._kept_for = key
        self.uploader.resize_ring(RING_SLABS)
        self.device.limit_memory(plan.budget_bytes)
        try:
            yield Run(self, plan, listener)
        except BaseException:
            self.drop()  # A pass that was cut short leaves its store midway.
            raise
        finally:
            self.device.limit_memory(None)

    def drop(self, keep: Sequence[tuple[str, Placement]] = ()) -> None:
        """Frees the card of everything but some phases' weights."""
        self.release(keep)
        self.tidy()

    def release(self, keep: Sequence[tuple[str, Placement]]) -> None:
        """Frees the kept weights, except those in `keep`."""
        for holding in set(self.kept) - set(keep):
            _close(self.kept.pop(holding))

    def tidy(self) -> None:
        """Gives back the memory that finished jobs left cached."""
        gc.collect()
        self.device.release_cached_memory()
        self.device.release_cached_pinned_memory()
        ram.release_freed_memory()

    def close(self) -> None:
        """Frees all weights, and ends the uploader's threads."""
        self.drop()
        self.uploader.close()


class Run:
    """One job on the engine: it enters the plan's phases, and records what each took."""

    def __init__(self, engine: Engine, plan: Plan, listener: Listener) -> None:
        self.engine = engine
        self.plan = plan
        self.listener = listener
        self.tracker = Tracker({phase.name: phase.seconds for phase in plan.phases})
        self.seconds: dict[str, float] = {}
        self.peak_vram_bytes: dict[str, int] = {}
        self.attention: dict[str, str] = {}
        self.replayed: list[str] = []
        """The phases whose steps ran as a recorded graph."""
        self.latest_phase = plan.phases[0]
        self.remark = ""
        """Follows the detail of every report."""
        self.scope = ""
        """Leads the name of each phase that is asked for, while one step of a chain runs."""
        self.sparsity = SparsityTally()

    def has_phase(self, name: str) -> bool:
        """Whether the plan has it, within the current step."""
        return any(phase.name == self.scope + name for phase in self.plan.phases)

    def tidy(self) -> None:
        """Between steps. With no blocks left to load, most of the upload ring's RAM goes too."""
        later = (phase.placement for phase in self.plan.phases if phase.name not in self.seconds)
        if not any(place.resident or place.streamed for place in later):
            self.engine.uploader.resize_ring(1)
        self.engine.tidy()

    def quantized(self, parts: Mapping[str, Weights]) -> dict[str, dict[str, Weight]]:
        """Each part's weights under the plan's quantization, made now unless they are cached."""
        method = self.plan.quantization
        cache = self.engine.cache
        if self.has_phase("quantize"):
            with self.phase("quantize") as phase:
                for number, weights in enumerate(parts.values()):
                    for done in write_quantized(weights, method, cache, phase.tensor):
                        phase.report((number + done) / len(parts))
        return {name: read_quantized(weights, method, cache) for name, weights in parts.items()}

    @contextmanager
    def phase(self, name: str, piece: int = 0, pieces: int = 1) -> Iterator["Phase"]:
        """A job that works in pieces may enter a phase once for each."""
        name = self.scope + name
        device = self.engine.device
        plan = self.plan.phase(name)
        self.latest_phase = plan
        if self.plan.offload != "none":
            self.engine.release(keep=[plan.holding])
        if device.is_gpu:
            gc.collect()  # Tensors that a library left in a reference cycle are in no plan.
        device.release_cached_memory()
        device.take_peak_bytes()
        start = time.perf_counter()
        phase = Phase(self, plan, piece, pieces)
        phase.report(0.0)
        try:
            yield phase
            device.synchronize()
        finally:
            self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start
            self.peak_vram_bytes[name] = max(self.peak_vram_bytes.get(name, 0), device.take_peak_bytes())


class Phase:
    """Loads weights as the plan says. An adapter never asks which offload mode it runs in."""

    def __init__(self, run: Run, plan: PhasePlan, piece: int, pieces: int) -> None:
        self._run = run
        self._engine = run.engine
        self._plan = plan
        self._piece = (piece, pieces)
        self.device = run.engine.device
        self.kernels = run.engine.kernels
        self.settings = plan.settings
        self.dtype: torch.dtype = getattr(torch, run.plan.dtype)
        self._low_precision = run.plan.low_precision.within(plan.roundable)
        self.layers = Layers(self.kernels, self.dtype)
        if config := self._low_precision.products:
            self.layers = LowPrecisionLayers(self.kernels, self.dtype, make_matmul(config, self.kernels, self.device))

    def report(self, fraction: float, detail: str = "") -> None:
        """Tells the listener what share of the phase is done. It may raise `Cancelled`."""
        piece, pieces = self._piece
        if detail and pieces > 1:
            detail += f", part {piece + 1} of {pieces}"
        detail = ", ".join(filter(None, (detail, self._run.remark)))
        self._run.listener.progress(self._run.tracker.at(self._plan.name, fraction, detail, piece, pieces))

    def aside(self) -> AbstractContextManager[object]:
        """For another thread, whose copies to the host then neither wait for the computing nor hold it up."""
        return self.device.using(self._engine.saving_stream)

    def attention_backend(self, head_dim: int) -> str:
        """The engine's choice for this phase's type, noted for the result."""
        backend = self._engine.attention_backend(self.dtype, head_dim)
        self._run.attention.setdefault(self._plan.name, backend)
        return backend

    def long_attention(self, head_dim: int) -> AttentionOver:
        """Dense attention of a model to its own tokens, which are enough to repay quantizing them."""
        config = self._low_precision.attention
        if config is None:
            return usual_attention(self.attention_backend(head_dim))
        self._run.attention[self._plan.name] = config.kind
        return make_attention(config)

    def video_attention(self, head_dim: int, grids: Sequence[Grid]) -> VideoAttention:
        """The same for tokens that begin with these grids, one after another. At the `draft` speed it is sparse."""
        dense = self.long_attention(head_dim)
        if not self._low_precision.is_sparse:
            return VideoAttention(dense)
        backend = self._engine.sparse_backend(self._low_precision, self.dtype, head_dim, sum(map(math.prod, grids)))
        self._run.attention[self._plan.name] = backend.name
        return SparseVideoAttention(dense, backend, grids, self.device, self._run.sparsity)

    def load(self, weights: Weights) -> Block:
        """Brings a few weights to the device for as long as the result is referred to."""
        layout = Layout(weights)
        buffer = torch.empty(layout.nbytes, dtype=torch.uint8, device=self.device.torch)
        upload = self._engine.uploader.start(layout, buffer)
        try:
            upload.finish(self.device)
        except BaseException:
            upload.abandon()
            self.device.synchronize()  # No copy may outlive its buffer.
            raise
        return Block(layout, buffer, self.kernels)

    def tensor(self, weight: Weight, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """One weight, expanded on the device."""
        return self.load({"": weight}).tensor("", dtype)

    def rows(self, table: Weight, indices: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Looks up rows of a token table, reading no others."""
        loaded = self.load({str(index): table.rows(index, 1) for index in indices})
        return torch.cat([loaded.tensor(str(index), dtype) for index in indices])

    def linear(self, weights: Weights, name: str, dtype: torch.dtype) -> Linear:
        """The layer of that name, loaded on the device."""
        return self.load({key: weights[key] for key in weights if key.startswith(f"{name}.")}).linear(name, dtype)

    @contextmanager
    def holding(self, load: Callable[[], Held]) -> Iterator[Held]:
        """The phase's weights: freed when it ends, unless the next phase shares them or nothing is offloaded."""
        kept = self._engine.kept
        name = self._plan.holding
        phases = self._run.plan.phases
        is_handed_on = any(later.holding == name for later in phases[phases.index(self._plan) + 1 :][:1])
        if name not in kept:
            self.device.release_cached_memory()  # What a prelude left would split the weights' allocations.
            kept[name] = load()
        try:
            yield kept[name]
        finally:
            if self._run.plan.offload != "none" and name in kept and not is_handed_on:
                _close(kept.pop(name))

    @contextmanager
    def blocks(self, blocks: Sequence[Weights]) -> Iterator[BlockStore]:
        """A store of these blocks, placed as the plan says."""
        with self.holding(
            lambda: BlockStore(blocks, self._plan.placement, self._engine.uploader, self.kernels)
        ) as store:
            yield store

    @contextmanager
    def repeating(self, store: BlockStore, body: Body) -> Iterator[RepeatedPass]:
        """The same pass at every step: as one graph if the plan calls the step small and holds every block."""
        # A recording would miss SageAttention's kernels, which may launch on the default stream. Sparse attention
        # reads its check on the host.
        is_sage = self._low_precision.attention is not None and self._low_precision.attention.kind == "sage"
        may_record = bool(self.settings.get("small_step")) and not is_sage and not self._low_precision.is_sparse
        repeated = RepeatedPass(store, body, self.device, may_record)
        try:
            yield repeated
        finally:
            if repeated.is_recorded:
                self._run.replayed.append(self._plan.name)
            repeated.close()


@functools.cache
def _spare_imports_from_collection() -> None:
    """Each phase collects garbage, and would go over torch's objects every time."""
    gc.freeze()


def _close(held: object) -> None:
    """Frees the memory now, though a caller's variable may still point at its holder."""
    if isinstance(held, BlockStore):
        held.close()
    elif isinstance(held, dict):
        held.clear()
