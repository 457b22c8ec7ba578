"""The running job's progress and preview, and the newest result. All of it is read from the server."""

from typing import Any

import gradio as gr

from backends.engine.progress import Progress
from backends.jobs.queue import Job
from backends.jobs.studio import Studio
from backends.units import duration
from ui import markup
from ui.wording import progress_text

SHOWN_PROMPT_CHARACTERS = 300


class JobView:
    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self._status = gr.HTML(elem_id="status")
        self._cancel = gr.Button("Cancel", variant="stop", visible=False)
        media = {"interactive": False, "show_label": False, "buttons": ["download"]}
        self._video = gr.Video(autoplay=True, loop=True, elem_id="video", **media)
        self._image = gr.Image(visible=False, elem_id="picture", **media)
        self._summary = gr.HTML(elem_id="summary")
        # What this browser tab is showing, so that a tick does not send it again.
        self._shown_result = gr.Number(0, visible=False)
        self._shown_job = gr.Number(0, visible=False)

    def connect(self, page: gr.Blocks, timer: gr.Timer) -> None:
        shown = [self._shown_result, self._shown_job]
        outputs = [self._status, self._cancel, self._video, self._image, self._summary, *shown]
        quiet = {"show_progress": "hidden", "api_visibility": "private"}
        gr.on([page.load, timer.tick], self._refresh, shown, outputs, **quiet)
        # The job that the user sees, not the one that may have started since.
        self._cancel.click(lambda job: self._studio.queue.cancel(int(job or 0)), self._shown_job, **quiet)

    def _refresh(self, shown_result: int, shown_job: int) -> dict[Any, Any]:
        queue = self._studio.queue
        current, done = queue.current(), queue.newest_done()
        updates = {self._status: _progress_html(current, queue.waiting()) if current else _ending_html(queue.newest())}
        if (job := current.id if current else 0) != shown_job:
            updates |= {self._cancel: gr.update(visible=bool(job)), self._shown_job: job}  # type: ignore[dict-item]
        if done and done.result and done.id != shown_result:
            updates |= self._result(done, done.result) | {self._shown_result: done.id}
        return updates

    def _result(self, job: Job, result: dict[str, Any]) -> dict[Any, Any]:
        path = self._studio.home.output_of(job.id) / result["outputs"][0]
        shown = min(path.glob("*.png"), default=path) if path.is_dir() else path
        is_video, value = shown.suffix == ".mp4", str(shown) if shown.is_file() else None
        request = result["request"]
        facts = [f"{request['width']}x{request['height']}", f"{request['frames']} frame{'s' * (request['frames'] > 1)}"]
        facts += [f"seed {request['seed']}", duration(sum(result["seconds"].values()))]
        facts += [f"peak VRAM {result['peak_vram_gib']:.1f} GiB"] if result["peak_vram_gib"] else []
        summary = markup.card(
            markup.heading(" · ".join(facts)),
            _prompt_line(job),
            markup.line(str(path) if value else f"{path} is missing.", quiet=True),
            markup.bullets([*result["warnings"], *(f"Lossy: {entry}." for entry in result["lossy"])]),
        )
        return {
            self._video: gr.update(value=value if is_video else None, visible=is_video),
            self._image: gr.update(value=None if is_video else value, visible=not is_video),
            self._summary: summary,
        }


def _prompt_line(job: Job) -> str:
    prompt = job.request["prompt"]
    return markup.line(prompt[:SHOWN_PROMPT_CHARACTERS] + "…" * (len(prompt) > SHOWN_PROMPT_CHARACTERS))


def _progress_html(job: Job, waiting: int) -> str:
    progress, behind = job.progress or Progress("start"), waiting - (job.status == "queued")
    return markup.card(
        markup.heading("Cancelling" if job.cancel_asked else progress_text(progress)),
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
