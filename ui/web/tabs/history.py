"""The queue, and a gallery of every job that has ended."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.jobs.queue.database import Job
from backends.jobs.queue.history import request_in
from ui.web import markup
from ui.web.controls import Request, Values
from ui.web.events import QUIET
from ui.web.tabs.tab import Shared, Wiring
from ui.web.widgets.job_status import JobStatus, summary_html
from ui.web.widgets.queue_view import QueueView, job_label

SHOWN_JOBS = 48
SOUND_SUFFIXES = (".flac", ".wav", ".mp3")
Restore = Callable[[Request], Mapping[Any, Any]]
"""From a request to the updates that open its tab and fill its form."""


class _Viewer:
    def __init__(self, elem_id: str) -> None:
        media = {"interactive": False, "show_label": False, "buttons": ["download"], "visible": False}
        with gr.Column(min_width=260, elem_id=elem_id, visible=False) as self._column:
            self._players = {
                (".mp4",): gr.Video(loop=True, height=360, **media),
                (".png",): gr.Image(height=360, **media),
                SOUND_SUFFIXES: gr.Audio(**media),
            }
            self._summary = gr.HTML()
        self.job = gr.Number(0, visible=False)
        self.outputs = [self._column, *self._players.values(), self._summary, self.job]

    def show(self, job: Job | None, path: Path | None, notes: Sequence[str] = ()) -> dict[Any, Any]:
        updates: dict[Any, Any] = {self._column: gr.update(visible=bool(job)), self.job: job.id if job else 0}
        for suffixes, player in self._players.items():
            plays = path is not None and path.suffix in suffixes
            updates[player] = gr.update(value=str(path) if plays else None, visible=plays)
        if job and job.result and path:
            updates[self._summary] = summary_html(job, job.result, [f"Job {job.id}"], path) + markup.bullets(notes)
        elif job:
            state = "Its files are missing." if job.result else job.error or job.status.capitalize()
            updates[self._summary] = markup.card(
                markup.heading(f"Job {job_label(job)}"), markup.line(state), tone="bad"
            )
        return updates


class HistoryTab:
    label = "Queue and history"

    def __init__(self, shared: Shared) -> None:
        studio = shared.studio
        self._studio, self._history, self._settings = studio, studio.history, shared.settings
        self.status, self._queue = JobStatus("queue-status"), QueueView(studio.queue)
        self._search = gr.Textbox(
            show_label=False, placeholder="Search prompts, lyrics, models and seeds", max_lines=1, elem_id="search"
        )
        self._gallery = gr.Gallery(
            show_label=False,
            columns=6,
            fit_columns=False,
            height=330,
            allow_preview=False,
            interactive=False,
            elem_id="gallery",
        )
        self._listed = gr.Textbox(visible=False)  # The gallery's job numbers.
        with gr.Row():
            self._chosen, self._kept = _Viewer("chosen"), _Viewer("kept")
        names = ("Use these settings", "Run again", "Send to", "Keep to compare", "Delete")
        with gr.Row(visible=False) as self._actions:
            self._buttons = {
                name: gr.Button(name, size="sm", min_width=130, variant="stop" if name == "Delete" else "secondary")
                for name in names
            }
        self._message = gr.HTML(elem_id="history-message")
        with gr.Row():
            self._dropped = gr.File(label="Drop a result here to restore its settings", height=140, elem_id="dropped")
            with gr.Column():
                self._exports = {
                    gr.Button(f"Export as {suffix[1:].upper()}", size="sm"): suffix for suffix in (".csv", ".jsonl")
                }
                self._exported = gr.File(show_label=False, interactive=False, visible=False, elem_id="exported")

    def connect(self, wiring: Wiring) -> None:
        buttons, chosen, listing = self._buttons, self._chosen, [self._gallery, self._listed]
        viewers = [*chosen.outputs, *self._kept.outputs, self._actions, buttons["Send to"], self._message]
        self._queue.connect(wiring)
        wiring.follow(self._list, [self._search, self._listed], listing)
        self._search.change(self._list, [self._search, self._listed], listing, trigger_mode="always_last", **QUIET)

        def choose(listed: str, kept: int, event: gr.SelectData) -> dict[Any, Any]:
            return self._view(int(listed.split()[event.index]), kept)

        def delete(job: int, kept: int) -> Any:
            if not job:
                return gr.skip()
            self._history.delete(int(job))
            return self._view(None, kept)

        self._gallery.select(choose, [self._listed, self._kept.job], viewers, **QUIET)
        buttons["Keep to compare"].click(lambda job: self._view(job, job), chosen.job, viewers, **QUIET)
        ask = "(job, kept) => [confirm(`Delete job ${job} and its files?`) ? job : 0, kept]"
        buttons["Delete"].click(delete, [chosen.job, self._kept.job], viewers, js=ask, **QUIET)
        buttons["Run again"].click(self._run_again, [chosen.job, self._settings.gpu], self._message, **QUIET)
        for button, suffix in self._exports.items():
            button.click(
                lambda suffix=suffix: gr.update(value=str(self._history.export(suffix)), visible=True),
                outputs=self._exported,
                **QUIET,
            )

    def connect_forms(self, restore: Restore, outputs: Sequence[Any]) -> None:
        def restoring(find: Callable[[Any], Request]) -> Callable[[Any], Any]:
            def handle(source: Any) -> Any:
                try:
                    return {**restore(self._studio.parse(find(source)).model_dump(mode="json")), self._message: ""}
                except BadInput as error:
                    return {self._message: markup.refusal(error)}

            return handle

        targets = [*outputs, self._message]
        self._buttons["Use these settings"].click(
            restoring(lambda job: self._job(job).full_request), self._chosen.job, targets, **QUIET
        )
        settings = self._settings
        sequel = restoring(lambda values: settings.at_speed(self._sequel(values), values))
        inputs = {self._chosen.job, settings.preset, settings.gpu, settings.speed}
        self._buttons["Send to"].click(sequel, inputs, targets, **QUIET)
        self._dropped.upload(restoring(lambda path: request_in(Path(path))), self._dropped, targets, **QUIET)

    def _list(self, search: str | None, listed: str | None) -> Any:
        jobs = self._studio.queue.ended(search or "", SHOWN_JOBS)
        numbers = " ".join(str(job.id) for job in jobs)
        if numbers == (listed or ""):
            return gr.skip()
        return [(str(self._history.thumbnail(job)), job_label(job)) for job in jobs], numbers

    def _job(self, number: Any) -> Job:
        if job := self._studio.queue.get(int(number or 0)):
            return job
        raise BadInput("That job has been deleted. Choose another.")

    def _view(self, chosen: int | None, kept: int | None) -> dict[Any, Any]:
        first, second = (self._studio.queue.get(int(number or 0)) for number in (chosen, kept))
        path, other = (self._history.shown_file(job) if job else None for job in (first, second))
        notes = _differences(second.full_request, first.full_request) if first and second else []
        target = {".png": "Send to Image / Video", ".mp4": "Send to Video to Video"}.get(path.suffix if path else "")
        updates = {self._actions: gr.update(visible=bool(first)), self._message: ""}
        updates[self._buttons["Send to"]] = gr.update(value=target, visible=bool(target))
        return updates | self._chosen.show(first, path) | self._kept.show(second, other, notes)

    def _run_again(self, number: int, gpu: str | None) -> str:
        """As it was asked, so a job without a seed gets a new one."""
        try:
            job = self._job(number)
            options = replace(MemoryOptions(**job.options), device=self._settings.device(gpu))
            [queued] = self._studio.submit([job.request], options)
        except BadInput as error:
            return markup.refusal(error)
        return markup.line(f"Queued as job {queued}.")

    def _sequel(self, values: Values) -> Request:
        job, defaults = self._job(values[self._chosen.job]), self._settings.defaults(values)
        path = self._history.shown_file(job)
        if path is None:
            raise BadInput("That job's files are missing. Run it again.")
        if path.suffix != ".png":
            model = "cosmos-transfer25"
            return defaults.fields("transfer", model) | {"model": model, "video": str(path), "prompt": job.prompt}
        is_quick = defaults.tabs.get("video", {}).get("recipe") == "lightning"
        fields = {"model": "wan22-i2v-a14b", "recipe": "lightning"} if is_quick else {"model": "wan22-ti2v-5b"}
        return fields | {"image": str(path), "prompt": job.prompt}


def _differences(kept: Request, chosen: Request) -> list[str]:
    names = [name for name in kept | chosen if kept.get(name) != chosen.get(name)]
    return [f"{name}: {_short(kept.get(name))} here, {_short(chosen.get(name))} in the other" for name in names]


def _short(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:80]}…"
