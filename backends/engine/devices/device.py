"""One interface to a CUDA card, an Arc card or the CPU."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from backends.engine.devices.card import MARGIN_BYTES, Card, cpu_card, parse_device
from backends.engine.devices.shortage import short_of
from backends.errors import BadInput
from backends.units import GIB

BLIND_RESERVE_BYTES = 3 * GIB // 2
"""Assumed taken by other programs when the driver will not say what is free."""


class Device:
    """The CPU, where every copy is done when it returns and streams are None."""

    is_gpu = False
    runs_triton = False
    cores = 1
    """Triton's programs that can each have a processor to themselves."""
    capability = 0
    """NVIDIA's compute capability, as 86 for 8.6."""
    has_wide_matmul = False
    """Whether a matmul of 16-bit matrices can return float32."""
    has_efficient_attention = False
    """Asked for that backend on an Arc, torch builds the whole score matrix instead."""

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self.name = "CPU"

    def card(self) -> Card:
        """Its name and memory, as they are now."""
        return cpu_card()

    def limit_memory(self, nbytes: int | None) -> None:
        """Makes the allocator fail past `nbytes`. Windows' driver would spill to RAM and crawl instead."""

    def release_cached_memory(self) -> None:
        """Gives the allocator's unused blocks back to the driver."""

    def release_cached_pinned_memory(self) -> None:
        """Gives unused pinned RAM back to the system."""

    def reserved_bytes(self) -> int:
        """What torch's allocator holds on the card, used or not."""
        return 0

    def take_peak_bytes(self) -> int:
        """The most that torch reserved since the last call."""
        return 0

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def full_precision(self) -> AbstractContextManager[object]:
        """Float32 convolutions that repeat, and are not rounded to the ten bits that NVIDIA's default gives."""
        return nullcontext()

    @contextmanager
    def summing_in_float16(self) -> Iterator[None]:
        """Float16 matmuls keep their sums in float16, which a GeForce does twice as fast."""
        matmul = torch.backends.cuda.matmul
        matmul.allow_fp16_accumulation = True
        try:
            yield
        finally:
            matmul.allow_fp16_accumulation = False

    def pin(self, nbytes: int) -> torch.Tensor | None:
        """Page-locked bytes, or None if the system refuses."""
        return None

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a small result that is fetched at every step: torch reuses pinned memory, and fresh pages are slow."""
        on_host = self.start_to_host(tensor)
        self.wait_on_host(self.mark())
        return on_host

    def start_to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same without waiting. The result holds its values once a later `mark` has been passed."""
        pinned = self.pin(tensor.nbytes)
        if pinned is None:
            return tensor.cpu()
        return pinned.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)

    def new_stream(self) -> Any:
        """A stream for work that overlaps the main one's. The CPU has none."""
        return None

    def using(self, stream: Any) -> AbstractContextManager[object]:
        """A context in which work is queued on `stream`."""
        return nullcontext()

    def mark(self, stream: Any = None) -> Any:
        """A point in a stream's work; the computing stream's by default."""
        return None

    def wait_on_device(self, mark: Any, stream: Any = None) -> None:
        """Holds a stream's later work until the mark is passed."""

    def wait_on_host(self, mark: Any) -> None:
        """Blocks until the device has reached `mark`."""

    def record(self, work: Callable[[], object]) -> Callable[[], None] | None:
        """Records `work` without doing it, and returns one launch that does. None where that is not possible.

        `work` must have run before, and may not wait for the device or copy from the host.
        """
        return None


