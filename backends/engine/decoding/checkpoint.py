"""What a decoding loop has made so far, on disk: its tokens, and the rows that they added to the cache.

Reading the tokens again would round those rows differently, and the sampler would then take another turn.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from backends.engine.decoding.cache import KeyValueCache
from backends.engine.savepoint import load_tensors, save_tensors


class TokenCheckpoint:
    """Each save is a file of its own, holding only what is new."""

    def __init__(
        self,
        folder: Path,
        cache: KeyValueCache,
        prompt_lengths: Sequence[int],
        aside: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._folder = folder
        self._cache = cache
        self._aside = aside
        self._saved = 0
        self._first_rows = [start + length - 1 for start, length in zip(cache.starts, prompt_lengths, strict=True)]

    def restore(self, most: int) -> list[int]:
        """Fills the cache's rows after the prompts, and returns their tokens."""
        tokens: list[int] = []
        while (part := load_tensors(self._path())) and len(tokens) + len(part["tokens"]) <= most:
            tokens += part["tokens"].tolist()
            for name, rows in self._rows(len(tokens)):
                rows.copy_(part[name])
            self._saved = len(tokens)
        return tokens

    def save(self, tokens: Sequence[int]) -> None:
        """The device must have finished these. It may be working on later ones."""
        count = len(tokens)
        if count > self._saved:
            with self._aside():
                new = {"tokens": torch.tensor(tokens[self._saved :])}
                save_tensors(self._path(), new | dict(self._rows(count)))
            self._saved = count

    def _path(self) -> Path:
        return self._folder / f"{self._saved}.safetensors"

    def _rows(self, count: int) -> Iterator[tuple[str, Tensor]]:
        """Contiguous views, which copy with no memory of their own on the device."""
        for name, tensor in self._cache.tensors().items():
            for branch, first in enumerate(self._first_rows):
                for half, rows in enumerate(tensor[:, first + self._saved : first + count]):
                    yield f"{name}.{branch}.{half}", rows
