"""Whole jobs at the `draft` speed, on the starter, with blocks small enough for it to skip some."""

import pytest
import torch

from backends.engine.sampling import solver
from backends.errors import Cancelled
from tests.support.jobs import Recorder, error

REQUEST = {"model": "starter", "prompt": "a red circle moving left", "steps": 4, "seed": 3, "format": "png"}
DRAFT = REQUEST | {"speed": "draft"}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setenv("SHOEHORN_DRAFT_BLOCK", "4")


def test_it_skips_blocks_says_how_many_and_stays_near_the_dense_result(shoehorn):
    job = shoehorn.run(DRAFT)
    facts = job.result["sparse_attention"]
    assert facts["kept_share"] < 1
    assert 0 < facts["mean_error"] <= facts["largest_error"] <= 0.05
    assert "block-sparse attention, checked to 5% in each head" in job.result["lossy"]
    assert 0 < error(job.latents, shoehorn.run(REQUEST | {"speed": "fastest"}).latents) < 0.1


def test_a_seed_repeats_after_a_resume(shoehorn, tmp_path, monkeypatch):
    def cancel_midway(progress):
        if progress.detail.startswith("step 3"):
            raise Cancelled

    monkeypatch.setattr(solver, "SAVE_EVERY_SECONDS", 0)
    with pytest.raises(Cancelled):
        shoehorn.run(DRAFT, Recorder(cancel_midway), out=tmp_path / "out")
    resumed = shoehorn.run(DRAFT, out=tmp_path / "out")
    assert any("Resumed" in warning for warning in resumed.result["warnings"])
    assert torch.equal(resumed.latents, shoehorn.run(DRAFT).latents)


def test_a_clip_that_is_too_short_runs_dense_and_names_no_sparsity(shoehorn, monkeypatch):
    monkeypatch.delenv("SHOEHORN_DRAFT_BLOCK")
    result = shoehorn.run(DRAFT).result
    assert "sparse_attention" not in result
    assert not any("sparse" in entry for entry in result["lossy"])
