"""Compiles a job's Triton kernels on other threads, while its weights download or its first phases run."""

import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from backends.engine.kernels.launch import Launch, noting_launches
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.compiling import note_compiled
from backends.engine.planning.plan import Plan
from backends.engine.progress import Progress
from backends.engine.rehearsal import rehearse
from backends.engine.runtime import Engine
from backends.threads import THREADS


@contextmanager
def precompiling(engine: Engine, plan: Plan) -> Iterator[None]:
    """Around a download or a run. Whatever is not compiled in time is compiled at its first launch, as ever."""
    if type(engine.kernels) is Kernels or not any(phase.uncompiled for phase in plan.phases):
        yield
        return
    compiler = _Compiler(engine, plan)
    compiler.start()
    try:
        yield
    except BaseException:
        compiler.stop()
        raise
    finally:
        compiler.join()


class _Stopped(Exception): ...


class _Compiler(threading.Thread):
    """Also the rehearsals' listener, so that it can end them."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        super().__init__(name="precompile")
        self._engine = engine
        self._plan = plan
        self._pool = ThreadPoolExecutor(THREADS, thread_name_prefix="compile")
        self._seen: set[Hashable] = set()
        self._is_stopped = False

    def run(self) -> None:
        phases = {phase.uncompiled: phase for phase in self._plan.phases if phase.uncompiled}
        with self._pool, noting_launches(self._submit):
            for phase in phases.values():
                with suppress(Exception):  # The job itself meets any real fault, and explains it.
                    rehearse(self._plan, phase, self._engine.kernels, self._engine.device, self)
        if not self._is_stopped:
            note_compiled(self._engine.cache, phases)

    def stop(self) -> None:
        self._is_stopped = True
        self._pool.shutdown(wait=False, cancel_futures=True)

    def progress(self, progress: Progress) -> None:
        if self._is_stopped:
            raise _Stopped

    def preview(self, picture: object) -> None: ...

    def _submit(self, launch: Launch) -> None:
        if launch.variant not in self._seen:
            self._seen.add(launch.variant)
            self._pool.submit(self._compile, launch)

    def _compile(self, launch: Launch) -> None:
        with self._engine.device.using(None):
            launch.compile()[1, 1, 1]  # Asking for a grid builds the launcher, and starts nothing.
