"""The card's live memory, the memory settings, and whether the job in the form will fit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gradio as gr
import psutil

import presets
from backends.engine.devices.survey import Reading, read_gpu, survey
from backends.engine.planning.options import OFFLOAD_MODES, QUANTIZATIONS, MemoryOptions
from backends.jobs.queue import WorkerUsage
from backends.jobs.studio import Studio
from backends.units import GIB
from ui import markup

NO_PRESET = "free"


class VramPanel:
    def __init__(self, studio: Studio) -> None:
        self._studio, options = studio, studio.options
        self._may_have_gpu = (card := survey(options.device)) is None or card.is_gpu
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
        self.controls = [self._preset, self._offload, self._quantization]
        self.verdict = gr.HTML(elem_id="verdict")
        gr.Button("Free the card", size="sm", visible=self._may_have_gpu).click(
            studio.free_card, api_visibility="private"
        )

    def options(self, values: Mapping[Any, Any]) -> MemoryOptions:
        preset = None if values[self._preset] == NO_PRESET else values[self._preset]
        return replace(
            self._studio.options, preset=preset, offload=values[self._offload], quantization=values[self._quantization]
        )

    def read(self) -> str:
        return usage_html(read_gpu(self._studio.options.device), self._studio.queue.worker_usage(), self._may_have_gpu)


def usage_html(reading: Reading | None, worker: WorkerUsage | None, may_have_gpu: bool) -> str:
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
        *gpu, markup.line(f"RAM {used / GIB:.1f} of {ram.total / GIB:.1f} GiB"), markup.meter("RAM", used / ram.total)
    )
