"""Each family's estimate against its forward at full size, on the meta device: never below it, and never far above."""

import gc
from dataclasses import dataclass, replace

import pytest

from tests.support.kernels import require_triton
from tests.support.rehearsals import Rehearsal, full_size_task


@dataclass(frozen=True)
class Case:
    fields: dict
    phase: str
    activation_bytes: int
    """Of one [tokens, hidden] tensor in 16 bits."""
    until: float
    """The share of a pass in which every kind of block has run, and one of them twice."""


def _clip(model, width, height, frames, **fields):
    return {"model": model, "prompt": "-", "width": width, "height": height, "frames": frames} | fields


CASES = {
    "a14b": Case(_clip("wan22-t2v-a14b", 1280, 720, 81, guidance=1), "denoise_high", 2 * 75600 * 5120, 0.03),
    "5b": Case(_clip("wan22-ti2v-5b", 1280, 704, 121), "denoise", 2 * 27280 * 3072, 0.04),
    "cosmos3": Case(_clip("cosmos3-nano", 1280, 720, 189), "denoise", 2 * 44160 * 4096, 0.03),
    "cosmos3 controls": Case(
        {
            "model": "cosmos3-nano",
            "prompt": "-",
            "video": True,
            "chunk_frames": 93,
            "controls": {"edge": {}, "vis": {}},
        },
        "denoise",
        2 * 22080 * 4096,
        0.03,
    ),
    "cosmos3 edge": Case(_clip("cosmos3-edge", 832, 480, 121), "denoise", 2 * 12090 * 2048, 0.04),
    "transfer": Case({"model": "cosmos-transfer25", "prompt": "-", "video": True}, "denoise", 2 * 84480 * 2048, 0.04),
}


@pytest.fixture(autouse=True)
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def counted_and_held(case, folder, is_fused, speed="exact", quantization="none"):
    task = full_size_task(case.fields | {"speed": speed}, folder, quantization)
    rehearsal = Rehearsal(task, case.phase, is_fused, quantization)
    plan = rehearsal.plan()
    return rehearsal.estimate(plan), rehearsal.peak(plan, case.until)


@pytest.mark.parametrize(("speed", "quantization"), [("exact", "none"), ("fastest", "nf4"), ("draft", "none")])
@pytest.mark.parametrize("family", CASES)
def test_the_fused_estimate_has_no_room_for_another_activation(tmp_path, family, speed, quantization):
    require_triton()
    counted, held = counted_and_held(CASES[family], tmp_path, True, speed, quantization)
    assert held <= counted < held + CASES[family].activation_bytes


@pytest.mark.parametrize("family", CASES)
def test_the_plain_estimate_adds_at_most_half_for_the_allocators_holes(tmp_path, family):
    counted, held = counted_and_held(CASES[family], tmp_path, is_fused=False)
    assert held <= counted < 1.5 * held


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("family", ["a14b", "5b"])
def test_the_decodes_estimate_adds_at_most_a_fifth(tmp_path, family, is_fused):
    if is_fused:
        require_triton()
    counted, held = counted_and_held(Case(CASES[family].fields, "decode", 0, 0.7), tmp_path, is_fused)
    assert held <= counted < 1.2 * held


@pytest.mark.parametrize("family", ["a14b", "cosmos3"])
def test_quantized_matmuls_on_packed_weights_stay_within_their_smaller_estimate(tmp_path, family):
    """In a picture the expanded weights are most of the working memory."""
    require_triton()
    case = replace(CASES[family], fields=CASES[family].fields | {"frames": 1})
    counted, held = counted_and_held(case, tmp_path, True, "fastest", "nf4")
    assert held <= counted < counted_and_held(case, tmp_path, True, "exact", "nf4")[0]


def test_a_small_chunk_counts_attentions_weights_in_8_bits(tmp_path):
    """There attention, with its workspace, is the peak of a block."""
    require_triton()
    task = full_size_task(_clip("wan22-t2v-a14b", 640, 368, 49, recipe="lightning", speed="draft"), tmp_path, "auto")
    rehearsal = Rehearsal(task, "denoise_high")
    plan = rehearsal.plan(chunk_tokens=4096)
    held = rehearsal.peak(plan, until=0.03)
    assert held <= rehearsal.estimate(plan) < 1.1 * held
