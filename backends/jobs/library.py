"""What the Models tab may do. Only someone at this machine may delete, name a folder or give a token."""

import os
from functools import partial
from pathlib import Path

from backends.adapters import adapter_for
from backends.errors import BadInput
from backends.jobs.queue.database import Queue
from backends.store import hub
from backends.store.catalogue import Catalogue, Entry
from backends.store.downloads import Downloads
from backends.store.home import Home
from backends.store.model_store import ModelStore


class Library:
    def __init__(self, home: Home, queue: Queue, is_remote: bool) -> None:
        self._home, self._queue, self.is_remote = home, queue, is_remote
        self.store, self.downloads = ModelStore(home.models), Downloads()

    def entries(self, quantization: str) -> list[Entry]:
        return Catalogue(self._home, quantization).entries()

    def download(self, model: str, quantization: str) -> None:
        adapter_for(model)  # Refuses an unknown one now.
        self.downloads.start(model, partial(Catalogue(self._home, quantization).download, model))

    def remove(self, model: str, quantization: str) -> int:
        self._require_local("delete weights")
        if self.downloads.unfinished() or self._queue.current():  # Models share files.
            raise BadInput("A job or a download may need these files. Wait for it to end, or cancel it.")
        try:
            return Catalogue(self._home, quantization).remove(model)
        except OSError as error:
            raise BadInput(f'Cannot delete {error.filename}: {error.strerror}. Try after "Free the card".') from error

    def add_folder(self, typed: str) -> list[Path]:
        self._require_local("add folders")
        if not (text := typed.strip().strip('"')) or "\0" in text:
            raise BadInput("Give the path of a folder that holds weights, such as ComfyUI's models folder.")
        return self.store.add(Path(os.path.abspath(os.path.expanduser(text))))

    def forget_folder(self, folder: str) -> None:
        self._require_local("remove folders")
        self.store.remove(Path(folder))

    def save_token(self, token: str) -> None:
        self._require_local("set the token")
        hub.save_token(token)

    def _require_local(self, action: str) -> None:
        if self.is_remote:
            raise BadInput(f"A shared page cannot {action}. Do that on the host, with the command `models`.")
