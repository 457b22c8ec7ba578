"""Each model's default weights: their size, their licence, and how much of them is on disk."""

from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from backends.adapters import MODELS, adapter_for, parse_request
from backends.adapters.contract import Context, Download, HubFile
from backends.engine.progress import Listener
from backends.files import replacing
from backends.jobs import hub
from backends.jobs.home import Home
from backends.jobs.model_store import ModelStore


@dataclass(frozen=True)
class Entry:
    model: str
    label: str
    licence: str
    downloads: tuple[Download, ...]
    missing: tuple[Download, ...]

    @property
    def total_bytes(self) -> int:
        return sum(download.nbytes for download in self.downloads)

    @property
    def missing_bytes(self) -> int:
        return sum(download.nbytes for download in self.missing)


class Catalogue:
    def __init__(self, home: Home, quantization: str) -> None:
        """`quantization` picks each model's edition, as it does for a job."""
        self._home, self._quantization, self._store = home, quantization, ModelStore(home.models)

    def entries(self) -> list[Entry]:
        return [self.entry(model) for model in MODELS]

    def entry(self, model: str) -> Entry:
        """What the model's plainest job would download on an empty machine."""
        adapter = adapter_for(model)
        request = parse_request({"model": model} | adapter.plainest_request(model, self._picture()), self._home.root)
        downloads = tuple(
            adapter.prepare(request, Context(self._home.cache, self._quantization, lambda _: None)).downloads
        )
        missing = tuple(download for download in downloads if self._store.find(download) is None)
        return Entry(model, MODELS[model], adapter.licence, downloads, missing)

    def download(self, model: str, listener: Listener) -> None:
        hub.fetch(self.entry(model).missing, listener)

    def remove(self, model: str) -> int:
        """Deletes its files from the hub's cache, but for those of another whole model. Returns the bytes."""
        needed = {
            download
            for other in self.entries()
            if other.model != model and not other.missing
            for download in other.downloads
        }
        freed = 0
        for download in set(self.entry(model).downloads) - needed:
            if found := hub.find(download):
                files = (
                    [found]
                    if isinstance(download, HubFile)
                    else [path for each in download.patterns for path in found.glob(each)]
                )
                freed += sum(map(hub.delete, dict.fromkeys(files)))
        return freed

    def _picture(self) -> Path:
        path = self._home.cache / "blank.png"
        if not path.exists():
            with replacing(path) as partial:
                Image.new("RGB", (1280, 720)).save(partial, "PNG")
        return path
