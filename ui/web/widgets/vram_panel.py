"""The card's live memory, and the place for the verdict in full."""

import sqlite3
import threading
import time
from collections import deque
from contextlib import suppress

import gradio as gr

from backends.engine.devices.ram import total_and_available_bytes
from backends.engine.devices.survey import Reading, read_gpu, survey
from backends.errors import BadInput
from backends.jobs.queue.database import WorkerUsage
from backends.jobs.queue.studio import Studio
from backends.units import GIB
from ui.web import markup
from ui.web.events import QUIET
from ui.web.widgets.usage_chart import SAMPLE_SECONDS, SAMPLES, Sample, chart_html, sample


class VramPanel:
    def __init__(self, studio: Studio) -> None:
        self._studio, self._device = studio, studio.device_name(studio.options.device) or studio.options.device
        self._may_have_gpu = (card := survey(self._device)) is None or card.is_gpu
        self._samples: dict[str | None, deque[Sample]] = {
            device: deque(maxlen=SAMPLES) for device in (*studio.gpus, self._device)
        }
        if self._may_have_gpu:
            threading.Thread(target=self._keep_sampling, daemon=True).start()
        self.live = gr.HTML(self.read(None), elem_id="vram")
        gr.Button("Free the card", size="sm", visible=self._may_have_gpu).click(studio.free_card, **QUIET)
        self.above_verdict = gr.Row()  # For what must not move when the verdict grows.
        self.verdict, self.comparison = gr.HTML(elem_id="verdict"), gr.HTML(elem_id="memory-comparison")

    def read(self, picked: str | None) -> str:
        device = picked or self._device
        return usage_html(*self._usage(device), self._may_have_gpu, chart_html(self._samples[device].copy()))

    def _usage(self, device: str | None) -> tuple[Reading | None, WorkerUsage | None]:
        return read_gpu(device), self._studio.worker_on(device)

    def _keep_sampling(self) -> None:
        """On the server, so that a page opened in mid-job has its past."""
        while True:
            for device, samples in self._samples.items():
                with suppress(sqlite3.Error, BadInput):  # A card can drop off the bus, and come back.
                    if taken := sample(*self._usage(device), self._studio.queue.current()):
                        samples.append(taken)
            time.sleep(SAMPLE_SECONDS)


def usage_html(reading: Reading | None, worker: WorkerUsage | None, may_have_gpu: bool, chart: str = "") -> str:
    if now := sample(reading, worker):
        total, ours, others = now.total_bytes, now.ours_bytes, now.others_bytes
        figures = ["Other programs' share is unknown."]
        if reading:
            gauges = {"% busy": reading.utilization_percent, " °C": reading.temperature_celsius}
            figures = [f"Shoehorn {ours / GIB:.1f}", f"others and the driver {others / GIB:.1f}"]
            figures += [f"{value}{unit}" for unit, value in gauges.items() if value is not None]
        gpu = [
            markup.heading(now.name),
            markup.line(f"VRAM {(ours + others) / GIB:.1f} of {total / GIB:.1f} GiB"),
            markup.meter("VRAM", ours / total, others / total),
            markup.line(" · ".join(figures), quiet=True),
        ]
    elif may_have_gpu and not worker:
        gpu = [markup.heading("VRAM unknown"), markup.line("It shows once a job starts.", quiet=True)]
    else:
        gpu = [markup.heading("No GPU"), markup.line("Jobs run on the CPU.", quiet=True)]
    ram, available = total_and_available_bytes()
    used = ram - available
    return markup.card(
        *gpu,
        chart,
        markup.line(f"RAM {used / GIB:.1f} of {ram / GIB:.1f} GiB"),
        markup.meter("RAM", used / ram),
    )
