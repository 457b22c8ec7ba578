"""Each model's default weights: their size, their licence, and how much of them is on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from backends.adapters import MODELS, adapter_for, parse_request
from backends.adapters.contract import Context, Download, HubFile
from backends.adapters.resolver import find_any_edition
from backends.engine.progress import Listener
from backends.files import replacing
from backends.store import hub, hub_cache
from backends.store.home import Home
from backends.store.model_store import ModelStore

EDITIONS = {"auto": "Smallest download", "none": "16-bit", "fp8": "FP8"}
"""By the quantization that picks each. Where two pick the same files, the earlier one names them."""


@dataclass(frozen=True)
class Entry:
    """One edition of a model's default weights."""

    model: str
    label: str
    licence: str
    downloads: tuple[Download, ...]
    missing: tuple[Download, ...]
    begun_bytes: int
    """What a download that was stopped has left of the missing files."""
    cached_bytes: int
    """What lies in the hub's cache, and not in an added folder."""
    quantization: str = "auto"
    """The setting that picks this edition."""

    @property
    def edition(self) -> str:
        return EDITIONS.get(self.quantization, self.quantization)

    @property
    def total_bytes(self) -> int:
        return sum(download.nbytes for download in self.downloads)

    @property
    def missing_bytes(self) -> int:
        return max(0, sum(download.nbytes for download in self.missing) - self.begun_bytes)


class Catalogue:
    def __init__(self, home: Home, quantization: str) -> None:
        """`quantization` picks each model's edition, as it does for a job."""
        self._home = home
        self._quantization = quantization
        self._store = ModelStore(home.models)

    def entries(self) -> list[Entry]:
        """`entry` for every model."""
        return [self.entry(model) for model in MODELS]

    def entry(self, model: str) -> Entry:
        """The files of the model's plainest job, with other editions' where the job would take those."""
        needs = self._needs(model, self._quantization, lambda _: None)
        downloads = tuple(dict.fromkeys(find_any_edition(download, self._store.find)[0] for download in needs))
        return self._entry(model, self._quantization, downloads)

    def editions(self, model: str) -> list[Entry]:
        """Each set of files that some quantization downloads for the model, the smallest first."""
        sets: dict[tuple[Download, ...], str] = {}
        for quantization in EDITIONS:
            sets.setdefault(self._needs(model, quantization, lambda _: None), quantization)
        editions = (self._entry(model, quantization, downloads) for downloads, quantization in sets.items())
        return sorted(editions, key=lambda edition: edition.total_bytes)

    def download(self, model: str, listener: Listener) -> None:
        """Fetches what the model's plainest job lacks."""
        hub.fetch(self.entry(model).missing, listener)
        # One file can show that another is needed, such as a tokenizer.
        hub.fetch(self._needs(model, self._quantization, self._store.find), listener)

    def download_edition(self, model: str, listener: Listener) -> None:
        """Fetches the quantization's own edition, even if another would serve."""
        needs = self._needs(model, self._quantization, lambda _: None)
        hub.fetch(self._entry(model, self._quantization, needs).missing, listener)
        self.download(model, listener)

    def remove(self, model: str) -> int:
        """Deletes `entry`'s files from the hub's cache, but for what another whole edition needs. Returns the bytes."""
        return self._delete(model, set(self.entry(model).downloads))

    def remove_edition(self, model: str) -> int:
        """The same for the quantization's own edition, and never one that serves in its place."""
        return self._delete(model, set(self._needs(model, self._quantization, lambda _: None)))

    def _delete(self, model: str, removed: set[Download]) -> int:
        any_edition = Catalogue(self._home, "auto")
        kept = [edition for other in MODELS for edition in self.editions(other)]
        kept += [any_edition.entry(other) for other in MODELS if other != model]
        needed = {
            download
            for edition in kept
            if not edition.missing and (edition.model != model or set(edition.downloads) != removed)
            for download in edition.downloads
        }
        return sum(map(hub_cache.delete, removed - needed))

    def _entry(self, model: str, quantization: str, downloads: tuple[Download, ...]) -> Entry:
        missing = tuple(download for download in downloads if self._store.find(download) is None)
        begun = sum(map(hub_cache.stored_bytes, missing))
        cached = sum(map(hub_cache.stored_bytes, downloads))
        licence = adapter_for(model).licence
        return Entry(model, MODELS[model], licence, downloads, missing, begun, cached, quantization)

    def _needs(self, model: str, quantization: str, find: Callable[[Download], Path | None]) -> tuple[Download, ...]:
        """With the Lightning LoRAs, which the presets use, and other editions' files, where a model has them."""
        adapter = adapter_for(model)
        fields = {"model": model} | adapter.plainest_request(model, self._picture())
        if adapter.defaults and "lightning_loras" in adapter.defaults(model, "official", False):
            fields["recipe"] = "lightning"
        context = Context(self._home.cache, quantization, find)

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
