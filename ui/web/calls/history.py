"""The queue and the jobs that have ended: listing, marking, moving and deleting them."""

from collections import Counter
from typing import Literal

from backends.adapters import MODELS
from backends.jobs.queue.search import Filter, tab_of
from backends.jobs.queue.studio import Studio
from ui.web.forms.state import Json
from ui.web.forms.values import by_path
from ui.web.forms.words import Words
from ui.web.results import card, detail, found

PAGE_JOBS = 48
STRIP_JOBS = 24
SHOWN_CHARACTERS = 80


def strip(studio: Studio, tab: str) -> Json:
    """A tab's waiting and recent jobs, and how far its folder of clips has come."""
    unfinished = [job for job in studio.queue.unfinished() if tab_of(job.request) == tab]
    ended = studio.queue.ended(Filter(tab=tab), STRIP_JOBS)
    left = Counter(job.memo.group for job in unfinished)
    group = next((job.memo for job in unfinished if job.memo.group), None)
    return {
        "unfinished": [card(studio, job) for job in unfinished[:STRIP_JOBS]],
        "ended": [card(studio, job) for job in ended],
        "group": group and {"size": group.group_size, "left": left[group.group], "name": group.group},
    }


def jobs(studio: Studio, numbers: list[int]) -> list[Json]:
    """All about each of these that still exists."""
    known = map(studio.queue.get, numbers)
    return [detail(studio, job) for job in known if job]


def queue(studio: Studio) -> list[Json]:
    """The running job, and every waiting one in order."""
    return [card(studio, job) for job in studio.queue.unfinished()]


def history(studio: Studio, wanted: Filter, page: int = 0) -> Json:
    """One page of the jobs that have ended, newest first. Past the end, the last."""
    count = studio.queue.count_ended(wanted)
    pages = max(1, -(-count // PAGE_JOBS))
    page = min(max(page, 0), pages - 1)
    ended = studio.queue.ended(wanted, PAGE_JOBS, page * PAGE_JOBS)
    return {
        "jobs": [card(studio, job) for job in ended],
        "count": count,
        "page": page,
        "pages": pages,
        "models": MODELS,
    }


def differences(studio: Studio, kept: int, chosen: int) -> list[list[str]]:
    """Each setting in which two jobs differ: its label and both values."""
    first, second = (by_path(found(studio, number).full_request) for number in (kept, chosen))
    words = [Words(request["model"], studio.home.root) for request in (first, second)]
    return [
        [words[0].label(path) or words[1].label(path) or path]
        + [
            each.value(path, request.get(path))[:SHOWN_CHARACTERS]
            for each, request in zip(words, (first, second), strict=True)
        ]
        for path in first | second
        if first.get(path) != second.get(path)
    ]


def favour(studio: Studio, job: int, is_favourite: bool) -> None:
    """Marks a job, or takes the mark off."""
    studio.queue.set_favourite(found(studio, job).id, is_favourite)


def delete(studio: Studio, numbers: list[int]) -> None:
    """Deletes jobs that have ended, with their files."""
    studio.delete(numbers)


def cancel(studio: Studio, job: int) -> None:
    """Ends a job, waiting or running."""
    studio.cancel(found(studio, job).id)


def withdraw(studio: Studio, job: int) -> None:
    """Takes a job out of the queue, unless it has started meanwhile."""
    studio.withdraw(found(studio, job).id)


def cancel_group(studio: Studio, name: str) -> None:
    """Ends what is left of a comparison, some takes or a folder of clips."""
    for job in reversed(studio.queue.unfinished()):
        if name and job.memo.group == name:
            studio.cancel(job.id)


def move(studio: Studio, job: int, step: Literal[-1, 1]) -> None:
    """One place sooner or later."""
    studio.queue.move(job, step)


def pause(studio: Studio, is_paused: bool) -> None:
    """Pausing frees the card. The running job later goes on from its last saved step."""
    studio.queue.set_switch("paused", is_paused)


CALLS = (strip, jobs, queue, history, differences, favour, delete, cancel, withdraw, cancel_group, move, pause)
