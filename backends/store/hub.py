"""Downloads into the Hugging Face cache. The hub's own client drops a half-finished file, so the bytes are our job."""

import errno
import fnmatch
import hashlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_session, get_token, hf_hub_url, login
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from backends.adapters.contract import Download, HubFile
from backends.engine.progress import Listener, Progress
from backends.errors import BadInput, Cancelled, JobFailed
from backends.files import flush_file, rename
from backends.store import hub_cache
from backends.units import MIB

SITE = "https://huggingface.co"
RETRY_SECONDS = (0.0, 1.0, 2.0, 4.0, 8.0)
"""The pauses between tries that bring no byte."""
REPORT_SECONDS = 0.2
Report = Callable[[str], None]


class Gated(BadInput):
    """The repository's owner wants its terms accepted."""


@dataclass(frozen=True)
class _Remote:
    download: Download
    name: str
    commit: str
    etag: str
    nbytes: int

    @property
    def blob(self) -> Path:
        return hub_cache.storage(self.download) / "blobs" / self.etag

    @property
    def partial(self) -> Path:
        return hub_cache.partial_path(self.download, self.etag)

    @property
    def path(self) -> Path:
        return hub_cache.storage(self.download) / "snapshots" / self.commit / self.name

    @property
    def held_bytes(self) -> int:
        try:
            return self.nbytes if self.path.exists() or self.blob.exists() else self.partial.stat().st_size
        except OSError:
            return 0


def fetch(downloads: Sequence[Download], listener: Listener) -> None:
    files: list[_Remote] = []
    for download in downloads:
        with _explained(download.repo):
            for name in _names_in(download):
                listener.progress(Progress("download"))
                files.append(_look_up(download, name))
    total, held = sum(file.nbytes for file in files), sum(file.held_bytes for file in files)
    _check_disk(total - held)
    started, reported = time.monotonic(), 0.0

    def report(what: str) -> None:
        nonlocal reported
        if (now := time.monotonic()) - reported >= REPORT_SECONDS:
            reported, done = now, sum(file.held_bytes for file in files)
            left = (total - done) * (now - started) / (done - held) if done > held else None
            detail = f"{what}, {done / 1e9:.1f} of {total / 1e9:.1f} GB"
            listener.progress(Progress("download", detail, done / max(total, 1), left))

    for file in files:
        reported = 0.0
        report(Path(file.name).name)
        with _explained(file.download.repo), _locked(file, report):
            if not file.path.exists():
                if not file.blob.exists():
                    _receive(file, report)
                    _verify(file, report)
                    flush_file(file.partial)
                    rename(file.partial, file.blob)
                hub_cache.link(file.blob, file.path)
            hub_cache.set_reference(file.download, file.commit)


def save_token(token: str) -> None:
    """Where the hub's own tools keep it, so that the worker and the guardrail find it too."""
    if not re.fullmatch(r"[\w.-]{8,4096}", token := token.strip(), re.ASCII):
        raise BadInput(f"That is not a token. Copy one from {SITE}/settings/tokens; it starts with hf_.")
    try:
        login(token)
    except Exception as error:  # The client's transports share no base error.
        raise BadInput(
            f"The hub did not accept that token. Check it at {SITE}/settings/tokens, and the network."
        ) from error


def has_token() -> bool:
    return get_token() is not None


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    """A remote visitor reads these messages too, so they name no folder."""
    try:
        yield
    except (BadInput, Cancelled, JobFailed):
        raise
    except errors.GatedRepoError as error:
        token = (
            "with the account of your token" if has_token() else "then give a token in the Models tab or as HF_TOKEN"
        )
        raise Gated(f"{repo} is gated. Accept its terms at {SITE}/{repo}, {token}.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise BadInput(
            f'The hub has no {repo}, or not the file needed from it. Check "checkpoint", set HF_TOKEN if it is '
            'private, or name your own files in "files".'
        ) from error
    except errors.DisabledRepoError as error:
        raise BadInput(f'The hub has disabled {repo}. Name another "checkpoint", or files that you have.') from error
    except errors.OfflineModeIsEnabled as error:
        raise JobFailed(
            f"{repo} is not on disk, and HF_HUB_OFFLINE is set. Unset it, or name files that you have."
        ) from error
    except Exception as error:  # The client's transports share no base error.
        if _status(error) == 402:
            raise JobFailed(
                f"The hub's download allowance is used up. Try {repo} again later, or with another token."
            ) from error
        if _status(error) in (401, 403):
            raise BadInput(
                f"The hub refused your token for {repo}. Make one that can read gated repositories at "
                f"{SITE}/settings/tokens, and give it in the Models tab or as HF_TOKEN."
            ) from error
        if _is_the_disks(error):
            raise JobFailed(
                f"The download cannot be saved: {getattr(error, 'strerror', '')}. Free some space, or set HF_HOME to "
                "another folder."
            ) from error
        raise JobFailed(
            f"Downloading from {repo} failed: {str(error).strip()[:300] or type(error).__name__}. Check the network "
            "and try again; it goes on where it stopped."
        ) from error


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_the_disks(error: Exception) -> bool:
    return isinstance(error, OSError) and (bool(error.filename) or error.errno in (errno.ENOSPC, errno.EFBIG))


