"""The Image / Video tab: its form, and the newest result."""

from typing import Any

import gradio as gr

from ui.web.controls import Request, Values
from ui.web.tabs.tab import Shared, Wiring
from ui.web.tabs.video_form import VIDEO_MODELS, VideoForm
from ui.web.widgets.job_status import JobStatus, summary_html


class ImageVideoTab:
    label, models = "Image / Video", tuple(VIDEO_MODELS)

    def __init__(self, shared: Shared) -> None:
        self._studio = shared.studio
        with gr.Row():
            asking, showing = gr.Column(min_width=320), gr.Column(min_width=320)
            with asking:
                self.form = VideoForm(shared, showing)
                self.controls = self.form.controls
            with showing:
                self.status = JobStatus("status")
                media = {"interactive": False, "show_label": False, "buttons": ["download"]}
                self._video = gr.Video(autoplay=True, loop=True, elem_id="video", **media)
                self._image = gr.Image(visible=False, elem_id="picture", **media)
                self._summary = gr.HTML(elem_id="summary")
                self._shown = gr.Number(0, visible=False)  # So that the same result is not sent again.

    def connect(self, wiring: Wiring) -> None:
        form = self.form

        def draft(values: Values) -> Request:
            request = form.request(values)
            return request | {"prompt": request["prompt"] or "…"}

        wiring.judge(form, draft)
        wiring.submit(form.generate, form.controls, lambda values: [form.request(values, True)], form.refusal)
        wiring.follow(self._refresh, [self._shown], [self._video, self._image, self._summary, self._shown])

    def restore(self, request: Request) -> dict[Any, Any]:
        return self.form.restore(request, self._studio.showable)

    def _refresh(self, shown_job: int) -> Any:
        job = next(iter(self._studio.queue.done(list(VIDEO_MODELS), 1)), None)
        if job is None or job.result is None or job.id == shown_job:
            return gr.skip()
        history, request = self._studio.history, job.result["request"]
        path, shown = history.outputs(job)[0], history.shown_file(job)
        is_video, value = path.suffix == ".mp4", str(shown) if shown else None
        facts = [f"{request['width']}x{request['height']}", f"{request['frames']} frame{'s' * (request['frames'] > 1)}"]
        return {
            self._video: gr.update(value=value if is_video else None, visible=is_video),
            self._image: gr.update(value=None if is_video else value, visible=not is_video),
            self._summary: summary_html(job, job.result, facts, path),
            self._shown: job.id,
        }
