"""What SAM 2 remembers of its latest frames, kept on disk so that tracking can go on after an interruption."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from backends.engine.savepoint import load_tensors, save_tensors
from backends.media.video import WAITING_FRAMES

REMEMBERED = ("maskmem_features", "object_pointer")


class TrackerMemory:
    """One file for each frame, written while the next is tracked. The first frame needs none: it is run again."""

    def __init__(self, folder: Path, session: Any, reach: int) -> None:
        """The model looks back at most `reach` frames."""
        self._folder = folder
        self._session = session
        self._reach = reach
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._writing: Future[None] | None = None

    def __enter__(self) -> "TrackerMemory":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def keep(self, index: int) -> None:
        """Saves what the model remembers of the frame that it has just tracked."""
        outputs = [each["non_cond_frame_outputs"][index] for each in self._session.output_dict_per_obj.values()]
        tensors = {name: torch.stack([each[name].cpu() for each in outputs]) for name in REMEMBERED}
        if self._writing:
            self._writing.result()
        self._writing = self._thread.submit(self._write, index, tensors)

    def restore(self, wanted: int) -> int:
        """After the first frame has run. Returns the frame to go on with, which is `wanted` if the files allow."""
        for start in (wanted, wanted - 1):  # A frame's picture may have been written before its memory.
            saved = {index: load_tensors(self._path(index)) for index in range(max(1, start - self._reach), start)}
            if saved and all(saved.values()):
                for index, tensors in saved.items():
                    self._recall(index, tensors or {})
                return start
        return 1

    def _recall(self, index: int, tensors: dict[str, Tensor]) -> None:
        for number, outputs in self._session.output_dict_per_obj.items():
            first = outputs["cond_frame_outputs"][0]
            recalled = {name: tensors[name][number].to(first[name].dtype) for name in REMEMBERED}
            # The positions are the same in every frame.
            outputs["non_cond_frame_outputs"][index] = recalled | {"maskmem_pos_enc": first["maskmem_pos_enc"]}

    def _write(self, index: int, tensors: dict[str, Tensor]) -> None:
        save_tensors(self._path(index), tensors)
        # Pictures that still wait to be written would be made again, from the frames before them.
        self._path(index - self._reach - WAITING_FRAMES - 1).unlink(missing_ok=True)

    def _path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"
