"""The process that owns the GPU: `python -m backends.jobs.queue.worker HOME PARENT_PID DEVICE DEFAULT_DEVICE`.

The second device is for jobs that name none, and an empty one is torch's choice. Started with no job waiting, the
worker calibrates the card and ends.
"""

import io
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import psutil
from PIL.Image import Image

from backends.adapters import parse_request
from backends.engine.devices import ram
from backends.engine.devices.device import find_device
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress, Throttle
from backends.errors import BadInput, Cancelled, JobFailed
from backends.files import fingerprint, read_json_object
from backends.jobs import results, resume
from backends.jobs.queue.database import Job, Queue, QueueUnavailable, WorkerUsage
from backends.jobs.runner import RESULT_FILE, Runner
from backends.store.home import Home

POLL_SECONDS = 0.25
PREVIEW_FRAME_MS = 220
AFTER_CRASH = "The worker stopped during this job, perhaps for lack of RAM, so it went on with offload disk."
Answer = TypeVar("Answer")


class _QueueListener:
    """A queue that cannot be written costs the page its progress, not the job its work."""

    def __init__(self, queue: Queue, job: int) -> None:
        self._queue = queue
        self._job = job
        self._throttle = Throttle(POLL_SECONDS)

    def progress(self, progress: Progress) -> None:
        if self._throttle.passes(progress):
            with suppress(QueueUnavailable):
                if self._queue.report(self._job, progress):
                    raise Cancelled

    def preview(self, picture: Image) -> None:
        """A strip of frames becomes an animation."""
        count = picture.info.get("frames", 1)
        width = picture.width // count
        first, *rest = (picture.crop((n * width, 0, (n + 1) * width, picture.height)) for n in range(count))
        png = io.BytesIO()
        first.save(png, "PNG", compress_level=1, save_all=True, append_images=rest, duration=PREVIEW_FRAME_MS)
        with suppress(QueueUnavailable):
            self._queue.show(self._job, png.getvalue())


def _patiently(write: Callable[[], Answer]) -> Answer:
    """Waits out a full disk. Ending the process would lose what it could not save."""
    while True:
        try:
            return write()
        except QueueUnavailable:
            time.sleep(POLL_SECONDS)


def run_job(job: Job, runner: Runner, queue: Queue, home: Home) -> bool:
    """Returns whether the process is fit to go on: an unknown error may have broken the GPU's context."""
    try:
        result = _result_of(job, runner, queue, home)
    except Cancelled:
        results.remove(home.output_of(job.id))
        _patiently(lambda: queue.finish(job.id, "cancelled"))
    except (BadInput, JobFailed, OSError) as error:
        _fail(queue, job, str(error))
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        _fail(queue, job, f"{type(error).__name__}: {error}\nThe details are in {home.worker_log}.")
        return False
    else:
        _patiently(lambda: queue.finish(job.id, "done", result))
    return True


def _fail(queue: Queue, job: Job, message: str) -> None:
    _patiently(lambda: queue.finish(job.id, "failed", error=message))


def _result_of(job: Job, runner: Runner, queue: Queue, home: Home) -> dict[str, Any]:
    out = home.output_of(job.id)
    options = MemoryOptions(**job.options)
    if job.progress is None:
        (out / RESULT_FILE).unlink(missing_ok=True)  # From a queue that was moved away.
    elif (out / RESULT_FILE).exists():  # The last worker ended between finishing the job and saying so.
        shutil.rmtree(out / resume.FOLDER, ignore_errors=True)
        return read_json_object(out / RESULT_FILE)
    for failed in map(home.output_of, _patiently(lambda: queue.failed_like(job.id))):
        if (failed / resume.FOLDER).is_dir() and not out.exists():
            failed.rename(out)  # Running a failed job again goes on from what it had made.
    notices = [
        f"{folder} changed while this job waited. It was used as it is now."
        for folder, asked in job.memo.folders.items()
        if os.path.exists(folder) and fingerprint([Path(folder)]) != asked
    ]
    if job.crashes and options.wanted_offload != "disk":
        options = replace(options, offload="disk")
        notices.append(AFTER_CRASH)
    result = runner.run(parse_request(job.request, home.root), options, out, _QueueListener(queue, job.id))
    return result | {"warnings": notices + result["warnings"]} if notices else result


def _watch_parent(parent: psutil.Process) -> None:
    """A page that was killed must not leave a process holding the card."""
    with suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_SECONDS)
    os._exit(0)


def _publish_usage(runner: Runner, queue: Queue) -> None:
    """Once now, which tells the supervisor that the worker has started, and then every second."""
    device = runner.engine.device
    total_bytes = device.card().total_bytes

    def publish() -> None:
        held = ram.own_bytes() + runner.engine.uploader.pinned_bytes
        sizes = (total_bytes, device.reserved_bytes(), held, runner.planned_bytes)
        queue.publish(WorkerUsage(device.name, device.is_gpu, *sizes, str(device.torch)))

    def repeat() -> None:
        while True:
            time.sleep(1)
            with suppress(QueueUnavailable):  # A full disk costs the panel a reading, no more.
                publish()

    publish()
    threading.Thread(target=repeat, daemon=True).start()


def _serve(runner: Runner, queue: Queue, home: Home, device: str, default_device: str) -> None:
    """Returns when a new process is needed. The supervisor then puts a claimed job back."""
    while True:
        job = _patiently(queue.claim)
        if job is None:
            runner.planned_bytes = 0
            time.sleep(POLL_SECONDS)
            continue
        try:
            if find_device(job.options.get("device") or default_device) != find_device(device):
                return
        except BadInput as refusal:
            queue.finish(job.id, "failed", error=str(refusal))
            continue
        if not run_job(job, runner, queue, home):
            return
        runner.engine.tidy()


def _keep_temporary_files_in(folder: Path) -> None:
    """The next worker then clears what a killed one left, and a clip that waits on disk is not in a RAM disk."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(folder)


def main(home_folder: str, parent_pid: str, device: str, default_device: str) -> None:
    """Runs the queue until another process is needed, or the page ends."""
    threading.Thread(target=_watch_parent, args=(psutil.Process(int(parent_pid)),), daemon=True).start()
    home = Home(Path(home_folder))
    _keep_temporary_files_in(home.cache / "worker")
    queue = Queue(home.database)
    runner = Runner(home, device or None)
    _publish_usage(runner, queue)
    if not queue.waiting():
        runner.machine(MemoryOptions())
    if queue.waiting():
        _serve(runner, queue, home, device, default_device)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BadInput as refusal:
        sys.exit(str(refusal))
