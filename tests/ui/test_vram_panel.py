"""The panel's figures, from a stand-in for NVML."""

from types import SimpleNamespace

import pynvml
import pytest

from backends.engine.devices import survey
from backends.engine.devices.card import CONTEXT_BYTES, MARGIN_BYTES
from backends.engine.progress import Progress
from backends.jobs.queue.database import WorkerUsage
from backends.units import GIB
from tests.support.nvml import failing, imitate
from ui.web.usage import Sample, sample, usage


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
    shown = usage(survey.read_gpu(), WorkerUsage("RTX", True, 8 * GIB, 2 * GIB, 0), may_have_gpu=True)
    wanted = {"name": "RTX <0>", "totalGib": 8, "oursGib": 2, "othersGib": 0.5, "busyPercent": 97, "celsius": None}
    assert wanted.items() <= shown.items()


def test_ours_is_never_more_than_the_driver_counts_in_all(nvml):
    shown = usage(survey.read_gpu(), WorkerUsage("RTX", True, 8 * GIB, int(4.5 * GIB), 0), may_have_gpu=True)
    assert (shown["oursGib"], shown["othersGib"]) == (2.5, 0)


def test_a_sample_has_the_phase_and_the_prediction(nvml):
    job = SimpleNamespace(status="running", progress=Progress("denoise"))
    taken = sample(survey.read_gpu(), WorkerUsage("RTX", True, 8 * GIB, 2 * GIB, 0, 6 * GIB), job)
    assert taken == Sample("RTX <0>", 8 * GIB, 2 * GIB, GIB // 2, 6 * GIB, "denoise")
    assert sample(None, WorkerUsage("CPU", False, 8 * GIB, 0, 0), None) is None


def test_without_nvml_it_shows_the_workers_figures_or_says_that_it_has_none():
    shown = usage(None, WorkerUsage("Arc", True, 10 * GIB, 3 * GIB, 0), may_have_gpu=True)
    assert (shown["oursGib"], shown["othersGib"], shown["totalGib"]) == (3, None, 10)
    assert [usage(None, None, may_have_gpu)["card"] for may_have_gpu in (True, False)] == ["unknown", "none"]
