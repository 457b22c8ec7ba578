"""Default weights, through huggingface_hub and its cache. Files that are there cause no request."""

import fnmatch
import hashlib
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from tqdm import tqdm

from backends.adapters.contract import Download, HubFile, HubFolders
from backends.engine.progress import Listener, Progress
from backends.errors import BadInput, Cancelled, JobFailed
from backends.files import disk_free_bytes, read_json_object


def find(download: Download) -> Path | None:
    """A file's path, or a repository's folder if it has all the parts asked for."""
    name = download.name if isinstance(download, HubFile) else download.patterns[0]
    try:
        cached = try_to_load_from_cache(download.repo, name, revision=download.revision)
    except errors.HFValidationError as error:
        raise BadInput(f'{download.repo} is neither a folder nor a hub id. Correct the field "checkpoint".') from error
    if not isinstance(cached, str):
        return None
    if isinstance(download, HubFile):
        return Path(cached)
    return Path(cached).parent if is_whole(Path(cached).parent, download) else None


def is_whole(folder: Path, download: HubFolders) -> bool:
    return all(any(folder.glob(pattern)) for pattern in download.patterns) and _has_shards(folder, download)


def delete(path: Path) -> int:
    """A file of the cache, which is a link to its content wherever the system has links. Returns its size."""
    if not path.is_file():
        return 0
    nbytes, content = path.stat().st_size, path.resolve()
    path.unlink()
    snapshots = content.parent.with_name("snapshots")
    if not any(other.resolve() == content for other in snapshots.rglob("*")):  # Another revision may share it.
        content.unlink(missing_ok=True)
    return nbytes


def _has_shards(folder: Path, download: HubFolders) -> bool:
    for pattern in download.patterns:
        for index in folder.glob(pattern + ".index.json"):
            if not all(
                (index.parent / shard).exists() for shard in read_json_object(index).get("weight_map", {}).values()
            ):
                return False
    return True


def fetch(downloads: Sequence[Download], listener: Listener) -> None:
    listener.progress(Progress("download"))
    repo = ""
    try:
        files: list[HubFile] = []
        for download in downloads:
            repo = download.repo
            files += [file for file in _files_of(download) if find(file) is None]
        _check_disk(sum(file.nbytes for file in files))
        for index, file in enumerate(files):
            repo = file.repo
            done, total = (sum(other.nbytes for other in some) for some in (files[:index], files))
            bar = _reporting_bar(listener, file, done, max(total, 1))
            etag = get_hf_file_metadata(hf_hub_url(file.repo, file.name, revision=file.revision)).etag
            _verify(Path(hf_hub_download(file.repo, file.name, revision=file.revision, tqdm_class=bar)), etag or "")
    except errors.GatedRepoError as error:
        raise BadInput(f"{repo} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise BadInput(
            f'The hub has no {repo}, or not the file needed from it. Check "checkpoint", set HF_TOKEN if it is '
            'private, or name your own files in "files".'
        ) from error
    except (BadInput, Cancelled, JobFailed):
        raise
    except Exception as error:  # The hub's client passes on its transports' errors, which share no base.
        raise JobFailed(
            f"Downloading from {repo} failed: {str(error).strip()[:300]} Check the network and run the job again, "
            'or name files that you have in "checkpoint" or "files".'
        ) from error


def _verify(path: Path, etag: str) -> None:
    """The hub names a large file by its SHA-256. Its client checks only the size."""
    if not re.fullmatch("[0-9a-f]{64}", etag):
        return
    with path.open("rb") as file:
        is_sound = hashlib.file_digest(file, "sha256").hexdigest() == etag
    if not is_sound:
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise JobFailed(f"{path.name} arrived damaged, and was deleted. Run the job again to fetch it anew.")


def _files_of(download: Download) -> list[HubFile]:
    if isinstance(download, HubFile):
        return [download]
    listed = HfApi().model_info(download.repo, revision=download.revision, files_metadata=True).siblings or []
    for pattern in download.patterns:
        if not fnmatch.filter((file.rfilename for file in listed), pattern):
            raise BadInput(f'{download.repo} has no {pattern}. Set "checkpoint" to this model\'s diffusers edition.')
    wanted = [file for file in listed if any(fnmatch.fnmatch(file.rfilename, pattern) for pattern in download.patterns)]
    # For `find` to see that a download was cut short, indexes come before their shards and the first pattern last.
    wanted.sort(key=lambda file: (file.rfilename == download.patterns[0], file.size or 0))
    return [HubFile(download.repo, file.rfilename, file.size or 0, download.revision) for file in wanted]


def free_bytes() -> int:
    return disk_free_bytes(Path(constants.HF_HUB_CACHE))


def _check_disk(nbytes: int) -> None:
    cache, free = constants.HF_HUB_CACHE, free_bytes()
    if nbytes > free:
        raise JobFailed(
            f"The download needs {nbytes / 1e9:.1f} GB, and {cache} has {free / 1e9:.1f} GB free. "
            "Free some space, or set HF_HOME to a folder on another disk."
        )


def _reporting_bar(listener: Listener, file: HubFile, done_before: int, total: int) -> type[Any]:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False, "bar_format": " "})

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            done, rate = min(done_before + self.n, total), self.format_dict["rate"]
            detail = f"{Path(file.name).name}, {done / 1e9:.1f} of {total / 1e9:.1f} GB"
            listener.progress(Progress("download", detail, done / total, (total - done) / rate if rate else None))

        def update_transfer(self, n: float = 1) -> None:
            """Having this method tells the hub's client not to open a second bar for compressed bytes."""

    return Bar
