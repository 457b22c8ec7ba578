"""The estimates of a six-minute song against its phases at full size, on the meta device."""

import numpy as np
import pytest
import soundfile

from backends.adapters.yue2.protocol import VOCABULARIES
from backends.units import MIB
from tests.support.kernels import require_triton
from tests.support.rehearsals import Rehearsal, full_size_task

ACTIVATION = 2 * 9002 * 2048
"""The bytes of one [frames, hidden_size] tensor, and of the solver's table of positions."""
TOKEN_TABLES = 2 * 2 * len(VOCABULARIES["semantic"].ids) * 2048


def spare_bytes(folder, phase, is_fused, speed="exact"):
    """What the estimate counts beyond the tensors' peak. The counter takes the tables for stored weights."""
    if is_fused:
        require_triton()
    rehearsal = Rehearsal(full_size_task({"style": "", "lyrics": "la " * 600, "speed": speed}, folder), phase, is_fused)
    plan = rehearsal.plan()
    held = rehearsal.peak(plan, 0.04) + ACTIVATION if phase == "solve" else rehearsal.peak(plan) + TOKEN_TABLES
    return rehearsal.estimate(plan) - held


def test_the_solvers_fused_estimate_has_no_room_for_another_activation(tmp_path):
    assert 0 <= spare_bytes(tmp_path, "solve", is_fused=True) < ACTIVATION


@pytest.mark.parametrize(("is_fused", "speed"), [(True, "fastest"), (False, "exact")])
def test_the_solvers_other_estimates_are_at_most_a_tenth_too_high(tmp_path, is_fused, speed):
    assert 0 <= spare_bytes(tmp_path, "solve", is_fused, speed) < 190 * MIB


def test_a_tokens_estimate_is_its_cache_and_tables(tmp_path):
    assert 0 <= spare_bytes(tmp_path, "tokens", is_fused=True) < 8 * MIB


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_listenings_estimate_covers_its_tensors_and_what_a_card_adds(tmp_path, dtype):
    """The rest is for the libraries' workspaces, and the float32 copy that a card makes for one norm."""
    soundfile.write(tmp_path / "song.wav", np.ones(3000) / 2, 1000)
    task = full_size_task({"style": "", "lyrics": "", "cover": "song.wav"}, tmp_path)
    rehearsal = Rehearsal(task, "listen", is_fused=False, dtype=dtype)
    plan = rehearsal.plan()
    assert 1 <= rehearsal.estimate(plan) / rehearsal.peak(plan, 0.2) < 2.5
