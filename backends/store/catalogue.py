"""Each model's default weights: their size, their licence, and how much of them is on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from backends.adapters import MODELS, adapter_for, parse_request
from backends.adapters.contract import Context, Download, HubFile
from backends.engine.progress import Listener
from backends.files import replacing
from backends.store import hub, hub_cache
from backends.store.home import Home
from backends.store.model_store import ModelStore


@dataclass(frozen=True)
class Entry:
    model: str
    label: str
    licence: str
    downloads: tuple[Download, ...]
    missing: tuple[Download, ...]
    begun_bytes: int
    """What a download that was stopped has left of the missing files."""
    cached_bytes: int
    """What lies in the hub's cache, and not in an added folder."""

    @property
    def total_bytes(self) -> int:
        return sum(download.nbytes for download in self.downloads)

    @property
    def missing_bytes(self) -> int:
        return max(0, sum(download.nbytes for download in self.missing) - self.begun_bytes)


class Catalogue:
    def __init__(self, home: Home, quantization: str) -> None:
        """`quantization` picks each model's edition, as it does for a job."""
        self._home, self._quantization, self._store = home, quantization, ModelStore(home.models)

    def entries(self) -> list[Entry]:
        return [self.entry(model) for model in MODELS]

    def entry(self, model: str) -> Entry:
        """What the model's plainest job would download on an empty machine."""
        downloads = self._needs(model, lambda _: None)
        missing = tuple(download for download in downloads if self._store.find(download) is None)
        begun, cached = (sum(map(hub_cache.stored_bytes, some)) for some in (missing, downloads))
        return Entry(model, MODELS[model], adapter_for(model).licence, downloads, missing, begun, cached)

    def download(self, model: str, listener: Listener) -> None:
        """One file can show that another is needed, such as a tokenizer."""
        hub.fetch(self.entry(model).missing, listener)
        hub.fetch(self._needs(model, self._store.find), listener)

    def remove(self, model: str) -> int:
        """Deletes its files from the hub's cache, but for those of another whole model. Returns the bytes."""
        needed = {
            download
            for other in self.entries()
            if other.model != model and not other.missing
            for download in other.downloads
        }
        return sum(map(hub_cache.delete, set(self.entry(model).downloads) - needed))

    def _needs(self, model: str, find: Callable[[Download], Path | None]) -> tuple[Download, ...]:
        """With the Lightning LoRAs, which the presets use, and other editions' files, where a model has them."""
        adapter = adapter_for(model)
        fields = {"model": model} | adapter.plainest_request(model, self._picture())
        if adapter.defaults and "lightning_loras" in adapter.defaults(model, "official", False):
            fields["recipe"] = "lightning"
        context = Context(self._home.cache, self._quantization, find)

        def downloads(**more: str) -> Sequence[Download]:
            return adapter.prepare(parse_request(fields | more, self._home.root), context).downloads

        own = (each for recipe in adapter.editions for each in downloads(recipe=recipe) if isinstance(each, HubFile))
        return (*downloads(), *own)

    def _picture(self) -> Path:
        path = self._home.cache / "blank.png"
        if not path.exists():
            with replacing(path) as partial:
                Image.new("RGB", (1280, 720)).save(partial, "PNG")
        return path
