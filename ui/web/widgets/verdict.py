"""Whether the job in the form will fit, phase by phase, and how other memory settings compare."""

from collections.abc import Iterator
from dataclasses import replace

import gradio as gr

from backends.engine.planning.options import OFFLOAD_MODES, QUANTIZATIONS, MemoryOptions
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.jobs.planning import PlannedJob
from backends.jobs.queue.studio import Studio
from backends.store import hub_cache
from backends.units import GIB, duration
from ui.web import markup
from ui.wording import PHASES, plan_notes

OFFLOADS, METHODS = ([name for name in names if name != "auto"] for names in (OFFLOAD_MODES, QUANTIZATIONS))


class ShortVerdict:
    """It stands by a tab's button, with the fix for a job that does not fit."""

    def __init__(self, elem_id: str) -> None:
        self.html = gr.HTML(elem_id=elem_id, elem_classes="short-verdict")
        self.fix = gr.Button(visible=False, elem_id=f"{elem_id}-fix", elem_classes="fix")


def short_html(job: PlannedJob) -> str:
    plan, lacks_disk = job.plan, job.download_bytes > hub_cache.free_bytes()
    if not plan.fits:
        needs = _vram(plan) if plan.vram_bytes > plan.budget_bytes else _ram(plan)
        return markup.card(markup.heading("Does not fit"), markup.line(f"It needs {needs}."), tone="bad")
    facts = [_vram(plan), f"about {duration(plan.seconds)}"]
    facts += [f"{job.download_bytes / 1e9:.0f} GB to download"] * (job.download_bytes > 1e9)
    headline = markup.heading("The disk is too full" if lacks_disk else "Fits")
    return markup.card(headline, markup.line(" · ".join(facts)), tone="bad" if lacks_disk else "good")


def verdict_html(job: PlannedJob) -> str:
    plan, notes = job.plan, plan_notes(job)
    if job.download_bytes:
        free = hub_cache.free_bytes()
        advice = " Free some space, or set HF_HOME to a folder on another disk." * (job.download_bytes > free)
        notes.append(f"The disk for downloads has {free / 1e9:.0f} GB free.{advice}")
    return markup.card(
        markup.heading(f"Predicted peak: {_vram(plan)}"),
        markup.line(job.problem or f"{_ram(plan)} · offload {plan.offload} · quantization {plan.quantization}", True),
        *_phases(plan),
        markup.bullets(notes),
    )


def _vram(plan: Plan) -> str:
    return f"{plan.vram_bytes / GIB:.1f} of {plan.budget_bytes / GIB:.1f} GiB"


def _ram(plan: Plan) -> str:
    return f"{plan.ram_bytes / GIB:.1f} of {plan.ram_budget_bytes / GIB:.1f} GiB of RAM"


def _phases(plan: Plan) -> Iterator[str]:
    for phase in plan.phases:
        name, share = PHASES.get(phase.name, phase.name), phase.vram_bytes / max(plan.budget_bytes, 1)
        yield markup.gauge(name, f"{phase.vram_bytes / GIB:.1f} GiB · {duration(phase.seconds)}", share)


def comparison_html(studio: Studio, fields: dict[str, object], options: MemoryOptions) -> str:
    def row(quantization: str) -> list[str]:
        try:  # A quantization can mean other default files, so each is prepared anew.
            plans = list(studio.plans(fields, replace(options, quantization=quantization), OFFLOADS))
        except BadInput:
            return [quantization, *["–"] * len(OFFLOADS)]
        cells = (f"{plan.vram_bytes / GIB:.1f}\n{duration(plan.seconds) if plan.fits else 'no fit'}" for plan in plans)
        return [quantization, *cells]

    caption = "Peak GiB and time, by quantization (down) and offload (across)"
    return markup.card(markup.table(caption, ["", *OFFLOADS], map(row, METHODS)))
