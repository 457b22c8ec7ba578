"""Where each phase of a job spends its time: which kernels keep the card busy, and which lines hold the host."""

import bisect
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from backends.engine.progress import Progress

ROOT = str(Path(__file__).parents[2])
SAMPLE_SECONDS = 0.004
LEAST_SECONDS = 0.04
LISTED = 12


class Profile:
    """A job's listener. What lies between two phases counts for the earlier."""

    def __init__(self) -> None:
        self._starts = [time.time_ns()]
        self._phases = ["start"]

    def progress(self, progress: Progress) -> None:
        if progress.phase != self._phases[-1]:
            self._starts.append(time.time_ns())
            self._phases.append(progress.phase)

    def preview(self, picture: object) -> None: ...

    @contextmanager
    def of_host(self) -> Iterator[None]:
        """Samples which line the job's thread is on."""
        seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        stop = threading.Event()
        job = threading.get_ident()

        def watch() -> None:
            last = time.perf_counter()
            while not stop.wait(SAMPLE_SECONDS):
                now = time.perf_counter()
                seconds[self._phases[-1]][_place(sys._current_frames()[job])] += now - last
                last = now

        (thread := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        _print("host", seconds)

    @contextmanager
    def of_card(self) -> Iterator[None]:
        """Records the kernels that the card runs."""
        import torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recording:
            yield
            self.progress(Progress("profiler"))
        seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        # Its own tables would take minutes for a song's million launches.
        for event in recording.profiler.kineto_results.events():
            if event.device_type().name == "CUDA":
                phase = self._phases[bisect.bisect(self._starts, event.start_ns()) - 1]
                is_transfer = event.name().startswith("Memcpy HtoD")  # Those overlap the kernels.
                seconds[f"{phase}, transfers" if is_transfer else phase][event.name()] += event.duration_ns() / 1e9
        _print("card", seconds)


def _place(frame: FrameType | None) -> str:
    """Our innermost line, or the kind of work if it is one that many lines ask for."""
    inside = []
    while frame and not frame.f_code.co_filename.startswith(ROOT):
        inside.append(frame.f_code.co_name)
        frame = frame.f_back
    kinds = {"triton_key": "Triton hashes itself", "_build": "Triton's C compiler", "_do_compile": "Triton compiles"}
    if kind := next((kinds[name] for name in inside if name in kinds), None):
        return kind
    return f"{frame.f_code.co_filename.removeprefix(ROOT)}:{frame.f_lineno}" if frame else "Python"


def _print(side: str, seconds: dict[str, dict[str, float]]) -> None:
    for phase, parts in seconds.items():
        print(f"  {side}, {phase}: {sum(parts.values()):.2f} s")
        for name, taken in Counter(parts).most_common(LISTED):
            if taken >= LEAST_SECONDS:
                print(f"    {taken:7.2f}  {name.replace('at::native::', '')[:140]}")
