"""A pass over the blocks that is the same at every step, so that it can be recorded once and replayed."""

from collections.abc import Callable

from backends.engine.devices.device import Device
from backends.engine.streaming.block import Block
from backends.engine.streaming.store import BlockStore


class RepeatedPass:
    """`body` gets each layer's number and block. It must read and write the same tensors in every pass."""

    def __init__(self, store: BlockStore, body: Callable[[int, Block], None], device: Device, record: bool) -> None:
        self._store, self._body, self._device = store, body, device
        self._wants_recording = record and store.is_resident
        self._replay: Callable[[], None] | None = None

    @property
    def is_recorded(self) -> bool:
        return self._replay is not None

    def __call__(self, report: Callable[[float], None], is_last: bool) -> None:
        if self._replay:
            self._replay()
            report(1.0)
            return
        for layer, (done, block) in enumerate(self._store.sweep(is_last)):
            self._body(layer, block)
            report(done)
        if self._wants_recording and not is_last:  # That pass loaded the blocks and compiled the kernels.
            self._wants_recording, self._replay = False, self._device.record(self._whole_pass)

    def close(self) -> None:
        """Frees the recording's memory, and the model's, which `body` refers to."""
        self._replay = None
        del self._body

    def _whole_pass(self) -> None:
        for layer, block in enumerate(self._store.resident_blocks()):
            self._body(layer, block)
