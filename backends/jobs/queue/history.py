"""Jobs that have ended: their files, their deletion, and the request inside a result's file."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from backends.adapters.request import TAG_VERSION
from backends.errors import BadInput
from backends.jobs import results
from backends.jobs.queue.database import Job, Queue
from backends.jobs.queue.inputs import Inputs
from backends.jobs.queue.search import tab_of
from backends.media.sound import SOUND_SUFFIXES
from backends.media.tags import read_comment
from backends.store.home import Home

Kind = Literal["image", "video", "sound", "score", "controls"]


class History:
    """Finds and deletes what jobs have left on disk."""

    def __init__(self, home: Home, queue: Queue) -> None:
        self._home = home
        self._queue = queue

    def outputs(self, job: Job) -> list[Path]:
        """The main one first. They may be gone."""
        return [self._home.output_of(job.id) / name for name in job.result["outputs"]] if job.result else []

    def whole_outputs(self, job: Job) -> list[Path]:
        """The same, refusing a job that has none or has lost some."""
        if job.result is None:
            raise BadInput(f"Job {job.id} is {job.status}, so it has no result. {job.error or ''}".strip())
        outputs = self.outputs(job)
        if gone := [path.name for path in outputs if not files_of(path)]:
            raise BadInput(f"Job {job.id} is done, but {', '.join(gone)} has been moved or deleted. Run it again.")
        return outputs

    def copies_of(self, job: int) -> Path:
        """The folder for what is made of a result to show it, such as thumbnails."""
        return self._home.cache / "shown" / f"{job:06d}"

    def delete(self, job: int) -> None:
        """With its outputs, and the kept inputs that no other job has. A job that has not ended is left alone."""
        known = self._queue.get(job)
        if known is None or not self._queue.delete(job):
            return
        inputs = Inputs(self._home)
        unused = [path for path in inputs.named_in(json.dumps(known.request)) if not self._queue.mentions(path.stem)]
        inputs.remove_served_copies([*unused, *(file for path in self.outputs(known) for file in files_of(path))])
        for path in [*unused, self._home.uploads / "thumbnails" / f"{job}.jpg"]:  # The first release's is there.
            with suppress(OSError):
                path.unlink()
        results.remove(self._home.output_of(job))
        shutil.rmtree(self.copies_of(job), ignore_errors=True)


def files_of(output: Path) -> list[Path]:
    """A file itself, or a folder's files in order. Empty if it is gone."""
    return [file for file in (sorted(output.glob("[!.]*")) if output.is_dir() else [output]) if file.is_file()]


def kind_of(job: Job) -> Kind:
    """What a job makes, from its result if it has one."""
    request = job.request
    if request.get("stage") == "controls":
        return "controls"
    if job.result is None:
        if tab_of(request) == "music":
            return "score" if request.get("stage") == "plan" else "sound"
        return "image" if request.get("frames") == 1 else "video"
    suffix = Path(job.result["outputs"][0]).suffix
    if suffix in SOUND_SUFFIXES:
        return "sound"
    return "score" if suffix in (".abc", ".mid") else "image" if suffix == ".png" else "video"


def request_in(path: Path) -> dict[str, Any]:
    """The request that a result carries in its tag."""
    try:
        tag = json.loads(read_comment(path) or "")
        version = int(tag["version"])
        request = dict(tag["request"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise BadInput(
            f"{path.name} holds no Shoehorn request. Use a result as it was saved; editors and uploads often strip it."
        ) from error
    if version > TAG_VERSION:
        raise BadInput(f"{path.name} was made by a newer Shoehorn. Update to read its settings.")
    return request
