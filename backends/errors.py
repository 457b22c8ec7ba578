"""The ways a job can end early, other than a bug."""

import errno

WINDOWS_PAGE_FILE_TOO_SMALL = 1455


def is_out_of_ram(error: BaseException) -> bool:
    """By its type or its number. Libraries that say so only in words are left to the caller."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) == WINDOWS_PAGE_FILE_TOO_SMALL
    return isinstance(error, MemoryError)


class BadInput(Exception):
    """A request or a file is wrong. The message names the cause and the fix."""

    def __init__(self, *message: object, field: str | None = None) -> None:
        super().__init__(*message)
        self.field = field
        """The request's field that is at fault, such as "loras.0.path", where one is."""


class JobFailed(Exception):
    """A valid job could not finish, for a reason that the message explains to the user."""


class DeadEnd(JobFailed):
    """The same seed would fail again, so a job that drew its own draws another next time."""


class PlanOutdated(JobFailed):
    """A kept file that the plan counted on is gone or damaged. A new plan makes it again."""


class SourceChanged(JobFailed):
    """A file that the job reads was replaced while it ran."""


class Cancelled(Exception):
    """The user stopped the job."""
