"""Weights that are on this machine already: in the hub's cache, or in folders that the user has added."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from backends.adapters.contract import Download, HubFile
from backends.errors import BadInput
from backends.files import read_json_object, write_json
from backends.store import comfy_paths, hub_cache

FORMAT_VERSION = 1
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".pth", ".pt", ".ckpt")
PROGRAM_FOLDERS = ("site-packages", "node_modules", "__pycache__")
"""ComfyUI's own folder holds a Python, whose .pth files are no weights."""
MAX_DEPTH = 8
MAX_ENTRIES = 500_000
SIZE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Addition:
    """What adding a folder, or ComfyUI's list of folders, has found."""

    folders: dict[Path, list[Path]]
    """The weight files of each folder that has some."""
    notices: list[str]

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(path for files in self.folders.values() for path in files))


@dataclass(frozen=True)
class _Listing:
    folders: dict[Path, list[Path]]

    @cached_property
    def files_by_name(self) -> dict[str, list[Path]]:
        return _by_name(path for files in self.folders.values() for path in files)

    @cached_property
    def parents_by_name(self) -> dict[str, list[Path]]:
        nearest = dict.fromkeys(path.parent for files in self.folders.values() for path in files)
        return _by_name(dict.fromkeys(parent for folder in nearest for parent in (folder, *folder.parents)))


def _by_name(paths: Iterable[Path]) -> dict[str, list[Path]]:
    named: dict[str, list[Path]] = {}
    for path in paths:
        named.setdefault(path.name.casefold(), []).append(path)
    return named


@lru_cache(maxsize=1)
def _read_listing(path: Path, _stamp: object) -> _Listing:
    """Kept until the file changes: each verdict looks up several files, among thousands."""
    stored = read_json_object(path)
    if stored.get("version") != FORMAT_VERSION or not isinstance(stored.get("folders"), dict):
        raise BadInput(f"{path} is damaged, or from a newer Shoehorn. Update, or delete it and add the folders again.")
    return _Listing(
        {Path(folder): [Path(folder, name) for name in names] for folder, names in stored["folders"].items()}
    )


class ModelStore:
    """Added folders are only ever read. Their files are listed when they are added, and again by `rescan`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def folders(self) -> dict[Path, list[Path]]:
        """Each added folder's weight files."""
        return dict(self._listing().folders)

    def _listing(self) -> _Listing:
        if not self._path.exists():
            return _Listing({})
        stat = self._path.stat()
        return _read_listing(self._path, (stat.st_ino, stat.st_mtime_ns, stat.st_size))

    def add(self, folder: Path) -> list[Path]:
        """`add_with_notices`, for a caller that needs only the files."""
        return self.add_with_notices(folder).files

    def add_with_notices(self, path: Path) -> Addition:
        """Adds a folder with those that ComfyUI's extra_model_paths.yaml in it names, or those of such a file."""
        notices: list[str] = []
        if os.path.isdir(path):
            wanted = [path]
            for config in comfy_paths.configs_of(path):
                try:
                    wanted += comfy_paths.read_folders(config, notices)
                except BadInput as error:  # The folder itself is still of use.
                    notices.append(str(error))
        elif os.path.isfile(path) and path.suffix.lower() in comfy_paths.SUFFIXES:
            wanted = comfy_paths.read_folders(path, notices)
        else:
            raise BadInput(
                f"{path} is not a folder. Give one that holds weights, such as ComfyUI's models folder, "
                f"or ComfyUI's {comfy_paths.NAME}."
            )
        outermost = [folder for folder in wanted if not any(other in folder.parents for other in wanted)]
        found = {folder: files for folder in dict.fromkeys(outermost) if (files := sorted(_weight_files(folder)))}
        if not found:
            where = "holds no" if os.path.isdir(path) else "names no folder with"
            raise BadInput(" ".join([f"{path} {where} .safetensors, .gguf or .pth files. Check the path.", *notices]))
        self._save(self.folders() | found)
        return Addition(found, notices)

    def remove(self, folder: Path) -> bool:
        """Whether it had been added."""
        folders = self.folders()
        self._save({other: files for other, files in folders.items() if other != folder})
        return folder in folders

    def rescan(self) -> None:
        """A folder that is away, as on an unplugged disk, keeps its list."""
        if folders := self.folders():
            self._save(
                {
                    folder: sorted(_weight_files(folder)) if folder.is_dir() else files
                    for folder, files in folders.items()
                }
            )

    def find(self, download: Download) -> Path | None:
        """Where a published file or folder lies on this machine."""
        return hub_cache.find(download) or next(self._matches(download), None)

    def _matches(self, download: Download) -> Iterator[Path]:
        listing = self._listing()
        if isinstance(download, HubFile):
            # The size tells a whole file from one that was cut short, and from another of the same name.
            named = filter(Path.is_file, listing.files_by_name.get(Path(download.name).name.casefold(), ()))
            yield from (
                path for path in named if abs(path.stat().st_size - download.nbytes) <= SIZE_TOLERANCE * download.nbytes
            )
            return
        branch = "" if download.revision == "main" else download.revision.removeprefix("diffusers/")
        name = download.repo.partition("/")[2].casefold()
        cached = hub_cache.folder_name(download.repo)
        copies = [parent / branch for parent in listing.parents_by_name.get(name, ())]
        # Another Hugging Face cache, whose small files say which snapshot each branch is.
        references = (
            parent / "refs" / download.revision for parent in listing.parents_by_name.get(cached.casefold(), ())
        )
        copies += [
            path.parents[download.revision.count("/") + 1] / "snapshots" / path.read_text().strip()
            for path in references
            if path.is_file()
        ]
        yield from (folder for folder in copies if hub_cache.is_whole(folder, download))

    def _save(self, folders: dict[Path, list[Path]]) -> None:
        names = {
            str(folder): [path.relative_to(folder).as_posix() for path in files] for folder, files in folders.items()
        }
        write_json(self._path, {"version": FORMAT_VERSION, "folders": names})


def _weight_files(folder: Path) -> Iterator[Path]:
    """Links are followed, since people link their model folders to a larger disk."""
    seen = {os.path.realpath(folder)}
    entries = 0
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        entries += len(names) + len(subfolders)
        if entries > MAX_ENTRIES:
            raise BadInput(f"{folder} holds over {MAX_ENTRIES:,} files. Add the subfolder that has the weights.")
        is_deepest = len(Path(parent).relative_to(folder).parts) >= MAX_DEPTH
        real = {
            os.path.realpath(Path(parent, name)): name
            for name in subfolders
            if not (is_deepest or name.startswith(".") or name in PROGRAM_FOLDERS)
        }
        subfolders[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        yield from (
            Path(parent, name) for name in names if name.lower().endswith(WEIGHT_SUFFIXES) and not name.startswith(".")
        )
