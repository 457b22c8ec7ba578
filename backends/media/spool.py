"""Arrays of one shape that wait on disk, so that a long clip does not have to fit in RAM."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.files import naming_full_disk


class Spool:
    """Its file has no name, so nothing else can read it. It is read once."""

    def __init__(self, arrays: Iterable[NDArray[Any]] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.count = 0
        for array in arrays:
            self.append(array)

    def append(self, array: NDArray[Any]) -> None:
        """Writes one more to the end."""
        with naming_full_disk(Path(tempfile.gettempdir())):
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        self.count += 1
        self._shape = array.shape
        self._dtype = array.dtype

    def __iter__(self) -> Iterator[NDArray[Any]]:
        with self._file as file:
            file.seek(0)
            for _ in range(self.count):
                array = np.empty(self._shape, self._dtype)
                file.readinto(array.data)
                yield array