class Accelerator(Device):
    """A CUDA or Arc card."""

    is_gpu = True

    def __init__(self, kind: str, index: int) -> None:
        self._api: Any = getattr(torch, kind)
        self._api.set_device(index)
        self._pinning_works = True
        self.torch = torch.device(kind, index)
        self.name = self._api.get_device_name(index)
        if kind == "cuda":
            self.runs_triton = True
            self.has_wide_matmul = True
            self.has_efficient_attention = True
            # cuBLAS may otherwise add a matmul's parts up in float16, where they overflow.
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            properties = self._api.get_device_properties(index)
            self.cores = properties.multi_processor_count
            self.capability = 10 * properties.major + properties.minor
        self._recording_stream = self.new_stream()  # Always the same, as cuBLAS keeps a workspace for each.

    def card(self) -> Card:
        properties = self._api.get_device_properties(self.torch)
        total = properties.total_memory
        reserved = self.reserved_bytes()
        free = self._free_bytes()
        # Intel's figure may be the whole card, or may not move after an allocation.
        is_known = free is not None and free + reserved < total
        usable = (free or 0) + reserved if is_known else total - BLIND_RESERVE_BYTES
        has_bfloat16 = self.torch.type != "cuda" or properties.major >= 8
        return Card(str(self.torch), self.name, total, max(0, usable - MARGIN_BYTES), has_bfloat16)

    def _free_bytes(self) -> int | None:
        try:
            free: int = self._api.mem_get_info(self.torch)[0]
        except RuntimeError as error:
            return 0 if short_of(error) else None
        return free if free or self.torch.type == "cuda" else None

    def limit_memory(self, nbytes: int | None) -> None:
        total = self._api.get_device_properties(self.torch).total_memory
        self._api.set_per_process_memory_fraction(min(1.0, (nbytes or total) / total), self.torch)

    def release_cached_memory(self) -> None:
        self._api.empty_cache()

    def release_cached_pinned_memory(self) -> None:
        in_torch_2_11 = getattr(torch._C, "_host_emptyCache", None)  # Only for CUDA.
        if release := getattr(torch.accelerator, "empty_host_cache", in_torch_2_11):
            release()

    def reserved_bytes(self) -> int:
        return int(self._api.memory_reserved(self.torch))

    def take_peak_bytes(self) -> int:
        peak = int(self._api.max_memory_reserved(self.torch))
        self._api.reset_peak_memory_stats(self.torch)
        return peak

    def synchronize(self) -> None:
        self._api.synchronize(self.torch)

    def full_precision(self) -> AbstractContextManager[object]:
        if self.torch.type == "xpu":  # Its convolutions are oneDNN's, which are not rounded by default.
            return torch.backends.mkldnn.flags(enabled=True, deterministic=True, allow_tf32=None, fp32_precision=None)
        return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)

    def pin(self, nbytes: int) -> torch.Tensor | None:
        if self._pinning_works:
            try:
                return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
            except RuntimeError:
                self._pinning_works = False  # On Windows one refusal spoils the later tries.
        return None

    def new_stream(self) -> Any:
        return self._api.Stream(self.torch)

    def using(self, stream: Any) -> AbstractContextManager[object]:
        self._api.set_device(self.torch)  # A new thread starts on the first card.
        context: AbstractContextManager[object] = self._api.stream(stream)
        return context

    def mark(self, stream: Any = None) -> Any:
        return (stream or self._api.current_stream(self.torch)).record_event()

    def wait_on_device(self, mark: Any, stream: Any = None) -> None:
        (stream or self._api.current_stream(self.torch)).wait_event(mark)

    def wait_on_host(self, mark: Any) -> None:
        if mark is not None:
            mark.synchronize()

    def record(self, work: Callable[[], object]) -> Callable[[], None] | None:
        if self.torch.type != "cuda":
            return None
        # A recording has a memory pool of its own, and the allocator cannot free its cache while one is made.
        self.synchronize()
        self.release_cached_memory()
        graph = torch.cuda.CUDAGraph()
        try:
            with self.using(self._recording_stream):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        except RuntimeError:  # Out of memory, or a kernel that cannot be recorded: the work itself has run before.
            return None
        return graph.replay


def open_device(name: str | None = None) -> Device:
    """The device of that name, or else the first GPU, or else the CPU."""
    kind, index = find_device(name)
    return Device() if kind == "cpu" else Accelerator(kind, index)


def find_device(name: str | None) -> tuple[str, int]:
    """The kind and number of the named device, or of the first GPU that torch can use, or of the CPU."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # NVML's order.
    built_for = "cuda" if torch.version.cuda else "xpu" if torch.version.xpu else "cpu"
    # Intel's allocator reads this variable too, and not every Arc driver has the virtual memory that it needs.
    if built_for == "cuda" and sys.platform == "linux" and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    count = getattr(torch, built_for).device_count() if built_for != "cpu" else 0
    kind, index = parse_device(name) if name else (built_for if count else "cpu", 0)
    if kind != "cpu" and (kind != built_for or index >= count):
        raise BadInput(
            f"--device {name} is not available: torch {torch.__version__} sees {count} GPU(s). Leave --device out, "
            "or update the driver, delete .venv and start again to install the torch build for the card."
        )
    return kind, index
