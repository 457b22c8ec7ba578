"""Downloads into the Hugging Face cache. The hub's own client drops a half-finished file, so the bytes are our job."""

import errno
import fnmatch
import hashlib
import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock
from huggingface_hub import constants, errors, get_token, hf_hub_url, login

from backends.adapters.contract import Download, HubFile, HubFolders, HubTensors
from backends.engine.progress import Listener, Progress
from backends.errors import BadInput, JobFailed
from backends.files import flush_file, rename
from backends.store import hub_cache, hub_client, hub_tensors
from backends.store.hub_client import REPORT_SECONDS, NetworkError, Waiting, persisting, request, status_of
from backends.store.hub_client import SITE as SITE
from backends.units import MIB

NOT_FOUND = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError)


class Gated(BadInput):
    """The owner of a repository wants its terms accepted. With several such, `repo` is the first."""

    def __init__(self, *repos: str) -> None:
        super().__init__(*repos)
        self.repos = repos
        self.repo = repos[0]
        self.url = page_of(self.repo)

    def __str__(self) -> str:
        first, *others = self.repos
        text = f"{first} is gated. Accept its terms at {self.url}"
        text += "".join(f", and those at {page_of(repo)}" for repo in others)
        if has_token():
            return f"{text}, with the account of your token."
        return f"{text}, then give a token in the Models tab or as HF_TOKEN."


class _Lacking(BadInput):
    """A commit has no file for one of a download's patterns."""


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
        return hub_cache.snapshot(self.download, self.commit) / self.name

    @property
    def held_bytes(self) -> int:
        try:
            return self.nbytes if self.path.exists() or self.blob.exists() else self.partial.stat().st_size
        except OSError:
            return 0


class _Reporter:
    """Tells the listener a few times a second, however often it is called."""

    def __init__(self, listener: Listener | None, files: Sequence[_Remote] = ()) -> None:
        self._listener = listener
        self._files = files
        self._total = sum(file.nbytes for file in files)
        self._held = sum(file.held_bytes for file in files)
        self._started = time.monotonic()
        self._reported = -math.inf
        self._subject = ""

    def begin(self, subject: str) -> None:
        self._subject = subject
        self._reported = -math.inf
        self("")

    def __call__(self, remark: str) -> None:
        now = time.monotonic()
        if self._listener is None or now - self._reported < REPORT_SECONDS:
            return
        self._reported = now
        done = sum(file.held_bytes for file in self._files)
        left = (self._total - done) * (now - self._started) / (done - self._held) if done > self._held else None
        amount = f"{done / 1e9:.1f} of {self._total / 1e9:.1f} GB" if self._files else ""
        detail = ", ".join(filter(None, (self._subject, remark, amount)))
        self._listener.progress(Progress("download", detail, done / max(self._total, 1), left))


def fetch(downloads: Sequence[Download], listener: Listener) -> None:
    """Every file is looked up first, so that a gate or a full disk is met before a byte is fetched."""
    files = _look_up_all(downloads, _Reporter(listener))
    selections = [file for file in files if isinstance(file.download, HubTensors)]
    _check_disk(sum(file.nbytes - file.held_bytes for file in files) + sum(each.download.nbytes for each in selections))
    report = _Reporter(listener, files)
    for file in files:
        report.begin(Path(file.name).name)
        with _explained(file.download.repo), _locked(file, report):
            if not file.path.exists():
                if not file.blob.exists():
                    _receive(file, report)
                    _verify(file, report)
                    flush_file(file.partial)
                    rename(file.partial, file.blob)
                hub_cache.link(file.blob, file.path)
            # A single file is found in any snapshot, and moving the branch would hide the folders that are there.
            if isinstance(file.download, HubFolders) or hub_cache.held_commit(file.download) is None:
                hub_cache.set_reference(file.download, file.commit)
    for index in selections:
        _fetch_tensors(index, _Reporter(listener))


def _fetch_tensors(index: _Remote, report: _Reporter) -> None:
    """From the commit of their index, which is here."""
    download = index.download
    assert isinstance(download, HubTensors)
    path = hub_cache.snapshot(download, index.commit) / download.name
    report.begin(path.name)

    def read(name: str, start: int, stop: int) -> bytes:
        return read_range(download.repo, name, index.commit, start, stop, report)

    with _explained(download.repo), _locked(index, report):
        if not path.exists():
            hub_tensors.write_tensors(download, index.path, path, read, report)


