"""The card's memory over the last minutes, marked with the jobs' phases and the predicted peak."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from backends.engine.devices.survey import Reading
from backends.jobs.queue.database import Job, WorkerUsage
from backends.units import GIB
from ui.wording import PHASES

SAMPLE_SECONDS, SAMPLES = 2, 150
WIDTH, HEIGHT, LETTER_WIDTH = 300, 80, 5.5


@dataclass(frozen=True)
class Sample:
    name: str
    total_bytes: int
    ours_bytes: int
    others_bytes: int
    planned_bytes: int
    phase: str


def sample(reading: Reading | None, worker: WorkerUsage | None, job: Job | None = None) -> Sample | None:
    """Without NVML, other programs' share counts as 0."""
    ours, planned = (worker.reserved_bytes, worker.planned_bytes) if worker else (0, 0)
    phase = job.progress.phase if worker and job and job.status == "running" and job.progress else ""
    if reading:
        return Sample(reading.name, reading.total_bytes, ours, max(0, reading.used_bytes - ours), planned, phase)
    return Sample(worker.name, worker.total_bytes, ours, 0, planned, phase) if worker and worker.is_gpu else None


def chart_html(samples: Sequence[Sample]) -> str:
    """The newest sample is at the right edge. Ours is at the bottom, so that it can be read against the prediction."""
    if len(samples) < 2:
        return ""
    xs = [WIDTH * (SAMPLES - len(samples) + index) / (SAMPLES - 1) for index in range(len(samples))]

    def y(nbytes: int) -> str:
        return f"{HEIGHT * max(0, 1 - nbytes / samples[-1].total_bytes):.1f}"

    def area(name: str, heights: Sequence[int]) -> str:
        top = " ".join(f"{x:.0f},{y(nbytes)}" for x, nbytes in zip(xs, heights, strict=True))
        return f'<polygon class="{name}" points="{xs[0]:.0f},{HEIGHT} {top} {WIDTH},{HEIGHT}"/>'

    parts = [area("others", [each.ours_bytes + each.others_bytes for each in samples])]
    parts += [area("ours", [each.ours_bytes for each in samples]), *_phase_marks(samples, xs)]
    label = f"The last {SAMPLES * SAMPLE_SECONDS // 60} minutes"
    if planned := next((each.planned_bytes for each in reversed(samples) if each.planned_bytes), 0):
        parts.append(f'<path class="predicted" d="M0,{y(planned)}H{WIDTH}"/>')
        label += f"; dashed: predicted peak, {planned / GIB:.1f} GiB"
    drawing = (
        f'<svg class="chart" role="img" aria-label="{label}" viewBox="0 0 {WIDTH} {HEIGHT}">{"".join(parts)}</svg>'
    )
    return f'{drawing}<p class="quiet legend">{label}</p>'


def _phase_marks(samples: Sequence[Sample], xs: Sequence[float]) -> Iterator[str]:
    for phase, group in itertools.groupby(zip(samples, xs, strict=True), lambda pair: pair[0].phase):
        span, name = [x for _, x in group], PHASES.get(phase, phase)
        if phase:
            yield f'<path class="phase" d="M{span[0]:.0f},0V{HEIGHT}"><title>{escape(name)}</title></path>'
        if phase and span[-1] - span[0] > LETTER_WIDTH * len(name):
            yield f'<text x="{span[0] + 3:.0f}" y="10">{escape(name)}</text>'
