"""The folder that holds the queue, the caches and the outputs."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def find(cls, folder: str | None = None) -> "Home":
        chosen = folder or os.environ.get("SHOEHORN_HOME") or platformdirs.user_data_dir("shoehorn", appauthor=False)
        return cls(Path(chosen).expanduser().resolve())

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
        return self.outputs / f"{job:06d}"
