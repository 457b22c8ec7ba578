"""The Image / Video tab. Its handlers only check, submit and read; the worker does the work."""

from typing import Any

import gradio as gr

from backends.errors import BadInput
from backends.jobs.studio import Studio
from ui import markup
from ui.job_view import JobView
from ui.video_form import VideoForm
from ui.vram_panel import VramPanel
from ui.wording import plan_headline, plan_notes


class ImageVideoTab:
    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        with gr.Row():
            with gr.Column(min_width=320):
                self._form = VideoForm(studio.preferences)
            with gr.Column(min_width=320):
                self._view = JobView(studio)

    def connect(self, page: gr.Blocks, timer: gr.Timer, panel: VramPanel) -> None:
        form, studio = self._form, self._studio

        def judge(values: dict[Any, Any]) -> str:
            try:
                request = form.request(values)
                job = studio.plan(request | {"prompt": request["prompt"] or "…"}, panel.options(values))
            except BadInput as error:
                return markup.card(markup.line(str(error)), tone="bad")
            tone = "bad" if job.problem else "good"
            return markup.card(markup.heading(plan_headline(job)), markup.bullets(plan_notes(job)), tone=tone)

        def submit(values: dict[Any, Any]) -> str:
            try:
                studio.submit(form.request(values, is_submitted=True), panel.options(values))
            except BadInput as error:
                return markup.card(markup.line(str(error)), tone="bad")
            return ""

        inputs = {*form.controls, *panel.controls}
        quiet = {"show_progress": "hidden", "api_visibility": "private"}
        gr.on(
            [page.load, *(switch.change for switch in form.switches)],
            form.adjust,
            form.switches,
            form.adjusted,
            trigger_mode="always_last",
            **quiet,
        )
        gr.on(
            [page.load, *(control.change for control in inputs)],
            judge,
            inputs,
            panel.verdict,
            trigger_mode="always_last",
            **quiet,
        )
        form.generate.click(submit, inputs, form.refusal, **quiet)
        self._view.connect(page, timer)
