"""The Music tab: its form, the latest takes, and a score to read and edit."""

from pathlib import Path
from typing import Any

import gradio as gr

from backends.adapters.yue2.request import MODEL
from backends.jobs.queue.database import Job
from backends.units import clock_time
from ui.web import markup
from ui.web.controls import Request
from ui.web.events import QUIET
from ui.web.tabs.song_form import MAX_TAKES, SongForm
from ui.web.tabs.tab import Shared, Wiring
from ui.web.widgets.job_status import JobStatus, summary_html

VENDOR = Path(__file__).parents[1] / "vendor"
NOTATION_SCRIPT = f"<script>{(VENDOR / 'abcjs-basic-min.js').read_text('utf-8')}</script>"
# The score reaches the page as a property and is drawn as SVG, so none of it is ever read as HTML.
DRAW = """
const draw = () => window.ABCJS
    ? ABCJS.renderAbc(element.querySelector(".sheet"), props.value || "", {responsive: "resize", staffwidth: 560,
        wrap: {minSpacing: 1.6, maxSpacing: 2.7, preferredMeasuresPerLine: 4}})
    : setTimeout(draw, 100);
draw();
watch("value", draw);
"""


class MusicTab:
    label, models = "Music", (MODEL,)

    def __init__(self, shared: Shared) -> None:
        self._studio = shared.studio
        with gr.Row():
            with gr.Column(min_width=320):
                self.form = SongForm(shared)
            with gr.Column(min_width=320):
                self.status = JobStatus("song-status")
                self._player = gr.Audio(interactive=False, show_label=False, buttons=["download"], elem_id="player")
                self._take = gr.Dropdown([], label="Latest takes", allow_custom_value=True, elem_id="take")
                self._summary = gr.HTML(elem_id="song-summary")
                self._edit = gr.Button("Edit this take's score", size="sm", visible=False)
                self._notation = gr.HTML(
                    html_template='<div class="sheet"></div>', js_on_load=DRAW, max_height=480, elem_id="notation"
                )
                hint = '"Score first" puts one here. You can also paste your own.'
                self._score = gr.Textbox(
                    label="Score in ABC notation", info=hint, lines=3, max_lines=14, elem_id="score"
                )
                self._score_notes = gr.HTML(elem_id="score-notes")
                self._render = gr.Button("Render from this score")
                self._score_refusal = gr.HTML(elem_id="score-refusal")
                self._shown = gr.Number(0, visible=False)  # When the last job that this browser tab saw ended.
        self.controls = [*self.form.controls, self._score]

    def connect(self, wiring: Wiring) -> None:
        form, controls = self.form, self.form.controls
        wiring.judge(form, form.request)
        wiring.submit(form.generate, controls, form.takes, form.refusal)
        wiring.submit(form.score_first, controls, lambda values: form.takes(values, stage="plan")[:1], form.refusal)
        wiring.submit(
            self._render,
            [*controls, self._score],
            lambda values: form.takes(values, abc=values[self._score] or ""),
            self._score_refusal,
        )
        wiring.follow(self._refresh, [self._shown], [self._take, self._score, self._score_notes, self._shown])
        self._take.change(self._play, self._take, [self._player, self._summary, self._edit], **QUIET)
        self._edit.click(lambda take: self._score_of(self._job(take)), self._take, self._score, **QUIET)
        self._score.change(None, self._score, self._notation, js="(score) => score", **QUIET)

    def restore(self, request: Request) -> dict[Any, Any]:
        return self.form.restore(request) | {self._score: request["abc"] or ""}

    def _refresh(self, shown: float) -> Any:
        jobs = self._studio.queue.done([MODEL], 2 * MAX_TAKES)
        if not jobs or jobs[0].finished == shown:
            return gr.skip()
        updates: dict[Any, Any] = {self._shown: jobs[0].finished}
        songs = [(_label(job), str(job.id)) for job in jobs if job.request["stage"] == "audio"]
        if songs:
            updates[self._take] = gr.update(choices=songs, value=songs[0][1])
        for job in reversed(jobs):
            if job.result and (job.finished > shown if shown else job is jobs[0]) and job.request["stage"] == "plan":
                updates |= {self._score: self._score_of(job), self._score_notes: markup.bullets(job.result["warnings"])}
        return updates

    def _job(self, take: str | None) -> Job | None:
        return next((job for job in self._studio.queue.done([MODEL], 8 * MAX_TAKES) if str(job.id) == take), None)

    def _score_of(self, job: Job | None) -> Any:
        path = job and self._studio.home.output_of(job.id) / "score.abc"
        return path.read_text("utf-8", errors="replace") if path and path.is_file() else gr.skip()

    def _play(self, take: str | None) -> Any:
        job = self._job(take)
        if job is None or job.result is None or job.request["stage"] != "audio":
            return gr.skip()
        path = self._studio.history.outputs(job)[0]
        summary = summary_html(job, job.result, [clock_time(job.result["audio_seconds"])], path)
        return str(path) if path.is_file() else None, summary, gr.update(visible="score.abc" in job.result["outputs"])


def _label(job: Job) -> str:
    seconds = (job.result or {}).get("audio_seconds", 0)
    return f"Job {job.id} · {clock_time(seconds)} · seed {job.request['seed']}"
