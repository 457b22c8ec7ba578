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
from backends.store.inventory import Inventory, inventory_of
from backends.store.model_store import Addition, ModelStore


class Library:
    def __init__(self, home: Home, queue: Queue, is_remote: bool) -> None:
        self._home = home
        self._queue = queue
        self.is_remote = is_remote
        self.store = ModelStore(home.models)
        self.downloads = Downloads()

    def entry(self, model: str) -> Entry:
        """The files that a job would take, from whichever editions are on this machine."""
        return Catalogue(self._home, "auto").entry(model)

    def editions(self, model: str) -> list[Entry]:
        """The sets of files that can be downloaded or removed, each by its `quantization`."""
        return Catalogue(self._home, "auto").editions(model)

    def inventory(self) -> Inventory:
        """What the added folders hold."""
        return inventory_of(self._home)

    def rescan(self) -> Inventory:
        """Looks for files that have come or gone since the folders were added."""
        self.store.rescan()
        return self.inventory()

    def download(self, model: str, quantization: str) -> None:
        """Starts fetching the edition that the quantization picks."""
        adapter_for(model)  # Refuses an unknown one now.
        self.downloads.start(model, partial(Catalogue(self._home, quantization).download_edition, model))

    def remove(self, model: str, quantization: str) -> int:
        """Deletes an edition's downloads. Returns the bytes."""
        self._require_local("delete weights")
        if self.downloads.unfinished() or self._queue.current():  # Models share files.
            raise BadInput("A job or a download may need these files. Wait for it to end, or cancel it.")
        try:
            return Catalogue(self._home, quantization).remove_edition(model)
        except OSError as error:
            raise BadInput(f'Cannot delete {error.filename}: {error.strerror}. Try after "Free the card".') from error

    def add_folder(self, typed: str) -> Addition:
        """Takes a folder, or ComfyUI's extra_model_paths.yaml."""
        self._require_local("add folders")
        if not (text := typed.strip().strip('"')) or "\0" in text:
            raise BadInput("Give the path of a folder that holds weights, such as ComfyUI's models folder.")
        return self.store.add_with_notices(Path(os.path.abspath(os.path.expanduser(text))))

    def forget_folder(self, folder: str) -> None:
        """Nothing in it is deleted."""
        self._require_local("remove folders")
        self.store.remove(Path(folder))

    def save_token(self, token: str) -> None:
        """For gated models on the hub."""
        self._require_local("set the token")
        hub.save_token(token)

    def _require_local(self, action: str) -> None:
        if self.is_remote:
            raise BadInput(f"A shared page cannot {action}. Do that on the host, with the command `models`.")
