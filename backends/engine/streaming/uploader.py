"""Carries bytes from files or host copies to the device, through a small pinned ring, on its own threads."""

import queue
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import torch

from backends.engine.devices.device import Device
from backends.engine.planning.demand import RING_SLABS, SLAB_BYTES
from backends.engine.weights.host import TORCH_TYPES, fill
from backends.engine.weights.layout import Layout

READERS = 4  # One thread reads the page cache at under a third of four threads' rate.


@dataclass
class HostCopy:
    """A block kept in system RAM, filled when it is first uploaded.

    It is held in slabs because torch rounds each pinned allocation up to a power of two.
    """

    pinned: bool
    slabs: dict[int, torch.Tensor] = field(default_factory=dict)


@dataclass
class Upload:
    """Copies under way into one device buffer."""

    layout: Layout
    buffer: torch.Tensor
    stream: Any
    pieces: list[Future[None]]

    def finish(self, device: Device) -> torch.Tensor:
        """Orders the device's computing after the copies, and gives them their types. Call it once."""
        for piece in self.pieces:
            piece.result()
        device.wait_on_device(device.mark(self.stream))
        for cast_in_place in self.layout.casts:
            run = self.buffer[cast_in_place.start : cast_in_place.stop]
            run.view(TORCH_TYPES[cast_in_place.held_type]).copy_(run.view(TORCH_TYPES[cast_in_place.type]))
        return self.buffer

    def abandon(self) -> None:
        """Cancels the pieces that have not begun, and waits for the others."""
        for piece in self.pieces:
            piece.cancel()
        wait(self.pieces)


class Uploader:
    """One for the process, shared by every phase."""

    def __init__(self, device: Device, slab_bytes: int = SLAB_BYTES) -> None:
        self.device = device
        self.pinned_bytes = 0
        self._slab_bytes = slab_bytes
        self._lock = threading.RLock()
        self._pool = ThreadPoolExecutor(READERS, thread_name_prefix="upload")
        self._stream = device.new_stream()
        self._ring: queue.SimpleQueue[tuple[torch.Tensor, Any]] = queue.SimpleQueue()
        self.resize_ring(RING_SLABS)

    def resize_ring(self, slabs: int) -> None:
        """Between uploads. The slabs are pinned at once, because pinning can fail when the card is nearly full."""
        while self.device.is_gpu and self._ring.qsize() < slabs:
            self._ring.put((self._host_bytes(self._slab_bytes, pinned=True), None))
        while self._ring.qsize() > slabs:
            self.device.wait_on_host(self._ring.get()[1])

    def start(self, layout: Layout, buffer: torch.Tensor, stream: Any = None, copy: HostCopy | None = None) -> Upload:
        """Begins to fill `buffer` once the computing that is already queued has let go of it."""
        stream = stream or self._stream
        self.device.wait_on_device(self.device.mark(), stream)
        starts = range(0, layout.nbytes, self._slab_bytes)
        if copy and len(copy.slabs) == len(starts) and copy.pinned:
            # Nothing to read: handing these to other threads would only add their latency.
            with self.device.using(stream):
                for start, slab in copy.slabs.items():
                    buffer[start : start + len(slab)].copy_(slab, non_blocking=True)
            return Upload(layout, buffer, stream, [])
        pieces = [self._pool.submit(self._send, layout, at, buffer, stream, copy) for at in starts]
        return Upload(layout, buffer, stream, pieces)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _send(self, layout: Layout, start: int, buffer: torch.Tensor, stream: Any, copy: HostCopy | None) -> None:
        target = buffer[start : min(start + self._slab_bytes, layout.nbytes)]
        with self.device.using(stream):
            source = self._kept_slab(copy, layout, start, len(target)) if copy else None
            if source is not None and (not self.device.is_gpu or source.is_pinned()):
                target.copy_(source, non_blocking=True)
            elif not self.device.is_gpu:
                fill(target, layout, start)
            else:
                slab, in_use = self._ring.get()
                try:
                    self.device.wait_on_host(in_use)
                    staged = slab[: len(target)]
                    if source is None:
                        fill(staged, layout, start)
                    else:
                        staged.copy_(source)
                    target.copy_(staged, non_blocking=True)
                    in_use = self.device.mark(stream)
                finally:
                    self._ring.put((slab, in_use))

    def _kept_slab(self, copy: HostCopy, layout: Layout, start: int, nbytes: int) -> torch.Tensor:
        if start not in copy.slabs:
            slab = self._host_bytes(nbytes, copy.pinned)
            if not (self.device.is_gpu and slab.is_pinned()):
                copy.pinned = False
            fill(slab, layout, start)
            copy.slabs[start] = slab
        return copy.slabs[start]

    def _host_bytes(self, nbytes: int, pinned: bool) -> torch.Tensor:
        tensor = self.device.pin(nbytes) if pinned else None
        if tensor is None:
            return torch.empty(nbytes, dtype=torch.uint8)
        rounded = 1 << (nbytes - 1).bit_length()
        self._count_pinned(rounded)
        weakref.finalize(tensor, self._count_pinned, -rounded)
        return tensor

    def _count_pinned(self, change: int) -> None:
        with self._lock:
            self.pinned_bytes += change
