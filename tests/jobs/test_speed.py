"""Whole jobs that skip passes."""

from types import SimpleNamespace

import pytest
import torch

from backends.adapters.cosmos3.transformer import GenerationTower
from backends.adapters.wan.transformer import Transformer
from backends.engine.streaming.repeat import RepeatedPass
from backends.errors import Cancelled
from tests.support.jobs import T2V, Recorder
from tests.support.samples import contents


@pytest.mark.parametrize(("family", "model"), [("wan", Transformer), ("cosmos", GenerationTower)])
def test_a_job_runs_the_passes_that_it_names_and_resumes_to_the_same_bytes(
    shoehorn, samples, monkeypatch, tmp_path, family, model
):
    def counted(*arguments, predict=model.predict):
        if arguments[5:] == (False,):
            guided = predict(*arguments[:4], False)[0].clone()
        velocities = predict(*arguments)
        if len(velocities) == 1:
            torch.testing.assert_close(velocities[0], guided)
        made.append(len(velocities))
        return velocities

    def stop(progress):
        if progress.detail.startswith("step 12 "):
            raise Cancelled

    made, request = [], samples[family] | {"steps": 12, "speed": "FASTEST", "guidance": 3, "shift": 1}
    request |= {"guidance_2": 2} if family == "wan" else {"recipe": "official"}
    monkeypatch.setattr(model, "predict", counted)
    job = shoehorn.run(request, offload="stream")
    assert job.result["passes"] == {"run": sum(made), "skipped": 24 - sum(made)}
    assert set(made) == {1, 2}
    assert len(made) < 12
    assert (
        f"passes: {24 - sum(made)} of 24 skipped (of 12 steps, {12 - len(made)} extrapolated, "
        f"{made.count(1)} run without guidance)"
    ) in job.result["lossy"]

    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(stop), tmp_path / "broken", offload="stream")
    resumed = shoehorn.run(request, out=tmp_path / "broken", offload="stream")
    assert "Resumed after step 11 of 12." in resumed.result["warnings"]
    assert contents(resumed.out, resumed.result) == contents(job.out, job.result)
    if family == "cosmos":
        exact = shoehorn.run(request | {"speed": "exact", "steps": 1})
        assert torch.allclose(job.latents[:, :, 0], exact.latents[:, :, 0], atol=1e-5)  # The given frame.


def test_a_recorded_step_is_recorded_again_when_guidance_ends(shoehorn, samples, monkeypatch):
    recorded = []
    monkeypatch.setattr(shoehorn.runner.engine.device, "record", lambda work: recorded.append(work) or work)
    request = samples["cosmos"] | {"recipe": "official", "steps": 10, "shift": 1, "sound": False, "speed": "fastest"}
    assert shoehorn.run(request, offload="phase").result["plan"]["replayed"] == ["denoise"]
    assert len(recorded) == 2


def test_a_forgotten_recording_gives_its_memory_back_before_the_next_pass():
    events = []
    device = SimpleNamespace(record=lambda work: work, release_cached_memory=lambda: events.append("released"))
    store = SimpleNamespace(is_resident=True, sweep=lambda is_last: [(1.0, None)])
    repeated = RepeatedPass(store, lambda layer, block: events.append("pass"), device, may_record=True)
    repeated()
    repeated.forget()
    repeated()
    assert events == ["pass", "released", "pass"]


@pytest.mark.parametrize("model", [T2V, "cosmos3-nano"])
def test_the_plan_counts_what_is_skipped_and_what_is_kept_for_it(shoehorn, model):
    tasks = [shoehorn.plan({"model": model, "prompt": "a fox", "speed": speed}).task for speed in ("exact", "fast")]
    exact, fast = (
        [phase.setups[-1] for phase in task.demands("none", "bfloat16") if phase.name.startswith("denoise")]
        for task in tasks
    )
    share = tasks[1].passes.total / tasks[0].passes.total
    for count in (lambda setup: setup.work.attention, lambda setup: setup.sweeps):
        assert sum(map(count, fast)) / sum(map(count, exact)) == pytest.approx(share)
        assert share < 0.7
    values = torch.Size(tasks[0].request.clip.latent_shape(tasks[0].components.vae.config)).numel()
    assert fast[0].ram_bytes - exact[0].ram_bytes == pytest.approx(2 * 4 * values, rel=0.05)
    assert not any(entry.startswith("passes") for entry in tasks[0].lossy("none"))
