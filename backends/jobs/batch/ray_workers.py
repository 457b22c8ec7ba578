"""Workers on a Ray cluster: one actor for each GPU. Every machine needs the dependencies and the same paths."""

import logging
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from backends.errors import BadInput, JobFailed
from backends.jobs.batch.execution import Assignment, BatchWorker
from backends.jobs.batch.items import Item
from backends.jobs.batch.workers import Method, Worker, WorkerLost, WorkerUnavailable

ROOT = Path(__file__).resolve().parents[3]
START_SECONDS = 600
"""How long an actor may wait for a GPU before it is given up."""
CONNECT_SECONDS = 5


@contextmanager
def ray_workers(assignment: Assignment, address: str, say: Callable[[str], object]) -> Iterator[list[Worker]]:
    """With no address, Ray is started on this machine, for it alone."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this binds Ray to the loopback address.
    try:
        import ray
    except ImportError as error:
        listed = ROOT / "requirements-ray.txt"  # Only a checkout has it.
        raise BadInput(
            f'--ray needs Ray. Run: "{sys.executable}" -m pip install {f"-r {listed}" if listed.exists() else "ray"}'
        ) from error
    code = {"py_modules": [str(ROOT / package) for package in ("backends", "presets", "ui")]}
    own: Any = {} if address else {"include_dashboard": False, "object_store_memory": 100_000_000}
    try:
        if place := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d{1,5})", address):  # Ray itself would try for minutes.
            socket.create_connection((place[1], int(place[2])), CONNECT_SECONDS).close()
        ray.init(address or "local", runtime_env=code, logging_level=logging.WARNING, **own)
    except (OSError, OverflowError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        if not address:
            raise JobFailed(f"Ray could not start ({_gist(error)}). Leave out --ray on a single machine.") from error
        raise BadInput(
            f"Cannot use Ray at {address} ({_gist(error)}). Check the address, and that the cluster has this "
            "machine's versions of Ray and Python."
        ) from error
    try:
        counts = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        gpus = 0 if assignment.options.device == "cpu" else sum(counts)
        if not gpus and assignment.options.device != "cpu":
            no_gpu = "Ray reports no GPU; it sees an Intel card only where dpctl is installed."
            if assignment.options.device:
                raise BadInput(f"{no_gpu} Leave out --ray, or use --device cpu.")
            say(f"warning: {no_gpu} The batch runs on the CPU.")
        options = replace(assignment.options, device=None if gpus else "cpu")
        shared = replace(assignment, options=options, workers_on_machine=max(counts) if gpus else 1)
        yield [RayWorker(f"actor {number}", ray, shared, bool(gpus)) for number in range(gpus or len(counts))]
    finally:
        ray.shutdown()


def _gist(error: Exception) -> str:
    """A remote traceback has its cause at the end."""
    text = " ".join(str(error).split())
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-250:]}"


class RayWorker:
    """A `Worker` that is an actor."""

    def __init__(self, name: str, ray: Any, assignment: Assignment, has_gpu: bool) -> None:
        self.name = name
        self._ray = ray
        self._assignment = assignment
        self._has_gpu = has_gpu

    def start(self) -> None:
        # Ray would otherwise hold torch and OpenCV to one thread.
        threads = {"env_vars": {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "4")}}
        kind = self._ray.remote(
            num_gpus=int(self._has_gpu),
            num_cpus=0,
            max_concurrency=3,
            scheduling_strategy="SPREAD",
            runtime_env=threads,
        )
        self._actor = kind(BatchWorker).remote(self._assignment)

    def call(self, method: Method, item: Item) -> Any:
        actor = self._actor
        errors = self._ray.exceptions
        try:
            self._ray.get(actor.__ray_ready__.remote(), timeout=START_SECONDS)
            return self._ray.get(getattr(actor, method).remote(item))
        except errors.GetTimeoutError as error:
            raise WorkerUnavailable(f"it got no GPU within {START_SECONDS} s") from error
        except (errors.RayError, ConnectionError) as error:
            # Another actor would fare no better, as on a machine that lacks a dependency.
            cannot_start = isinstance(error, errors.RuntimeEnvSetupError | errors.ActorUnschedulableError)
            is_hopeless = cannot_start or getattr(error, "actor_init_failed", False)
            raise (WorkerUnavailable if is_hopeless else WorkerLost)(_gist(error)) from error

    def stop(self) -> None:
        with suppress(self._ray.exceptions.RayError, ConnectionError):  # The cluster has gone, and the actor with it.
            self._ray.kill(self._actor)
