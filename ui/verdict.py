"""Whether the job in the form will fit, phase by phase, and how other memory settings compare."""

from collections.abc import Iterator
from dataclasses import replace

from backends.engine.planning.options import OFFLOAD_MODES, QUANTIZATIONS, MemoryOptions
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.jobs import hub
from backends.jobs.planning import PlannedJob
from backends.jobs.studio import Studio
from backends.units import GIB, duration
from ui import markup
from ui.wording import PHASES, plan_headline, plan_notes

OFFLOADS, METHODS = ([name for name in names if name != "auto"] for names in (OFFLOAD_MODES, QUANTIZATIONS))


def verdict_html(job: PlannedJob, comparison: str = "") -> str:
    notes, tone = plan_notes(job), "bad" if job.problem else "good"
    if job.download_bytes:
        free = hub.free_bytes()
        notes.append(f"The disk for downloads has {free / 1e9:.0f} GB free.")
        if job.download_bytes > free:
            notes[-1] += " Free some space, or set HF_HOME to a folder on another disk."
            tone = "bad"
    parts = markup.heading(plan_headline(job)), *_phases(job.plan), markup.bullets(notes), comparison
    return markup.card(*parts, tone=tone)


def _phases(plan: Plan) -> Iterator[str]:
    for phase in plan.phases:
        name, share = PHASES.get(phase.name, phase.name), phase.vram_bytes / max(plan.budget_bytes, 1)
        yield markup.gauge(name, f"{phase.vram_bytes / GIB:.1f} GiB · {duration(phase.seconds)}", share)


def comparison_html(studio: Studio, fields: dict[str, object], options: MemoryOptions) -> str:
    def row(quantization: str) -> list[str]:
        try:  # A quantization can mean other default files, so each is prepared anew.
            plans = studio.plans(fields, replace(options, quantization=quantization), OFFLOADS)
        except BadInput:
            return [quantization, *["–"] * len(OFFLOADS)]
        cells = (f"{plan.vram_bytes / GIB:.1f}\n{duration(plan.seconds) if plan.fits else 'no fit'}" for plan in plans)
        return [quantization, *cells]

    caption = "Peak GiB and time, by quantization (down) and offload (across)"
    return markup.table(caption, ["", *OFFLOADS], map(row, METHODS))
