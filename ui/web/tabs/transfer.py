"""The Video to Video tab: its form, a preview of the controls, and the newest result or sweep."""

from typing import Any

import gradio as gr

from backends.adapters.transfer.controls import plain_frames, source_frames
from backends.adapters.transfer.request import MODEL
from backends.adapters.transfer.task import TransferTask
from backends.errors import BadInput, JobFailed
from backends.jobs.queue.database import Job
from ui.web import markup
from ui.web.controls import Request, Values
from ui.web.events import on_values
from ui.web.tabs.tab import Shared, Wiring
from ui.web.tabs.transfer_form import CONTROLS, MAX_SWEEP, TransferForm
from ui.web.widgets.job_status import JobStatus, summary_html


class TransferTab:
    label, models = "Video to Video", (MODEL,)

    def __init__(self, shared: Shared) -> None:
        self._studio = shared.studio
        with gr.Row():
            with gr.Column(min_width=320):
                self.form = TransferForm(shared)
                self.controls = self.form.controls
            with gr.Column(min_width=320):
                self.status = JobStatus("transfer-status")
                media = {"interactive": False, "buttons": ["download"]}
                self._previews = gr.Gallery(
                    label="Controls",
                    columns=2,
                    format="png",
                    object_fit="contain",
                    visible=False,
                    elem_id="controls",
                    **media,
                )
                playing = media | {"autoplay": True, "loop": True}
                self._comparison = gr.Video(label="Source and result", elem_id="comparison", **playing)
                with gr.Row(elem_id="sweep"):
                    self._swept = [gr.Video(visible=False, min_width=200, **playing) for _ in range(MAX_SWEEP)]
                self._summary = gr.HTML(elem_id="transfer-summary")
                self._files = gr.File(
                    label="Files", file_count="multiple", interactive=False, visible=False, elem_id="transfer-files"
                )
                self._shown = gr.Number(0, visible=False)  # When the last job that this browser tab saw ended.

    def connect(self, wiring: Wiring) -> None:
        form = self.form

        def draft(values: Values) -> Request:
            return {"prompt": "…"} | form.request(values)

        wiring.judge(form, draft)
        wiring.submit(form.generate, form.controls, lambda values: [form.request(values)], form.refusal)
        wiring.submit(form.sweep, [*form.controls, *form.sweep_controls], form.swept, form.refusal)
        inputs, shown = [*form.controls, form.frame, *wiring.settings.controls], [self._previews, form.refusal]
        on_values([form.preview.click], lambda values: self._preview(wiring, values), inputs, shown)
        outputs = [self._previews, self._comparison, *self._swept, self._summary, self._files, self._shown]
        wiring.follow(self._refresh, [self._shown], outputs)

    def restore(self, request: Request) -> dict[Any, Any]:
        return self.form.restore(request, self._studio.showable)

    def _preview(self, wiring: Wiring, values: Values) -> tuple[Any, str]:
        """What needs no network shows at once. If an estimator is needed too, the worker makes the whole set."""
        try:
            one_frame = {"stage": "controls", "frame": int(values[self.form.frame] or 0), "format": "png"}
            request, options = self.form.request(values) | one_frame, wiring.settings.options(values)
            task = self._studio.plan(request, options).task
            assert isinstance(task, TransferTask)
            named = task.signals.named()
            pictures = [(next(source_frames(task.request, task.source)), "Source")]
            pictures += [
                (next(plain_frames(task.request, task.source, signal)), _caption(name))
                for name, signal in named.items()
                if not signal.estimators
            ]
            is_queued = len(pictures) <= len(named) and bool(self._studio.submit([request], options))
        except (BadInput, JobFailed) as error:
            return gr.skip(), markup.refusal(error)
        note = markup.line("Depth and objects are estimated by the worker, and appear when it is done.", quiet=True)
        return gr.update(value=pictures, visible=True), note * is_queued

    def _refresh(self, shown: float) -> Any:
        jobs = self._studio.queue.done([MODEL], 4 * MAX_SWEEP)
        if not jobs or jobs[0].finished == shown:
            return gr.skip()
        updates: dict[Any, Any] = {self._shown: jobs[0].finished}
        new = [job for job in jobs if job.finished > shown]
        if preview := next((job for job in new if job.request["stage"] == "controls"), None):
            pictures = [
                (str(path), _caption(folder.name))
                for folder in self._studio.history.outputs(preview)
                for path in folder.glob("*.png")
            ]
            updates[self._previews] = gr.update(value=pictures, visible=True)
        if newest := next((job for job in new if job.request["stage"] == "video"), None):
            sweep = [job for job in reversed(jobs) if job.request["sweep"] == (newest.request["sweep"] or False)]
            updates |= self._result(newest, sweep)
        return updates

    def _result(self, job: Job, sweep: list[Job]) -> dict[Any, Any]:
        result, outputs = job.result or {}, self._studio.history.outputs(job)
        facts = [f"{result['frames']} frame{'s' * (result['frames'] > 1)} at {result['request']['fps']} a second"]
        files = [str(path) for path in outputs if path.is_file()]
        updates = {
            self._comparison: gr.update(
                value=None if sweep else self._playable(job, "comparison.mp4"), visible=not sweep
            ),
            self._summary: summary_html(job, result, facts, outputs[0]),
            self._files: gr.update(value=files, visible=bool(files)),
        }
        for number, video in enumerate(self._swept):
            updates[video] = gr.update(value=None, visible=False)
            for each in sweep[number : number + 1]:
                name = "video.mp4" if each.request["format"] == "h264" else "comparison.mp4"  # Browsers play no other.
                updates[video] = gr.update(value=self._playable(each, name), label=each.request["name"], visible=True)
        return updates

    def _playable(self, job: Job, name: str) -> str | None:
        return next(
            (str(path) for path in self._studio.history.outputs(job) if path.name == name and path.is_file()), None
        )


def _caption(name: str) -> str:
    kind, _, control = name.partition("_")
    return CONTROLS.get(control, name) + ", mask" * (kind == "mask")
