"""A clip's frames on disk without loss, as the steps of a job hand them on."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from backends.errors import BadInput, PlanOutdated
from backends.files import make_folder, naming_full_disk, read_json_object, write_json
from backends.media.images import is_whole_png, write_quick_png
from backends.media.video import Frame, flush_frames, frame_path, pump
from backends.threads import THREADS, mapped

FORMAT_VERSION = 1
MARKER = "complete.json"
READING_THREADS = min(2, THREADS)


class FrameStore:
    """A folder of quickly compressed PNGs, and a marker once all are there. Its name must say what is in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def is_complete(self) -> bool:
        return self._marked_count() is not None

    def __len__(self) -> int:
        """The frames that are whole, up to the first that is not."""
        count = self._marked_count()
        if count is not None:
            return count
        return next(index for index in itertools.count() if not is_whole_png(frame_path(self.folder, index)))

    def fill(self, frames_from: Callable[[int], Iterable[Frame]]) -> None:
        """Saves `frames_from(done)`, where `done` frames are left from an interrupted call. Then it is complete."""
        if self.is_complete:
            return
        done = len(self)
        with naming_full_disk(self.folder):
            make_folder(self.folder)
            added = pump(frames_from(done), lambda index, frame: self._write(done + index, frame), THREADS)
            flush_frames(self.folder)
            write_json(self.folder / MARKER, {"version": FORMAT_VERSION, "frames": done + added})

    def frames(self, indices: Iterable[int] | None = None) -> Iterator[Frame]:
        """All of them, or some in any order. A few are read ahead on other threads."""
        return mapped(self.frame, range(len(self)) if indices is None else indices, READING_THREADS)

    def frame(self, index: int) -> Frame:
        """[height, width, 3] in RGB."""
        pixels = None
        with suppress(FileNotFoundError, cv2.error):
            pixels = cv2.imdecode(np.fromfile(frame_path(self.folder, index), np.uint8), cv2.IMREAD_COLOR)
        if pixels is None:
            raise self._lost(index)
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels), np.uint8)

    def _write(self, index: int, frame: Frame) -> None:
        write_quick_png(frame, frame_path(self.folder, index))

    def _marked_count(self) -> int | None:
        try:
            marker = read_json_object(self.folder / MARKER)
        except BadInput:
            return None
        count = marker.get("frames")
        return count if marker.get("version") == FORMAT_VERSION and isinstance(count, int) else None

    def _lost(self, index: int) -> PlanOutdated:
        """Without its marker, the next try makes the frames again from the lost one on."""
        (self.folder / MARKER).unlink(missing_ok=True)
        return PlanOutdated(f"{frame_path(self.folder, index)} was removed or damaged. Run the job again.")
