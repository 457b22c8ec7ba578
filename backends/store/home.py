"""The folder that holds the queue, the caches and the outputs."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from backends.errors import BadInput
from backends.files import hidden_beside


@dataclass(frozen=True)
class Home:
    """Names what lies in the folder. Nothing is made until it is written."""

    root: Path

    @classmethod
    def find(cls, folder: str | None = None) -> "Home":
        """The given folder, else `SHOEHORN_HOME`, else the system's place for a program's data."""
        chosen = folder or os.environ.get("SHOEHORN_HOME") or platformdirs.user_data_dir("shoehorn", appauthor=False)
        return cls(Path(chosen).expanduser().resolve())

    def require_writable(self) -> None:
        """Refuses a folder that cannot be written. A full disk passes, and is named by the write that meets it."""
        try:
            self.cache.mkdir(parents=True, exist_ok=True)
            for folder in (self.root, self.cache):
                probe = hidden_beside(folder / "probe")  # On Windows, `tempfile` would try other names for hours.
                probe.touch()
                probe.unlink()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise BadInput(
                    f"Cannot write to Shoehorn's home folder {self.root}: {error.strerror}. "
                    "Make it writable, or name another with --home or SHOEHORN_HOME."
                ) from error

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def outputs(self) -> Path:
        return self.root / "outputs"

    @property
    def database(self) -> Path:
        return self.root / "queue.sqlite"

    @property
    def preferences(self) -> Path:
        return self.root / "preferences.json"

    @property
    def models(self) -> Path:
        return self.root / "models.json"

    @property
    def uploads(self) -> Path:
        return Path(os.path.abspath(os.environ.get("GRADIO_TEMP_DIR") or self.cache / "page"))

    @property
    def inputs(self) -> Path:
        return self.root / "inputs"

    @property
    def worker_log(self) -> Path:
        return self.root / "worker.log"

    def last_job(self) -> int:
        """The highest number that has a folder of results."""
        return max((int(path.name) for path in self.outputs.glob("[0-9]" * 6)), default=0)

    def output_of(self, job: int) -> Path:
        """The folder of a queued job's results."""
        return self.outputs / f"{job:06d}"
