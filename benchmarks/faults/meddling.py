"""What the benchmarks change inside a worker."""

import functools
import gc
import importlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from torch.overrides import TorchFunctionMode

from backends.engine.progress import Progress
from backends.engine.sampling import solver
from backends.engine.sampling.saver import Saver
from backends.jobs.queue import worker
from backends.jobs.runner import Runner
from tests.support.guardrail import GuardrailDouble
from tests.support.shortages import SHORTAGES

WITHOUT_TORCH = ("check_text", "check_frames", "controls", "finish")
for family in ("wan", "cosmos3", "transfer", "yue2"):
    importlib.import_module(f"backends.adapters.{family}.pipeline")
gc.freeze()  # Or each fork's first collection would copy the libraries' pages.


def work(meddling: str, home: str, *arguments: str) -> None:
    """Runs a worker inside the context that `meddling` names."""
    runner = functools.partial(Runner, guardrail=GuardrailDouble)
    with mock.patch.object(worker, "Runner", runner), globals()[meddling](Path(home)):
        worker.main(home, *arguments)


def nothing(home: Path) -> AbstractContextManager[object]:
    return nullcontext()


def save_often(home: Path) -> AbstractContextManager[object]:
    """A tiny job is over in less than the usual interval. This way kills land in saves, too."""
    return mock.patch.object(solver, "SAVE_EVERY_SECONDS", 0.02)


class _Failing(TorchFunctionMode):
    """Once it is given an error, the tenth operation from then on raises that."""

    make_error: Callable[[], BaseException] | None = None
    operations = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.make_error:
            self.operations = (self.operations + 1) % 10
            if not self.operations:
                make_error = self.make_error
                self.make_error = None
                raise make_error()
        return function(*args, **kwargs or {})


@contextmanager
def run_short(home: Path) -> Iterator[None]:
    """`fault.json` names a phase, which of its reports to fail after, and the error. It is deleted once used."""
    failing = _Failing()
    report = worker._QueueListener.progress
    path = home / "fault.json"
    heard: list[Progress] = []

    def progress(listener: Any, progress: Progress) -> None:
        report(listener, progress)
        with (home / "reports.txt").open("a") as reports:
            print(listener._job, progress.phase, file=reports)
        if path.exists() and (fault := json.loads(path.read_text()))["phase"] == progress.phase:
            heard.append(progress)
            if len(heard) >= fault["report"]:
                path.unlink()
                heard.clear()
                make_error: Callable[[], Any] = SHORTAGES[fault["error"] % len(SHORTAGES)]
                if progress.phase in WITHOUT_TORCH:
                    raise make_error()
                failing.make_error = make_error

    with failing, mock.patch.object(worker._QueueListener, "progress", progress):
        yield


@contextmanager
def time_saving(home: Path) -> Iterator[None]:
    """Appends to `saving.txt` the seconds for which each call of a saver held its loop up."""

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            try:
                return method(*arguments)
            finally:
                print(time.perf_counter() - start, file=log)

        return call

    methods: dict[str, Any] = {name: timed(getattr(Saver, name)) for name in ("offer", "withdraw", "__exit__")}
    with (home / "saving.txt").open("a", buffering=1) as log, mock.patch.multiple(Saver, **methods):
        yield
