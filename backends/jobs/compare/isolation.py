"""Calls a function in a process of its own, so that its memory is measured alone and its death is survived."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import TypeVar

from backends.engine.devices.ram import total_and_available_bytes
from backends.errors import BadInput, JobFailed
from backends.units import MIB

Value = TypeVar("Value")
WATCH_SECONDS = 0.1


class ProcessLost(JobFailed):
    """Its message holds nothing private."""


def in_own_process(work: Callable[[], Value], environment: Mapping[str, str], least_free_bytes: int = 0) -> Value:
    """The process is ended if it leaves less RAM free than `least_free_bytes`, before the desktop freezes."""
    context = multiprocessing.get_context("spawn")
    before = dict(os.environ)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(work, theirs), daemon=True)
    os.environ.update(environment)  # Libraries read it as they are imported, which is before `_answer` starts.
    try:
        process.start()
    finally:
        os.environ.clear()
        os.environ.update(before)
    theirs.close()
    try:
        while not ours.poll(WATCH_SECONDS):
            if total_and_available_bytes()[1] < least_free_bytes:
                raise ProcessLost(f"It ran out of RAM, and was ended with under {least_free_bytes // MIB} MiB free.")
        answer: Value | Exception = ours.recv()
    except (EOFError, OSError) as error:
        process.join(5)
        cause = "It crashed" if process.exitcode == 1 else "The system ended it, most often for want of RAM"
        raise ProcessLost(f"{cause} (status {process.exitcode}).") from error
    finally:
        process.kill()
        process.join()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _answer(work: Callable[[], object], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the parent, which then ends this.
    os.dup2(2, 1)  # Standard output is kept for the report.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        pipe.send(work())
    except (BadInput, JobFailed, OSError) as error:
        pipe.send((BadInput if isinstance(error, BadInput) else JobFailed)(str(error)))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(0)
