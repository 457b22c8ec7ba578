"""The records of the queue's database."""

from dataclasses import dataclass, field
from typing import Any

from backends.engine.progress import Progress


@dataclass(frozen=True)
class Memo:
    """What was known of a job when it was asked for."""

    seconds: float | None = None
    """Its predicted time."""
    media: dict[str, Any] = field(default_factory=dict)
    """The width, height, frames and fps that it was planned to make, if it makes a clip."""
    folders: dict[str, str] = field(default_factory=dict)
    """The fingerprints, by path, of what it reads in place: folders, and a dataset's clips."""
    source: str = ""
    """What its first input was called: a file's name, or the title of the job that made it."""
    group: str = ""
    """Shared by the jobs of one comparison or one folder of clips."""
    group_size: int = 0
    label: str = ""
    """What sets it apart in its group."""


@dataclass(frozen=True)
class Job:
    """One request, from waiting to ended."""

    id: int
    status: str
    request: dict[str, Any]
    options: dict[str, Any]
    cancel_asked: bool
    progress: Progress | None
    preview: bytes | None
    """A PNG, animated for a clip."""
    result: dict[str, Any] | None
    error: str | None
    finished: float
    """0 until it has ended."""
    crashes: int = 0
    is_favourite: bool = False
    memo: Memo = field(default_factory=Memo)

    @property
    def full_request(self) -> dict[str, Any]:
        """With its defaults and seed filled in, once it is done."""
        return dict((self.result or {}).get("request", self.request))

    @property
    def prompt(self) -> str:
        """What it was asked to make: a song's style, a prompt, or a film's first."""
        shots = self.request.get("shots") or [{}]
        return str(self.request.get("style") or self.request.get("prompt") or shots[0].get("prompt") or "")

    @property
    def title(self) -> str:
        """A job that has no prompt goes by its source."""
        return self.prompt or self.memo.source


@dataclass(frozen=True)
class WorkerUsage:
    """What torch sees in the worker. On Arc it is all that the page can know of the card."""

    name: str
    is_gpu: bool
    total_bytes: int
    reserved_bytes: int
    ram_bytes: int
    planned_bytes: int = 0
    """The running job's predicted peak."""
    device: str = ""