def read_range(repo: str, name: str, commit: str, start: int, stop: int, waiting: Waiting) -> bytes:
    """A part of a file, which is not kept."""
    url = hf_hub_url(repo, name, revision=commit)

    def ask() -> bytes:
        with request("GET", url, waiting, {"Range": f"bytes={start}-{stop - 1}"}, is_look_up=False) as reply:
            if reply.status != 206:
                raise JobFailed(f"The server of {repo} sends only whole files. Check HF_ENDPOINT, and any proxy.")
            part = b"".join(reply.body)
        if len(part) != stop - start:
            raise NetworkError("the reply ended early")
        return part

    with _explained(repo):
        return persisting(ask, waiting)


def page_of(repo: str) -> str:
    """Where people read about a repository, and accept its terms."""
    return f"{SITE}/{repo}"


def save_token(token: str) -> None:
    """Checks it, and keeps it where the hub's own tools do, so that the worker finds it too."""
    token = token.strip()
    if not re.fullmatch(r"[\w.-]{8,4096}", token, re.ASCII):
        raise BadInput(f"That is not a token. Copy one from {SITE}/settings/tokens; it starts with hf_.")
    try:
        # `login` asks the same, but with no time-out.
        _json_at(f"{constants.ENDPOINT}/api/whoami-v2", lambda _: None, {"authorization": f"Bearer {token}"})
        login(token)
    except Exception as error:  # The client's transports share no base error.
        raise BadInput(
            f"The hub did not accept that token. Check it at {SITE}/settings/tokens, and the network."
        ) from error


def has_token() -> bool:
    """Whether one is saved, or set as a variable."""
    return get_token() is not None


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    """A remote visitor reads these messages too, so they name no folder."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise Gated(repo) from error
    except NOT_FOUND as error:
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
    except (errors.HfHubHTTPError, NetworkError) as error:
        raise _refusal(repo, error) from error
    except OSError as error:
        if not (error.filename or error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)):
            raise
        raise JobFailed(
            f"The download cannot be saved: {error.strerror}. Free some space, or set HF_HOME to another folder."
        ) from error


def _refusal(repo: str, error: Exception) -> Exception:
    status = status_of(error)
    if status == 402:
        return JobFailed(f"The hub's download allowance is used up. Try {repo} again later, or with another token.")
    if status == 429:
        minutes = math.ceil(hub_client.asked_wait_seconds(error) / 60)
        when = f"in {minutes} minutes" if minutes > 1 else "later"
        return JobFailed(
            f"The hub's rate limit holds {repo} back. Try again {when}; it goes on where it stopped. The limit is "
            "higher with a token."
        )
    if status in (401, 403):
        return BadInput(
            f"The hub refused your token for {repo}. Make one that can read gated repositories at "
            f"{SITE}/settings/tokens, and give it in the Models tab or as HF_TOKEN."
        )
    return JobFailed(
        f"Downloading from {repo} failed: {str(error).strip()[:300]}. Check the network and try again; it goes on "
        "where it stopped."
    )


def _not_the_hubs(repo: str) -> JobFailed:
    return JobFailed(f"The reply about {repo} is not the hub's. Check HF_ENDPOINT, and any proxy.")


def _look_up_all(downloads: Sequence[Download], report: _Reporter) -> list[_Remote]:
    """All the closed gates are named at once."""
    files: list[_Remote] = []
    gated: list[str] = []
    commits: dict[tuple[str, str], str] = {}
    for download in dict.fromkeys(downloads):
        report.begin(download.repo)
        branch = download.repo, download.revision
        try:
            with _explained(download.repo):
                found = _look_up_download(download, commits.get(branch) or hub_cache.held_commit(download), report)
        except Gated:
            gated.append(download.repo)
            continue
        files += found
        if isinstance(download, HubFolders) or branch not in commits:
            commits[branch] = found[0].commit
    if gated:
        raise Gated(*dict.fromkeys(gated))
    return files


def _look_up_download(download: Download, held_commit: str | None, waiting: Waiting) -> list[_Remote]:
    """At the commit that is held, if that has the files: a newer one would be a second copy of the whole folder."""
    if held_commit:
        with suppress(_Lacking, *NOT_FOUND):
            return _look_up_at(download, held_commit, waiting)
    return _look_up_at(download, download.revision, waiting)


def _look_up_at(download: Download, revision: str, waiting: Waiting) -> list[_Remote]:
    if isinstance(download, HubFile):
        name = download.index if isinstance(download, HubTensors) else download.name
        return [_look_up_file(download, name, revision, waiting)]
    commit, names = _listing(download, revision, waiting)
    return [_look_up_file(download, name, commit, waiting) for name in names]


def _listing(download: HubFolders, revision: str, waiting: Waiting) -> tuple[str, list[str]]:
    """The commit, and the names of the wanted files in the order to fetch them."""
    url = f"{constants.ENDPOINT}/api/models/{download.repo}/revision/{quote(revision, safe='')}?blobs=true"
    try:
        model = persisting(lambda: _json_at(url, waiting), waiting)
        commit = str(model["sha"])
        sizes = {str(file["rfilename"]): int(file.get("size") or 0) for file in model["siblings"]}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _not_the_hubs(download.repo) from error
    for pattern in download.patterns:
        if not fnmatch.filter(sizes, pattern):
            raise _Lacking(f'{download.repo} has no {pattern}. Set "checkpoint" to this model\'s diffusers edition.')
    names = [name for name in sizes if hub_cache.is_wanted(name, download)]
    # For `find` to see that a download was cut short, indexes come before their shards and the first pattern last.
    return commit, sorted(names, key=lambda name: (name == download.patterns[0], sizes[name]))


def _json_at(url: str, waiting: Waiting, headers: Mapping[str, str] | None = None) -> Any:
    with request("GET", url, waiting, headers) as reply:
        return json.loads(b"".join(reply.body))


def _look_up_file(download: Download, name: str, revision: str, waiting: Waiting) -> _Remote:
    def ask() -> tuple[Mapping[str, str], bool]:
        with request("HEAD", hf_hub_url(download.repo, name, revision=revision), waiting) as reply:
            return reply.headers, reply.is_redirect

    headers, is_redirect = persisting(ask, waiting)
    commit = headers.get("X-Repo-Commit", "")
    etag = (headers.get("X-Linked-Etag") or headers.get("ETag", "")).removeprefix("W/").strip('"')
    size = headers.get("X-Linked-Size") or ("" if is_redirect else headers.get("Content-Length", ""))
    # The commit, the tag and the name all become parts of paths.
    is_plain = re.fullmatch(r"\w+/[\w-]+", f"{commit}/{etag}") and not re.search(r"(^|/)\.\.(/|$)|^/|[\\:]", name)
    if not is_plain or not size.isdecimal():
        raise _not_the_hubs(download.repo)
    return _Remote(download, name, commit, etag, int(size))


def _check_disk(nbytes: int) -> None:
    if nbytes > (free := hub_cache.free_bytes()):
        raise JobFailed(
            f"The download needs {nbytes / 1e9:.1f} GB, and the disk for downloads has {free / 1e9:.1f} GB free. "
            "Free some space, or set HF_HOME to a folder on another disk."
        )


@contextmanager
def _locked(file: _Remote, waiting: Waiting) -> Iterator[None]:
    """The lock that the hub's client takes. The page and a worker may want the same file."""
    lock = filelock.FileLock(
        hub_cache.root() / ".locks" / hub_cache.folder_name(file.download.repo) / f"{file.etag}.lock"
    )
    while not lock.is_locked:
        try:
            lock.acquire(REPORT_SECONDS)
        except filelock.Timeout:
            waiting("")
    try:
        yield
    finally:
        lock.release()


