"""The process that owns the GPU: `python -m backends.jobs.worker HOME PARENT_PID DEVICE DEFAULT_DEVICE`.

The second device is for jobs that name none, and an empty one is torch's choice. Started with no job waiting, the
worker calibrates the card and ends.
"""

import io
import os
import shutil
import sqlite3
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
from PIL.Image import Image

from backends.adapters import parse_request
from backends.engine.devices import ram
from backends.engine.devices.device import find_device
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress, Throttle
from backends.errors import BadInput, Cancelled, JobFailed
from backends.jobs.home import Home
from backends.jobs.queue import Job, Queue, WorkerUsage
from backends.jobs.runner import Runner

POLL_SECONDS = 0.25


class _QueueListener:
    def __init__(self, queue: Queue, job: int) -> None:
        self._queue, self._job = queue, job
        self._throttle = Throttle(POLL_SECONDS)

    def progress(self, progress: Progress) -> None:
        if self._throttle.passes(progress) and self._queue.report(self._job, progress):
            raise Cancelled

    def preview(self, picture: Image) -> None:
        png = io.BytesIO()
        picture.save(png, "PNG", compress_level=1)
        self._queue.show(self._job, png.getvalue())


def run_job(job: Job, runner: Runner, queue: Queue, home: Home) -> bool:
    """Returns whether the process is fit to go on: an unknown error may have broken the GPU's context."""
    out = home.output_of(job.id)
    try:
        request = parse_request(job.request, home.root)
        result = runner.run(request, MemoryOptions(**job.options), out, _QueueListener(queue, job.id))
    except Cancelled:
        shutil.rmtree(out, ignore_errors=True)
        queue.finish(job.id, "cancelled")
    except (BadInput, JobFailed, OSError) as error:
        queue.finish(job.id, "failed", error=str(error))
    except Exception as error:
        traceback.print_exc()
        queue.finish(job.id, "failed", error=f"{type(error).__name__}: {error}\nThe details are in {home.worker_log}.")
        return False
    else:
        queue.finish(job.id, "done", result=result)
    return True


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
        planned = runner.planned_bytes
        queue.publish(WorkerUsage(device.name, device.is_gpu, total_bytes, device.reserved_bytes(), held, planned))

    def repeat() -> None:
        while True:
            time.sleep(1)
            with suppress(sqlite3.Error):  # A full disk costs the panel a reading, no more.
                publish()

    publish()
    threading.Thread(target=repeat, daemon=True).start()


def _serve(runner: Runner, queue: Queue, home: Home, device: str, default_device: str) -> None:
    """Returns when a new process is needed. The supervisor then puts a claimed job back."""
    while True:
        job = queue.claim()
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


def main(home_folder: str, parent_pid: str, device: str, default_device: str) -> None:
    threading.Thread(target=_watch_parent, args=(psutil.Process(int(parent_pid)),), daemon=True).start()
    home = Home(Path(home_folder))
    queue, runner = Queue(home.database), Runner(home, device or None)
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
