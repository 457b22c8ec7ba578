"""A pass over the blocks that is the same at every step, so that it can be recorded once and replayed."""

from collections.abc import Callable

from backends.engine.devices.device import Device
from backends.engine.streaming.block import Block
from backends.engine.streaming.store import BlockStore

Body = Callable[[int, Block], None]
"""Gets each layer's number and block. It must read and write the same tensors in every pass."""


class RepeatedPass:
    """Runs `body` for each block, as a recorded graph where it can."""

    def __init__(self, store: BlockStore, body: Body, device: Device, may_record: bool) -> None:
        self._store = store
        self._body = body
        self._device = device
        self._may_record = may_record and store.is_resident
        self._replay: Callable[[], None] | None = None

    @property
    def is_recorded(self) -> bool:
        return self._replay is not None

    def __call__(self, report: Callable[[float], None] | None = None, is_last: bool = False) -> None:
        if self._replay:
            self._replay()
            if report:
                report(1.0)
            return
        for layer, (done, block) in enumerate(self._store.sweep(is_last)):
            self._body(layer, block)
            if report:
                report(done)
        if self._may_record and not is_last:  # That pass loaded the blocks and compiled the kernels.
            self._replay = self._device.record(self._whole_pass)
            self._may_record = self.is_recorded

    def forget(self) -> None:
        """For when the body's shapes change."""
        if self._replay:
            self._replay = None
            self._device.release_cached_memory()  # The next pass cannot use the recording's own pool.

    def close(self) -> None:
        """Frees the recording's memory, and the model's, which the body refers to."""
        self.forget()
        del self._body

    def _whole_pass(self) -> None:
        for layer, block in enumerate(self._store.resident_blocks()):
            self._body(layer, block)
