"""Finds any family's weights: a path that the request names, or a published copy that may have to be downloaded."""

from collections.abc import Callable, Iterable
from pathlib import Path

from backends.adapters.contract import Context, Download, HubFile, HubFolders
from backends.errors import BadInput


class Resolver:
    """Serves one request, and gathers what has to be downloaded as it goes."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.downloads: list[Download] = []
        self.notices: list[str] = []

    def published(self, download: Download) -> Path | None:
        """Where a published file or folder lies on this machine, or None after adding it to `downloads`."""
        held, path = find_any_edition(download, self._context.find)
        if path is None and download not in self.downloads:
            self.downloads.append(download)
        if path and held != download:
            usual = Path(download.name).name if isinstance(download, HubFile) else download.repo
            self.notices.append(f"{path.name} is on this machine, so it is used and {usual} is not downloaded.")
        return path

    def checkpoint(
        self,
        checkpoint: str,
        patterns: Iterable[str],
        nbytes: int = 0,
        revision: str = "main",
        *,
        field: str = "checkpoint",
        may_be_file: bool = False,
        substitutes: tuple[HubFile, ...] = (),
    ) -> Path | None:
        """The folder that an absolute path or a hub id names, or None while the hub's `patterns` are not here.

        With `may_be_file` the path may also be one file that holds several of the model's parts. So may the
        result, if one of the `substitutes` for the hub's folder is on this machine.
        """
        path = Path(checkpoint)
        if not path.is_absolute():
            return self.published(HubFolders(checkpoint, tuple(patterns), nbytes, revision, substitutes))
        if path.is_dir() or (may_be_file and path.is_file()):
            return path
        if path.is_file():
            advice = 'Name it in "files" instead.' if field == "checkpoint" else "Name the folder that holds it."
            raise BadInput(f'{path} is a file, but "{field}" is a folder. {advice}')
        raise BadInput(f'{path} does not exist, so it is not a folder. Set "{field}" to one, or to a hub id.')


def find_any_edition(download: Download, find: Callable[[Download], Path | None]) -> tuple[Download, Path | None]:
    """The download or the first of its substitutes that is on this machine, and where. Else the download and None."""
    editions: tuple[Download, ...] = (download, *download.substitutes)
    return next(((edition, path) for edition in editions if (path := find(edition))), (download, None))


def own_file(path: Path, field: str) -> Path:
    """A file or folder that the request names in `field`, after checking that it is there."""
    if not path.exists():
        raise BadInput(f'{path} does not exist. Correct the field "{field}".')
    return path


def sibling(folder: Path | None, relative: str) -> Path | None:
    """What someone who placed `folder` by hand has put beside it, such as a VAE's folder, if it is there."""
    if folder is None or not (folder.parent / relative).exists():
        return None
    return folder.parent / relative
