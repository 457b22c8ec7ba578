"""The jobs that wait, and the buttons that reorder, cancel and pause them."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from backends.jobs.queue.database import Job, Queue
from ui.web.events import QUIET
from ui.web.tabs.tab import Wiring

SHOWN_JOBS, SHOWN_CHARACTERS = 50, 70


def job_label(job: Job) -> str:
    return f"{job.id} · {' '.join(job.prompt.split())[:SHOWN_CHARACTERS] or job.request['model']}"


class QueueView:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._waiting = gr.Dropdown(
            [], label="Waiting, in order", allow_custom_value=True, visible=False, elem_id="waiting"
        )
        with gr.Row():
            self._moves = {
                gr.Button(name, size="sm", visible=False): step for name, step in (("Earlier", -1), ("Later", 1))
            }
            self._drop = gr.Button("Remove", size="sm", visible=False)
            self._pause = gr.Button("Pause the queue", size="sm")

    def connect(self, wiring: Wiring) -> None:
        queue, outputs = self._queue, [self._waiting, *self._moves, self._drop, self._pause]

        def on_chosen(button: gr.Button, act: Callable[[int], object]) -> None:
            def handle(chosen: str | None) -> list[Any]:
                if job := self._find(chosen):
                    act(job.id)
                return self._refresh(chosen)

            button.click(handle, self._waiting, outputs, **QUIET)

        def toggle(label: str, chosen: str | None) -> list[Any]:
            queue.set_switch("paused", label.startswith("Pause"))  # What this browser tab showed, whatever another did.
            return self._refresh(chosen)

        for button, step in self._moves.items():
            on_chosen(button, lambda job, step=step: queue.move(job, step))  # type: ignore[misc]
        on_chosen(self._drop, queue.cancel)
        self._pause.click(toggle, [self._pause, self._waiting], outputs, **QUIET)
        wiring.follow(self._refresh, [self._waiting], outputs)

    def _find(self, chosen: str | None) -> Job | None:
        return next((job for job in self._queue.queued(SHOWN_JOBS) if str(job.id) == chosen), None)

    def _refresh(self, chosen: str | None) -> list[Any]:
        jobs = self._queue.queued(SHOWN_JOBS)
        choices = [(f"{place}. Job {job_label(job)}", str(job.id)) for place, job in enumerate(jobs, 1)]
        value = chosen if self._find(chosen) else choices[0][1] if choices else None
        label = "Resume the queue" if self._queue.switch("paused") else "Pause the queue"
        return [
            gr.update(choices=choices, value=value, visible=bool(jobs)),
            *(gr.update(visible=bool(jobs)) for _ in range(3)),
            label,
        ]
