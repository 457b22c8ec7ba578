"""The Hugging Face cache, which other tools share: what it holds, and how a file enters and leaves it."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, try_to_load_from_cache

from backends.adapters.contract import Download, HubFile, HubFolders
from backends.errors import BadInput
from backends.files import digest, disk_free_bytes, read_json_object, rename, replacing


def root() -> Path:
    """Where `HF_HOME` and the hub's other variables put it."""
    return Path(constants.HF_HUB_CACHE)


def free_bytes() -> int:
    """On the cache's disk."""
    return disk_free_bytes(root())


def folder_name(repo: str) -> str:
    """Of a repository, in any such cache."""
    return f"models--{repo.replace('/', '--')}"


def storage(download: Download) -> Path:
    """The repository's folder, with its blobs, snapshots and branches."""
    return root() / folder_name(download.repo)


def snapshot(download: Download, commit: str) -> Path:
    """The folder in which a commit's files have their own names."""
    return storage(download) / "snapshots" / commit


def held_commit(download: Download) -> str | None:
    """The commit that the download's branch was at, if any of its files is here."""
    reference = storage(download) / "refs" / download.revision
    commit = reference.read_text("ascii", "replace").strip() if reference.is_file() else ""
    return commit if commit.isalnum() and any(map(Path.is_file, snapshot(download, commit).rglob("*"))) else None


def is_wanted(name: str, download: HubFolders) -> bool:
    """As on the hub, a pattern's * also crosses folders."""
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in download.patterns)


def find(download: Download) -> Path | None:
    """A file's path, or a repository's folder if it has all the parts asked for."""
    name = download.name if isinstance(download, HubFile) else download.patterns[0]
    try:
        cached = try_to_load_from_cache(download.repo, name, revision=download.revision)
    except errors.HFValidationError as error:
        raise BadInput(f'{download.repo} is neither a folder nor a hub id. Correct the field "checkpoint".') from error
    if isinstance(download, HubFile):
        return Path(cached) if isinstance(cached, str) else next(_copies(download), None)
    if not isinstance(cached, str):
        return None
    folder = Path(cached).parents[name.count("/")]
    return folder if is_whole(folder, download) else None


def is_whole(folder: Path, download: HubFolders) -> bool:
    """Whether each pattern has a file there, and each index all its shards."""
    return all(any(folder.glob(pattern)) for pattern in download.patterns) and _has_shards(folder, download)


def _has_shards(folder: Path, download: HubFolders) -> bool:
    indexes = (index for pattern in download.patterns for index in folder.glob(pattern + ".index.json"))
    return all(
        (index.parent / shard).exists()
        for index in indexes
        for shard in read_json_object(index).get("weight_map", {}).values()
    )


def _copies(download: Download) -> Iterator[Path]:
    """A single file counts in any snapshot, since other tools move a branch to each new commit."""
    if isinstance(download, HubFile):
        paths = [folder / download.name for folder in sorted(storage(download).glob("snapshots/*"))]
    elif commit := held_commit(download):
        folder = snapshot(download, commit)
        paths = [path for path in folder.rglob("*") if is_wanted(path.relative_to(folder).as_posix(), download)]
    else:
        paths = []
    return filter(Path.is_file, dict.fromkeys(paths))


def partial_path(download: Download, etag: str) -> Path:
    """Named as the hub's own client names its, but so that a download's can be found without the network."""
    key = digest(download.revision, download.name if isinstance(download, HubFile) else "")[:8]
    return storage(download) / "blobs" / f"{etag}.{key}.incomplete"


def _partials(download: Download) -> Iterator[Path]:
    pattern = partial_path(download, "*")
    return pattern.parent.glob(pattern.name)


def stored_bytes(download: Download) -> int:
    """Whole files and half-finished ones."""
    with suppress(FileNotFoundError):  # One has just been finished.
        return sum(path.stat().st_size for path in (*_copies(download), *_partials(download)))
    return 0


def link(blob: Path, path: Path) -> None:
    """Where there are no links, as on Windows outside developer mode, the file itself moves."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    if not constants.HF_HUB_DISABLE_SYMLINKS:
        with suppress(OSError):
            path.symlink_to(os.path.relpath(blob, path.parent))
    if not path.exists():
        rename(blob, path)


def set_reference(download: Download, commit: str) -> None:
    """Points the download's branch at the commit."""
    with replacing(storage(download) / "refs" / download.revision) as partial:
        partial.write_text(commit)


def delete(download: Download) -> int:
    """Returns the bytes freed. Content stays while another snapshot, of any repository, links to it."""
    paths = [*_copies(download), *_partials(download)]
    sizes = {path.resolve(): path.stat().st_size for path in paths}
    for path in paths:
        path.unlink()
    unused = sizes.keys() - _linked(root().glob("*/snapshots"))
    # The hub's client may keep content in one store for all repositories, with a link to it among each one's blobs.
    dropped = sizes.keys() - _linked([storage(download) / "snapshots"])
    blobs = [blob for blob in storage(download).glob("blobs/*") if blob.resolve() in dropped]
    for path in (*filter(Path.is_symlink, blobs), *(path for path in unused if path.is_relative_to(root().resolve()))):
        path.unlink(missing_ok=True)
    return sum(sizes[content] for content in unused)


def _linked(folders: Iterable[Path]) -> set[Path]:
    return {path.resolve() for folder in folders for path in folder.rglob("*")}
