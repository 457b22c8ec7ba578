"""The terminal or the pipes that a command writes to, and the signals that stop it."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from PIL.Image import Image

from backends.engine.progress import Progress, Throttle
from ui.wording import progress_text

STOPPING_SIGNALS = ("SIGTERM", "SIGHUP", "SIGBREAK")
"""Those of `kill`, a closed terminal and Windows' Ctrl+Break. No system has all three."""


def set_up_streams() -> None:
    """A pipe gets text as the system encodes file names. Windows' own default cannot spell most of them."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            encoding = None if stream.isatty() else sys.getfilesystemencoding()
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def answer(text: object) -> None:
    """Prints a command's result, for people or scripts."""
    _write(sys.stdout, text)


def say(message: str) -> None:
    """Prints what is only for people."""
    _write(sys.stderr, message)


def warn(warning: str) -> None:
    """Says it, marked as a warning."""
    say(f"warning: {warning}")


def _write(stream: TextIO, text: object) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        silence(stream)
        if stream is sys.stdout and not is_closed_pipe(error):
            raise


def is_closed_pipe(error: OSError) -> bool:
    """Windows calls it an invalid argument."""
    return isinstance(error, BrokenPipeError) or (
        os.name == "nt" and error.errno == errno.EINVAL and not error.filename
    )


def silence(stream: TextIO) -> None:
    """For a stream whose reader has gone. A job goes on without it, and Python's last flush does not fail."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def stopping_as_ctrl_c() -> Iterator[None]:
    """So that a job makes its last save. A signal that is ignored, as under `nohup`, stays so."""
    numbers = [getattr(signal, name) for name in STOPPING_SIGNALS if hasattr(signal, name)]
    is_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number in numbers if is_main_thread and signal.getsignal(number) == signal.SIG_DFL]

    def stop(*_: object) -> None:
        for number in taken:
            signal.signal(number, signal.SIG_IGN)  # A closing terminal sends several, which would cut the save short.
        raise KeyboardInterrupt

    for number in taken:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


class Console:
    """A line on standard error for each phase, and every few seconds within one."""

    INTERVAL_SECONDS = 5.0

    def __init__(self) -> None:
        self._throttle = Throttle(self.INTERVAL_SECONDS)

    def progress(self, progress: Progress) -> None:
        if self._throttle.passes(progress):
            say(f"{progress.fraction:4.0%}  {progress_text(progress)}")

    def preview(self, picture: Image) -> None:
        """A terminal has nowhere to show it."""
