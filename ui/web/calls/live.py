"""All that moves by itself, in one answer, which an open page asks for about once a second."""

import zlib

from backends.engine.progress import Progress
from backends.jobs.queue.database import Job
from backends.jobs.queue.search import Filter
from backends.jobs.queue.studio import Studio
from ui.web.calls.models import download_progress
from ui.web.forms.state import Json
from ui.web.results import card
from ui.web.usage import monitor_of
from ui.wording import phase_text, time_text

MAX_FAILURES = 3


def pulse(studio: Studio, gpu: str | None = None) -> Json:
    """When either revision changes, the page asks again for the lists that it shows."""
    queue = studio.queue
    with queue.held_open():
        current = queue.current()
        return {
            "revision": queue.revision(),
            "modelsRevision": studio.library.downloads.revision(),
            "isPaused": queue.switch("paused"),
            "running": _running(current) if current and current.status == "running" else None,
            "work": _work(studio, current) if current else None,
            "usage": monitor_of(studio).read(gpu),
            "downloads": download_progress(studio),
        }


def failures(studio: Studio, since: float) -> list[Json]:
    """The newest jobs that failed after that time, in any tab."""
    failed = studio.queue.ended(Filter(status="failed"), MAX_FAILURES)
    return [card(studio, job) for job in failed if job.finished > since]


def free_card(studio: Studio) -> None:
    """Ends the worker. With work left, the queue pauses."""
    studio.free_card()


def _running(job: Job) -> Json:
    progress = job.progress or Progress("start")
    return {
        "id": job.id,
        "phase": phase_text(progress.phase),
        "detail": progress.detail,
        "fraction": round(progress.fraction, 3),
        "left": "" if progress.seconds_left is None else f"about {time_text(progress.seconds_left)} left",
        "preview": f"job/{job.id}/preview?{zlib.crc32(job.preview)}" if job.preview else None,
    }


def _work(studio: Studio, current: Job) -> Json:
    count = studio.queue.waiting()
    seconds = studio.queue.waiting_seconds()
    if current.status == "running":
        count += 1
        measured = current.progress and current.progress.seconds_left
        seconds += measured or current.memo.seconds or 0
    return {"count": count, "time": time_text(seconds) if seconds else ""}


CALLS = (pulse, failures, free_card)
