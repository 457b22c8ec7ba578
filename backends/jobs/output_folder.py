"""Holding an output folder: one job at a time, with a hidden place in it to work in."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from backends.errors import BadInput
from backends.files import DiskFull, make_folder, naming_full_disk

HIDDEN_FOLDER = ".resume"
LOCK_FILE = "shoehorn.lock"


@dataclass(frozen=True)
class OutputFolder:
    """Anything in it may be the user's, even in the hidden folder."""

    path: Path

    @property
    def hidden(self) -> Path:
        return self.path / HIDDEN_FOLDER

    @property
    def private(self) -> Path:
        """Everything below here is Shoehorn's."""
        return self.hidden / "shoehorn"

    @property
    def staging(self) -> Path:
        """Where outputs are written before they are published."""
        return self.private / "out"

    def empty_staging(self) -> Path:
        """Clears away an earlier attempt's outputs, and returns the folder."""
        shutil.rmtree(self.staging, ignore_errors=True)
        make_folder(self.staging)
        return self.staging

    def clear_private(self) -> None:
        """For work that is finished."""
        shutil.rmtree(self.private, ignore_errors=True)


@contextmanager
def holding(path: Path) -> Iterator[OutputFolder]:
    """Refuses a folder that another job holds. Folders that were made only for the lock go with it."""
    folder = OutputFolder(path)
    if folder.hidden.is_symlink() or os.path.isfile(folder.hidden):
        raise in_the_way(folder.hidden)
    with ExitStack() as stack:
        new_folders = [each for each in (path, *path.parents) if not os.path.lexists(each)]
        stack.callback(_remove_if_empty, folder.hidden, *new_folders)
        lock = filelock.FileLock(folder.hidden / LOCK_FILE, timeout=0)
        try:
            with naming_full_disk(path):
                make_folder(folder.hidden)
                lock.acquire()
        except filelock.Timeout as error:
            raise BadInput(
                f"Another job or batch is writing to {path}. Wait for it, or choose another output folder."
            ) from error
        except DiskFull:
            raise
        except OSError as error:
            raise BadInput(f"Cannot write to {path}: {error.strerror}. Choose another output folder.") from error
        stack.callback(_let_go, lock)
        stack.callback(_remove_if_empty, folder.private)
        stack.callback(shutil.rmtree, folder.staging, ignore_errors=True)
        yield folder


def in_the_way(path: Path) -> BadInput:
    """The refusal for someone's file under a name that cannot be changed."""
    return BadInput(
        f"{path} is in the way, and Shoehorn did not make it. Move or rename it, or choose another output folder."
    )


def _let_go(lock: filelock.BaseFileLock) -> None:
    """The file is removed while it is held, so that nobody holds a removed one. Windows' lock removes its own."""
    with suppress(OSError):
        os.unlink(lock.lock_file)
    lock.release()


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
