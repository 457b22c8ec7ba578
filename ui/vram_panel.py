"""The card's live memory, the memory settings, and whether the job in the form will fit."""

import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gradio as gr
import psutil

import presets
from backends.engine.devices.survey import Reading, read_gpu, survey
from backends.engine.planning.options import OFFLOAD_MODES, QUANTIZATIONS, MemoryOptions
from backends.errors import BadInput
from backends.jobs.planning import FIXES
from backends.jobs.queue import WorkerUsage
from backends.jobs.studio import Studio
from backends.units import GIB
from ui import markup
from ui.usage_chart import SAMPLE_SECONDS, SAMPLES, Sample, chart_html, sample
from ui.verdict import comparison_html, verdict_html

NO_PRESET = "free"


class VramPanel:
    def __init__(self, studio: Studio) -> None:
        self._studio, options = studio, studio.options
        self._may_have_gpu = (card := survey(options.device)) is None or card.is_gpu
        self._samples: deque[Sample] = deque(maxlen=SAMPLES)
        if self._may_have_gpu:
            threading.Thread(target=self._keep_sampling, daemon=True).start()
        self.live = gr.HTML(self.read(), elem_id="vram")
        classes = [(card.label, name) for name, card in presets.card_classes().items()]
        self._preset = gr.Radio(
            [*classes, ("All that is free", NO_PRESET)],
            value=options.preset or studio.detected_preset() or NO_PRESET,
            label="Preset",
        )
        with gr.Row():
            self._offload = gr.Dropdown(OFFLOAD_MODES, value=options.offload, label="Offload", min_width=100)
            self._quantization = gr.Dropdown(
                QUANTIZATIONS, value=options.quantization, label="Quantization", min_width=100
            )
        self._compares = gr.Checkbox(label="Compare all of these", container=False)
        self.controls = [self._preset, self._offload, self._quantization, self._compares]
        self._fix = gr.Button(variant="primary", size="sm", visible=False)
        self._fix.click(self._apply_fix, self._fix, [self._offload, self._quantization], api_visibility="private")
        self.verdict_outputs = [gr.HTML(elem_id="verdict"), self._fix]
        gr.Button("Free the card", size="sm", visible=self._may_have_gpu).click(
            studio.free_card, api_visibility="private"
        )

    def options(self, values: Mapping[Any, Any]) -> MemoryOptions:
        preset = None if values[self._preset] == NO_PRESET else values[self._preset]
        return replace(
            self._studio.options, preset=preset, offload=values[self._offload], quantization=values[self._quantization]
        )

    def judge(self, request: Callable[[], dict[str, Any]], values: Mapping[Any, Any]) -> tuple[str, Any]:
        try:
            fields, options = request(), self.options(values)
            job = self._studio.plan(fields, options)
        except BadInput as error:
            return markup.refusal(error), gr.update(visible=False)
        comparison = comparison_html(self._studio, fields, options) if values[self._compares] else ""
        return verdict_html(job, comparison), gr.update(value=(job.fix or "").capitalize(), visible=bool(job.fix))

    def _apply_fix(self, label: str) -> list[Any]:
        return [FIXES.get(label.lower(), {}).get(name, gr.skip()) for name in ("offload", "quantization")]

    def read(self) -> str:
        return usage_html(*self._usage(), self._may_have_gpu, chart_html(self._samples.copy()))

    def _usage(self) -> tuple[Reading | None, WorkerUsage | None]:
        return read_gpu(self._studio.options.device), self._studio.queue.worker_usage()

    def _keep_sampling(self) -> None:
        """On the server, so that a page opened in mid-job has its past."""
        while True:
            with suppress(sqlite3.Error):
                if taken := sample(*self._usage(), self._studio.queue.current()):
                    self._samples.append(taken)
            time.sleep(SAMPLE_SECONDS)


def usage_html(reading: Reading | None, worker: WorkerUsage | None, may_have_gpu: bool, chart: str = "") -> str:
    ours = worker.reserved_bytes if worker else 0
    if reading:
        total, others = reading.total_bytes, max(0, reading.used_bytes - ours)
        gauges = {"% busy": reading.utilization_percent, " °C": reading.temperature_celsius}
        figures = [f"Shoehorn {ours / GIB:.1f}", f"others and the driver {others / GIB:.1f}"]
        figures += [f"{value}{unit}" for unit, value in gauges.items() if value is not None]
        gpu = [
            markup.heading(reading.name),
            markup.line(f"VRAM {reading.used_bytes / GIB:.1f} of {total / GIB:.1f} GiB"),
            markup.meter("VRAM", ours / total, others / total),
            markup.line(" · ".join(figures), quiet=True),
        ]
    elif worker and worker.is_gpu:
        gpu = [
            markup.heading(worker.name),
            markup.line(f"VRAM {ours / GIB:.1f} of {worker.total_bytes / GIB:.1f} GiB"),
            markup.meter("VRAM", ours / worker.total_bytes),
            markup.line("Other programs' share is unknown.", quiet=True),
        ]
    elif may_have_gpu and not worker:
        gpu = [markup.heading("VRAM unknown"), markup.line("It shows once a job starts.", quiet=True)]
    else:
        gpu = [markup.heading("No GPU"), markup.line("Jobs run on the CPU.", quiet=True)]
    ram = psutil.virtual_memory()
    used = ram.total - ram.available
    return markup.card(
        *gpu,
        chart,
        markup.line(f"RAM {used / GIB:.1f} of {ram.total / GIB:.1f} GiB"),
        markup.meter("RAM", used / ram.total),
    )
