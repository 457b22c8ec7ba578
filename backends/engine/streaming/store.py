"""Hands out a model's blocks in order: the resident ones, and the rest through two slots in turn."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from backends.engine.kernels.plain import Kernels
from backends.engine.planning.demand import SLOTS, streamed_blocks
from backends.engine.planning.plan import Placement
from backends.engine.streaming.block import Block
from backends.engine.streaming.uploader import HostCopy, Upload, Uploader
from backends.engine.weights.layout import Layout
from backends.engine.weights.stored import Weights

RUN_AHEAD_BLOCKS = 2
"""How far the host may get ahead of the device, so that progress is true and cancel is prompt."""


class BlockStore:
    """A model's blocks, placed on the card, in RAM or on disk."""

    def __init__(self, blocks: Sequence[Weights], placement: Placement, uploader: Uploader, kernels: Kernels) -> None:
        self._uploader = uploader
        self._device = uploader.device
        self._kernels = kernels
        self._layouts = [Layout(block) for block in blocks]
        streamed = streamed_blocks(len(blocks), placement.resident)
        self._resident = {
            index: self._allocate(layout.nbytes) for index, layout in enumerate(self._layouts) if index not in streamed
        }
        self._unloaded = set(self._resident)
        self._copies = {
            index: HostCopy(pinned=rank < placement.pinned) for rank, index in enumerate(streamed[: placement.in_ram])
        }
        slot_bytes = max((self._layouts[index].nbytes for index in streamed), default=0)
        # A stream for each slot, so that waiting for one block does not wait for the next as well.
        self._free_slots = deque((self._allocate(slot_bytes), self._device.new_stream()) for _ in streamed[:SLOTS])
        self._uploads: deque[Upload] = deque()
        self._computing: deque[Any] = deque()
        self._requested = 0  # Blocks are counted on from pass to pass.
        self._served = 0

    @property
    def is_resident(self) -> bool:
        """Whether every block stays on the card."""
        return len(self._resident) == len(self._layouts)

    def resident_blocks(self) -> list[Block]:
        """Every block at once, where none is streamed and a pass has loaded them."""
        assert not self._unloaded
        return [Block(layout, self._resident[index], self._kernels) for index, layout in enumerate(self._layouts)]

    def sweep(self, is_last: bool = False) -> Iterator[tuple[float, Block]]:
        """One pass: each block, valid until the next is asked for, with the share of the pass that it completes.

        Unless this pass is the last, the next one's first blocks load while it ends.
        """
        count = len(self._layouts)
        horizon = self._served + count * (1 if is_last else 2)
        for index, layout in enumerate(self._layouts):
            self._request_until(horizon)
            slot = None
            if index not in self._resident:
                slot = self._uploads[0].finish(self._device), self._uploads.popleft().stream
            elif index in self._unloaded:
                self._uploads[0].finish(self._device)
                self._uploads.popleft()
                self._unloaded.remove(index)
            block = Block(layout, slot[0] if slot else self._resident[index], self._kernels)
            yield (index + 1) / count, block
            block.release()
            self._served += 1
            if slot:
                self._free_slots.append(slot)
                self._request_until(horizon)
            self._computing.append(self._device.mark())
            if len(self._computing) > RUN_AHEAD_BLOCKS:
                self._device.wait_on_host(self._computing.popleft())

    def close(self) -> None:
        """Stops the uploads, and lets go of every buffer."""
        for upload in self._uploads:
            upload.abandon()
        self._device.synchronize()
        for held in (self._uploads, self._resident, self._copies, self._free_slots):
            held.clear()

    def _request_until(self, horizon: int) -> None:
        """Starts uploads in the order of use, as far ahead as there is room for them."""
        while self._requested < horizon:
            lap, index = divmod(self._requested, len(self._layouts))
            if index not in self._resident:
                if not self._free_slots:
                    return
                buffer, stream = self._free_slots.popleft()
                self._uploads.append(
                    self._uploader.start(self._layouts[index], buffer, stream, self._copies.get(index))
                )
            elif lap == 0:
                self._uploads.append(self._uploader.start(self._layouts[index], self._resident[index]))
            self._requested += 1

    def _allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device.torch)
