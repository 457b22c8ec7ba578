"""The running job's progress, preview and Cancel button, and a finished job's summary. All are read from the server."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from backends.engine.progress import Progress
from backends.jobs.queue.database import Job, Queue
from backends.units import duration
from ui.web import markup
from ui.web.events import QUIET
from ui.web.tabs.tab import Wiring
from ui.wording import progress_text

SHOWN_PROMPT_CHARACTERS = 300


class JobStatus:
    def __init__(self, elem_id: str) -> None:
        self.html = gr.HTML(elem_id=elem_id)
        self._cancel = gr.Button("Cancel", variant="stop", visible=False)

    def connect(self, wiring: Wiring) -> None:
        job = wiring.current_job
        job.change(None, job, self._cancel, js='(job) => ({__type__: "update", visible: job > 0})', **QUIET)
        # The job that the user sees, not the one that may have started since.
        self._cancel.click(lambda job: wiring.studio.queue.cancel(int(job or 0)), job, **QUIET)

    def refresh(self, queue: Queue, current: Job | None) -> dict[Any, str]:
        return {
            self.html: _progress_html(current, queue.waiting(), queue.switch("paused"))
            if current
            else _ending_html(queue.newest())
        }


def summary_html(job: Job, result: dict[str, Any], facts: Sequence[str], path: Path) -> str:
    facts = [*facts, f"seed {result['request']['seed']}", f"made in {duration(sum(result['seconds'].values()))}"]
    plan, peak = result["plan"], result["peak_vram_gib"]
    facts += [f"peak VRAM {peak:.1f} GiB"] if peak else []
    predicted = f"Predicted: {duration(plan['seconds'])}" + f" and {plan['peak_vram_gib']:.1f} GiB" * bool(peak)
    return markup.card(
        markup.heading(" · ".join(facts)),
        markup.line(predicted, quiet=True),
        _prompt_line(job),
        markup.line(str(path) if path.exists() else f"{path} is missing.", quiet=True),
        markup.bullets([*result["warnings"], *(f"Lossy: {entry}." for entry in result["lossy"])]),
    )


def _prompt_line(job: Job) -> str:
    prompt = job.prompt
    return markup.line(prompt[:SHOWN_PROMPT_CHARACTERS] + "…" * (len(prompt) > SHOWN_PROMPT_CHARACTERS))


def _progress_html(job: Job, waiting: int, is_paused: bool) -> str:
    progress, behind = job.progress or Progress("start"), waiting - (job.status == "queued")
    return markup.card(
        markup.heading("Paused" if is_paused else "Cancelling" if job.cancel_asked else progress_text(progress)),
        markup.meter("Progress", progress.fraction),
        _prompt_line(job),
        markup.line(f"{behind} more waiting", quiet=True) if behind > 0 else "",
        markup.picture(job.preview, "Preview") if job.preview else "",
    )


def _ending_html(job: Job | None) -> str:
    if job is None or job.status == "done":
        return ""
    if job.status == "cancelled":
        return markup.card(markup.heading("Cancelled"))
    return markup.card(markup.heading("Failed"), markup.line(job.error or ""), tone="bad")
