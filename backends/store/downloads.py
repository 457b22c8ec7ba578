"""The downloads asked for on the page. They run one at a time on the server, whatever the browser does."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from PIL.Image import Image

from backends.engine.progress import Listener, Progress
from backends.errors import BadInput, Cancelled, JobFailed
from backends.files import digest


@dataclass
class Fetch:
    model: str
    latest: Progress | None = None
    """None while it waits for its turn."""
    error: Exception | None = None
    cancel: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)

    def progress(self, progress: Progress) -> None:
        """Raises `Cancelled` once that has been asked for."""
        if self.cancel.is_set():
            raise Cancelled
        self.latest = progress

    def preview(self, picture: Image) -> None:
        """A download has none."""


class Downloads:
    def __init__(self) -> None:
        self._latest: dict[str, Fetch] = {}
        self._starting = threading.Lock()
        self._turn = threading.Lock()
        self._started = 0

    def of(self, model: str) -> Fetch | None:
        """The model's latest, ended or not."""
        return self._latest.get(model)

    def unfinished(self) -> list[Fetch]:
        """The running one, and those that wait."""
        return [fetch for fetch in self._latest.copy().values() if not fetch.ended.is_set()]

    def revision(self) -> str:
        """Changes when one starts or ends."""
        return digest(self._started, [fetch.model for fetch in self.unfinished()])

    def start(self, model: str, work: Callable[[Listener], None]) -> None:
        """Unless the model has an unfinished one."""
        with self._starting:
            if all(fetch.model != model for fetch in self.unfinished()):
                fetch = Fetch(model)
                self._latest[model] = fetch
                self._started += 1
                threading.Thread(target=self._run, args=(fetch, work), daemon=True).start()

    def cancel(self, model: str) -> None:
        """It ends within a moment, whether it waits or runs."""
        if fetch := self.of(model):
            fetch.cancel.set()

    def _run(self, fetch: Fetch, work: Callable[[Listener], None]) -> None:
        while not self._turn.acquire(timeout=0.2):
            if fetch.cancel.is_set():
                fetch.ended.set()
                return
        try:
            work(fetch)
        except Cancelled:
            pass
        except (BadInput, JobFailed, OSError) as error:
            fetch.error = error
        finally:
            self._turn.release()
            fetch.ended.set()