def _receive(file: _Remote, waiting: Waiting) -> None:
    file.partial.parent.mkdir(parents=True, exist_ok=True)
    file.partial.touch()
    if file.held_bytes < file.nbytes:
        persisting(lambda: _append(file, waiting), waiting, lambda: file.held_bytes)


def _append(file: _Remote, waiting: Waiting) -> None:
    """Each try asks the hub anew, since its signed links expire."""
    url = hf_hub_url(file.download.repo, file.name, revision=file.commit)
    rest = {"Range": f"bytes={file.held_bytes}-"} if file.held_bytes else {}
    with (
        request("GET", url, waiting, rest, is_look_up=False) as reply,
        file.partial.open("ab" if reply.status == 206 else "wb") as out,
    ):
        for chunk in reply.body:
            out.write(chunk)
    if file.held_bytes < file.nbytes:
        raise NetworkError("the reply ended early")


def _verify(file: _Remote, waiting: Waiting) -> None:
    """The hub names a large file by its SHA-256. Of the others, only the size is checked."""
    is_sound = file.held_bytes == file.nbytes
    if is_sound and re.fullmatch("[0-9a-f]{64}", file.etag):
        checksum = hashlib.sha256()
        with file.partial.open("rb") as content:
            while block := content.read(8 * MIB):
                checksum.update(block)
                waiting("checking")
        is_sound = checksum.hexdigest() == file.etag
    if not is_sound:
        file.partial.unlink()
        raise JobFailed(f"{Path(file.name).name} arrived damaged, and was deleted. Try again to fetch it anew.")
