"""The added folders' weights, sorted by what their tensors are: for pickers, the LoRA library and `models`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from backends.adapters.components.file_names import named_expert, pair_name, pair_up
from backends.adapters.recognition import checkpoint_around
from backends.store.examination import Listed, examine_all
from backends.store.home import Home
from backends.store.lora_notes import picture_of, trigger_words_beside
from backends.store.model_store import ModelStore


@dataclass(frozen=True)
class LoraEntry:
    """One LoRA as a user thinks of it: a file, or the two halves of a pair."""

    name: str
    files: tuple[Listed, ...]
    """The high-noise half first."""
    trigger_words: tuple[str, ...]
    picture: Path | None

    @property
    def models(self) -> tuple[str, ...]:
        return self.files[0].models

    @property
    def title(self) -> str:
        return self.files[0].title

    @property
    def encoding(self) -> str:
        return self.files[0].encoding

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files)

    @property
    def note(self) -> str:
        if len(self.files) == 2 or self.files[0].expert not in ("high", "low"):
            return ""
        missing = "low" if self.files[0].expert == "high" else "high"
        return f"It is for the {self.files[0].expert}-noise expert. No {missing}-noise half was found."


class Inventory:
    """A snapshot. `inventory_of` gives a new one after a folder is added, removed or scanned again."""

    def __init__(self, files: Iterable[Listed]) -> None:
        self.files = _with_checkpoints([_with_expert(file) for file in files])

    def of_kind(self, kind: str, model: str | None = None) -> list[Listed]:
        """What can be a request's "checkpoint", a "lora", or one of its "files", by name."""
        found = [file for file in self.files if kind in file.kinds and model in (None, *file.models)]
        return sorted(found, key=lambda file: (file.name.casefold(), file.path))

    def unusable(self) -> list[Listed]:
        """Each has its reason."""
        return [file for file in self.files if file.reason]

    def other_half(self, path: Path) -> Path | None:
        """The partner of an expert, or of half a LoRA."""
        return self._halves.get(path)

    def loras(self) -> list[LoraEntry]:
        """By name, with a pair as one."""
        return self._loras

    @cached_property
    def _halves(self) -> dict[Path, Path]:
        groups: dict[object, dict[str, list[Path]]] = {}
        for file in self.files:
            if file.expert in ("high", "low"):
                groups.setdefault((file.kinds, file.models), {"high": [], "low": []})[file.expert].append(file.path)
        pairs = {high: low for group in groups.values() for high, low in pair_up(group["high"], group["low"]).items()}
        return pairs | {low: high for high, low in pairs.items()}

    @cached_property
    def _loras(self) -> list[LoraEntry]:
        files = {file.path: file for file in self.of_kind("lora")}
        entries = []
        for path, file in files.items():
            other = self.other_half(path)
            if other is None or file.expert == "high":
                entries.append(_lora_entry((file, files[other]) if other else (file,)))
        return sorted(entries, key=lambda entry: entry.name.casefold())


def inventory_of(home: Home) -> Inventory:
    """Reads the header of each file that is new or has changed since the last time."""
    status = home.models.stat() if home.models.exists() else None
    return _inventory(home, status and (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=1)
def _inventory(home: Home, _stamp: object) -> Inventory:
    paths = [path for files in ModelStore(home.models).folders().values() for path in files]
    return Inventory(examine_all(paths, home.cache / "inventory.json"))


def _with_expert(file: Listed) -> Listed:
    named = named_expert(file.path) if file.has_experts and not file.expert else None
    return replace(file, expert=named.expert) if named else file


def _with_checkpoints(files: Sequence[Listed]) -> list[Listed]:
    """Adds an entry for each whole model's folder. Its other parts serve through it, so none is called unusable."""
    folders = {file.path: checkpoint_around(file.path) for file in files}
    checkpoints: dict[Path, Listed] = {}
    for file in files:
        if (folder := folders[file.path]) and file.kinds == ("transformer",) and folder not in checkpoints:
            nbytes = sum(other.nbytes for other in files if folders[other.path] == folder)
            title = f"{file.title.removesuffix(' transformer')} folder"
            checkpoints[folder] = Listed(folder, nbytes, ("checkpoint",), file.models, title, file.encoding)
    kept = [file for file in files if not (file.is_foreign and folders[file.path] in checkpoints)]
    return [*kept, *checkpoints.values()]


def _lora_entry(files: tuple[Listed, ...]) -> LoraEntry:
    first = files[0]
    is_named_by_folder = first.name != first.path.name
    name = pair_name(first.path) if len(files) == 2 or is_named_by_folder else first.path.stem
    words = (word for file in files for word in trigger_words_beside(file.path) or file.trigger_words)
    pictures = (picture_of(file.path.parent, (file.path.stem, name)) for file in files)
    return LoraEntry(name, files, tuple(dict.fromkeys(words)), next(filter(None, pictures), None))
