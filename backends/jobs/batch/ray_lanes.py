"""Lanes on a Ray cluster: one actor for each GPU. Every machine needs the dependencies and the same paths."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from backends.errors import BadInput
from backends.jobs.batch.items import Item
from backends.jobs.batch.lanes import Lane, LaneLost, Method, WorkerLost
from backends.jobs.batch.worker import Assignment, BatchWorker

ROOT = Path(__file__).resolve().parents[3]
START_SECONDS = 600
"""How long an actor may wait for a GPU before its lane gives up."""


@contextmanager
def ray_lanes(assignment: Assignment, address: str) -> Iterator[list[Lane]]:
    """With no address, Ray is started on this machine, for it alone."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this binds Ray to the loopback address.
    try:
        import ray
    except ImportError as error:
        raise BadInput(
            f'--ray needs Ray. Run: "{sys.executable}" -m pip install -r {ROOT / "requirements-ray.txt"}'
        ) from error
    code = {"py_modules": [str(ROOT / package) for package in ("backends", "presets", "ui")]}
    own: Any = {} if address else {"include_dashboard": False, "object_store_memory": 100_000_000}
    try:
        ray.init(address or "local", runtime_env=code, logging_level=logging.WARNING, **own)
    except (ConnectionError, ValueError) as error:
        raise BadInput(f"Cannot reach Ray at {address}: {error} Check the address.") from error
    try:
        counts = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        gpus = 0 if assignment.options.device == "cpu" else sum(counts)
        options = replace(assignment.options, device=None if gpus else "cpu")
        shared = replace(assignment, options=options, workers_on_machine=max(counts) if gpus else 1)
        yield [RayLane(f"actor {number}", ray, shared, bool(gpus)) for number in range(gpus or len(counts))]
    finally:
        ray.shutdown()


class RayLane:
    def __init__(self, name: str, ray: Any, assignment: Assignment, has_gpu: bool) -> None:
        self.name, self._ray, self._assignment, self._has_gpu = name, ray, assignment, has_gpu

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
        try:
            self._ray.get(actor.__ray_ready__.remote(), timeout=START_SECONDS)
            return self._ray.get(getattr(actor, method).remote(item))
        except self._ray.exceptions.GetTimeoutError as error:
            raise LaneLost(f"it got no GPU within {START_SECONDS} s") from error
        except self._ray.exceptions.RayError as error:
            raise WorkerLost(" ".join(str(error).split())[:300]) from error

    def stop(self) -> None:
        self._ray.kill(self._actor)