def _names_in(download: Download) -> list[str]:
    if isinstance(download, HubFile):
        return [download.name]
    listed = HfApi().model_info(download.repo, revision=download.revision, files_metadata=True).siblings or []
    for pattern in download.patterns:
        if not fnmatch.filter((file.rfilename for file in listed), pattern):
            raise BadInput(f'{download.repo} has no {pattern}. Set "checkpoint" to this model\'s diffusers edition.')
    wanted = [file for file in listed if any(fnmatch.fnmatch(file.rfilename, pattern) for pattern in download.patterns)]
    # For `find` to see that a download was cut short, indexes come before their shards and the first pattern last.
    wanted.sort(key=lambda file: (file.rfilename == download.patterns[0], file.size or 0))
    return [file.rfilename for file in wanted]


def _look_up(download: Download, name: str) -> _Remote:
    facts = get_hf_file_metadata(hf_hub_url(download.repo, name, revision=download.revision))
    commit, etag = facts.commit_hash or "", facts.etag or ""
    # All three become parts of paths.
    is_plain = re.fullmatch(r"\w+/[\w-]+", f"{commit}/{etag}") and not re.search(r"(^|/)\.\.(/|$)|^/|[\\:]", name)
    if not is_plain or facts.size is None:
        raise JobFailed(f"The reply about {download.repo} is not the hub's. Check HF_ENDPOINT, and any proxy.")
    return _Remote(download, name, commit, etag, facts.size)


def _check_disk(nbytes: int) -> None:
    if nbytes > (free := hub_cache.free_bytes()):
        raise JobFailed(
            f"The download needs {nbytes / 1e9:.1f} GB, and the disk for downloads has {free / 1e9:.1f} GB free. "
            "Free some space, or set HF_HOME to a folder on another disk."
        )


@contextmanager
def _locked(file: _Remote, report: Report) -> Iterator[None]:
    """The lock that the hub's client takes. The page and a worker may want the same file."""
    lock = filelock.FileLock(
        hub_cache.root() / ".locks" / hub_cache.folder_name(file.download.repo) / f"{file.etag}.lock"
    )
    while not lock.is_locked:
        try:
            lock.acquire(REPORT_SECONDS)
        except filelock.Timeout:
            report(Path(file.name).name)
    try:
        yield
    finally:
        lock.release()


def _receive(file: _Remote, report: Report) -> None:
    file.partial.parent.mkdir(parents=True, exist_ok=True)
    file.partial.touch()
    most, failures = file.held_bytes, 0
    while file.held_bytes < file.nbytes:
        try:
            _append(file, report)
            failure: Exception = ConnectionError("the reply ended early")
        except Exception as error:  # The client's transports share no base error.
            is_final = (_status(error) or 500) in {*range(400, 500)} - {408, 429}
            if is_final or _is_the_disks(error) or isinstance(error, Cancelled):
                raise
            failure = error
        if file.held_bytes > most:
            most, failures = file.held_bytes, 0
        elif failures == len(RETRY_SECONDS):
            raise failure
        else:
            report(f"{Path(file.name).name}, trying again")
            time.sleep(RETRY_SECONDS[failures])
            failures += 1


def _append(file: _Remote, report: Report) -> None:
    """Each try asks the hub anew, since its signed links expire. The token is not sent on to another host."""
    url, held = hf_hub_url(file.download.repo, file.name, revision=file.commit), file.held_bytes
    headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={held}-"} if held else {})
    asked = {"headers": headers, "follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    with get_session().stream("GET", url, **asked) as response:  # type: ignore[arg-type]
        hf_raise_for_status(response)
        with file.partial.open("ab" if response.status_code == 206 else "wb") as out:
            for chunk in response.iter_bytes():
                out.write(chunk)
                report(Path(file.name).name)


def _verify(file: _Remote, report: Report) -> None:
    """The hub names a large file by its SHA-256. Of the others, only the size is checked."""
    is_sound = file.held_bytes == file.nbytes
    if is_sound and re.fullmatch("[0-9a-f]{64}", file.etag):
        checksum = hashlib.sha256()
        with file.partial.open("rb") as content:
            while block := content.read(8 * MIB):
                checksum.update(block)
                report(f"checking {Path(file.name).name}")
        is_sound = checksum.hexdigest() == file.etag
    if not is_sound:
        file.partial.unlink()
        raise JobFailed(f"{Path(file.name).name} arrived damaged, and was deleted. Try again to fetch it anew.")
