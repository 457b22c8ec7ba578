"""The card's memory now and over the last minutes."""

import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from backends.engine.devices.ram import total_and_available_bytes
from backends.engine.devices.survey import Reading, read_gpu, survey
from backends.errors import BadInput
from backends.jobs.queue.database import Job, WorkerUsage
from backends.jobs.queue.studio import Studio
from backends.units import GIB
from ui.web.forms.state import Json
from ui.wording import phase_text

SAMPLE_SECONDS = 2
SAMPLES = 150


@dataclass(frozen=True)
class Sample:
    """The card at one moment."""

    name: str
    total_bytes: int
    ours_bytes: int
    others_bytes: int
    planned_bytes: int
    phase: str


def sample(reading: Reading | None, worker: WorkerUsage | None, job: Job | None = None) -> Sample | None:
    """Without NVML, other programs' share counts as 0."""
    ours = worker.reserved_bytes if worker else 0
    planned = worker.planned_bytes if worker else 0
    phase = job.progress.phase if worker and job and job.status == "running" and job.progress else ""
    if reading:
        ours = min(ours, reading.used_bytes)  # The worker's figure may be a second old.
        return Sample(reading.name, reading.total_bytes, ours, reading.used_bytes - ours, planned, phase)
    return Sample(worker.name, worker.total_bytes, ours, 0, planned, phase) if worker and worker.is_gpu else None


def usage(reading: Reading | None, worker: WorkerUsage | None, may_have_gpu: bool) -> Json:
    """The panel's figures, rounded as it shows them."""
    total, available = total_and_available_bytes()
    figures: Json = {"ramGib": _gib(total), "ramUsedGib": _gib(total - available)}
    now = sample(reading, worker)
    if now is None:
        return figures | {"card": "unknown" if may_have_gpu and not worker else "none"}
    return figures | {
        "card": "known",
        "name": now.name.removeprefix("NVIDIA ").removeprefix("GeForce "),
        "totalGib": _gib(now.total_bytes),
        "oursGib": _gib(now.ours_bytes),
        "othersGib": _gib(now.others_bytes) if reading else None,
        "busyPercent": reading and reading.utilization_percent,
        "celsius": reading and reading.temperature_celsius,
    }


class Monitor:
    """Samples on the server, so that a page opened in mid-job has its past."""

    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self._usual = studio.device_name(studio.options.device) or studio.options.device
        card = survey(self._usual)
        self._may_have_gpu = card is None or card.is_gpu
        self._samples = {device: deque[Sample](maxlen=SAMPLES) for device in (*studio.gpus, self._usual)}
        if self._may_have_gpu:
            threading.Thread(target=self._keep_sampling, daemon=True).start()

    def read(self, picked: str | None) -> Json:
        """The figures now, with the chart's."""
        device = picked if picked in self._samples and picked else self._usual
        past = self._samples[device].copy()
        chart = {
            "length": SAMPLES,
            "ours": [_gib(each.ours_bytes) for each in past],
            "others": [_gib(each.others_bytes) for each in past],
            "phases": [each.phase and phase_text(each.phase) for each in past],
            "plannedGib": _gib(next((each.planned_bytes for each in reversed(past) if each.planned_bytes), 0)),
        }
        return usage(read_gpu(device), self._studio.worker_on(device), self._may_have_gpu) | {"chart": chart}

    def _keep_sampling(self) -> None:
        studio = self._studio
        while True:
            for device, samples in self._samples.items():
                with suppress(BadInput):  # A card can drop off the bus, and come back.
                    if taken := sample(read_gpu(device), studio.worker_on(device), studio.queue.current()):
                        samples.append(taken)
            time.sleep(SAMPLE_SECONDS)


@cache
def monitor_of(studio: Studio) -> Monitor:
    """The first call starts it."""
    return Monitor(studio)


def _gib(nbytes: int) -> float:
    return round(nbytes / GIB, 1)
