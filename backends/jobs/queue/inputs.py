"""Our own copies of the files that forms and jobs read, so that they outlast an upload and a restart."""

import filecmp
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from backends.files import flush_file, hidden_beside, rename, replacing
from backends.store.home import Home
from backends.units import MIB

MAX_UPLOAD_BYTES = 200 * MIB
OUR_NAME = re.compile(r"[0-9a-f]{32}")
GRADIOS_FOLDER = re.compile(r"[0-9a-f]{32,64}")
DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
"""Windows keeps these for itself."""
MAX_NAME_CHARACTERS = 60
MAX_SUFFIX_CHARACTERS = 12


class Inputs:
    """A job's are `inputs/HASH.ext`. A form's keep their names, as `inputs/forms/HASH/NAME`."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._forms = home.inputs / "forms"

    def keep_for_job(self, path: Path) -> Path:
        """Jobs with the same file share one copy."""
        suffix = path.suffix.lower() if re.fullmatch(r"\.\w{1,8}", path.suffix) else ""
        return _copied(path, self._home.inputs / f"{_hash_of(path)}{suffix}")

    def arriving(self) -> Path:
        """A path for an upload to be written to, before `keep_for_form`."""
        self._forms.mkdir(parents=True, exist_ok=True)
        return hidden_beside(self._forms / "upload")

    def keep_for_form(self, arrived: Path, name: str) -> Path:
        """Moves a whole upload to where it stays, under as much of its name as every system allows."""
        stem, suffix = os.path.splitext(re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", name).strip(" ."))
        stem = "upload" if DEVICE_NAME.match(stem) or not stem else stem[:MAX_NAME_CHARACTERS]
        kept = self._forms / _hash_of(arrived) / f"{stem}{suffix[:MAX_SUFFIX_CHARACTERS]}"
        kept.parent.mkdir(exist_ok=True)
        if not kept.exists():
            flush_file(arrived)
            rename(arrived, kept)
        os.utime(kept.parent)
        return kept

    def named_in(self, text: str) -> list[Path]:
        """The jobs' copies that a request's text mentions."""
        return [path for name in set(OUR_NAME.findall(text)) for path in self._home.inputs.glob(f"{name}*")]

    def sweep_forms(self, forms: str, spared_seconds: float = 0) -> None:
        """Deletes the forms' copies that the text of the forms no longer mentions."""
        for folder in self._forms.glob("*"):
            with suppress(OSError):
                is_old = time.time() - folder.stat().st_mtime >= spared_seconds
                if folder.name.endswith(".upload") and is_old and spared_seconds:  # One that was cut short.
                    folder.unlink()
                elif OUR_NAME.fullmatch(folder.name) and folder.name not in forms and is_old:
                    shutil.rmtree(folder)

    def remove_served_copies(self, files: Iterable[Path]) -> None:
        """Gradio keeps, and serves, a copy of what was uploaded through the API, and the first release's of results."""
        copies: dict[int, list[Path]] = {}
        for copy in self._home.uploads.glob("*/*"):
            with suppress(OSError):
                if GRADIOS_FOLDER.fullmatch(copy.parent.name):
                    copies.setdefault(copy.stat().st_size, []).append(copy)
        for file in files:
            with suppress(OSError):
                for copy in copies.get(file.stat().st_size, ()):
                    if copy.is_file() and filecmp.cmp(file, copy, shallow=False):
                        copy.unlink()


def _hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _copied(path: Path, kept: Path) -> Path:
    if not kept.exists():
        with replacing(kept) as partial:
            shutil.copyfile(path, partial)
    return kept
