"""The ways a job can end early, other than a bug."""


class BadInput(Exception):
    """A request or a file is wrong. The message names the cause and the fix."""


class JobFailed(Exception):
    """A valid job could not finish, for a reason that the message explains to the user."""


class Cancelled(Exception):
    """The user stopped the job."""
