"""The panel's figures, from a stand-in for NVML."""

from types import SimpleNamespace
from xml.etree import ElementTree

import pynvml
import pytest

from backends.engine.devices import survey
from backends.engine.devices.card import CONTEXT_BYTES, MARGIN_BYTES
from backends.engine.progress import Progress
from backends.jobs.queue.database import WorkerUsage
from backends.units import GIB
from tests.support.nvml import failing, imitate
from ui.web.widgets.usage_chart import SAMPLES, chart_html, sample
from ui.web.widgets.vram_panel import usage_html


@pytest.fixture
def nvml(monkeypatch):
    imitate(monkeypatch)


def test_a_card_is_planned_for_as_it_is_now(nvml, monkeypatch):
    card = survey.survey()
    assert (card.usable_bytes, card.has_bfloat16) == (5.5 * GIB - CONTEXT_BYTES - MARGIN_BYTES, False)


@pytest.mark.parametrize(
    ("visible", "cards"), [("1, GPU-abc-1", [1, 0]), ("GPU-def", [1]), ("0,-1,1", [0]), ("2,0", []), ("", [])]
)
def test_cards_are_numbered_as_cuda_numbers_them(nvml, monkeypatch, visible, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    named = {device: card.name for device, card in survey.gpus().items()}
    assert named == {f"cuda:{index}": f"RTX <{card}>" for index, card in enumerate(cards)}
    assert len(survey.worker_environments()) == len(cards)


def test_a_driver_that_withholds_a_figure_stops_nothing(nvml, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda _: b"\xf8".decode())
    assert survey.survey().name == "NVIDIA GPU"
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert survey.survey("cuda:0") is None  # So torch is asked.
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", failing(pynvml.NVML_ERROR_UNKNOWN))
    assert (survey.survey().name, survey.worker_environments()) == ("CPU", [])


def test_the_panel_splits_ours_from_others(nvml):
    html = usage_html(survey.read_gpu(), WorkerUsage("RTX", True, 8 * GIB, 2 * GIB, 0), may_have_gpu=True)
    assert all(
        words in html for words in ("RTX &lt;0&gt;", "VRAM 2.5 of 8.0", "Shoehorn 2.0", "driver 0.5", "97% busy")
    )
    assert "°C" not in html


def test_the_chart_stacks_others_on_ours_and_marks_phases_and_the_prediction(nvml):
    def taken(phase):
        job = SimpleNamespace(status="running", progress=Progress(phase))
        return sample(survey.read_gpu(), WorkerUsage("RTX", True, 8 * GIB, 2 * GIB, 0, 6 * GIB), job)

    html = chart_html([taken("text")] * 2 + [taken("denoise")] * (SAMPLES - 2))
    drawing = ElementTree.fromstring(html.partition("<p ")[0])
    assert [area.get("points").split()[-2] for area in drawing.iter("polygon")] == ["300,55.0", "300,60.0"]
    assert [path.get("d") for path in drawing.iter("path")] == ["M0,0V80", "M4,0V80", "M0,20.0H300"]
    assert [text.text for text in drawing.iter("text")] == ["Denoising"]  # The other has no room.
    assert sample(None, WorkerUsage("CPU", False, 8 * GIB, 0, 0), None) is None


def test_without_nvml_it_shows_the_workers_figures_or_says_that_it_has_none():
    assert "VRAM 3.0 of 10.0" in usage_html(None, WorkerUsage("Arc", True, 10 * GIB, 3 * GIB, 0), may_have_gpu=True)
    assert "unknown" in usage_html(None, None, may_have_gpu=True)
    assert "No GPU" in usage_html(None, None, may_have_gpu=False)
