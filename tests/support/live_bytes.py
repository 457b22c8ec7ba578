"""Counts the bytes of every tensor that an operation returns, until it is freed."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    def __init__(self, is_counted=lambda tensor: True):
        super().__init__()
        self.live = 0
        self.phase = None
        self.peaks = {}
        self._is_counted = is_counted
        self._sizes = {}
        self._before = 0

    def enter(self, progress):
        if progress.phase != self.phase:
            self.phase = progress.phase
            self._before = self.live

    def _free(self, key):
        self.live -= self._sizes.pop(key)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and id(storage := leaf.untyped_storage()) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes() if self._is_counted(leaf) else 0
                self.live += self._sizes[id(storage)]
                weakref.finalize(storage, self._free, id(storage))
        if self.phase:
            self.peaks[self.phase] = max(self.peaks.get(self.phase, 0), self.live - self._before)
        return result
