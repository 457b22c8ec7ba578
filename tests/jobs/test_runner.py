"""A job's life: caches, interruptions and failures."""

import shutil
from pathlib import Path

import pytest
import torch

from backends.engine.streaming.uploader import Uploader
from backends.errors import BadInput, Cancelled, JobFailed
from backends.jobs.queue.history import request_in
from tests.support import files
from tests.support.checkpoints import tiny_transformer
from tests.support.jobs import FIVE_B, T2V, Recorder


def stop_at(phase, detail=""):
    def interrupt(progress):
        if progress.phase == phase and progress.detail.startswith(detail):
            raise Cancelled

    return Recorder(interrupt)


@pytest.fixture
def uploads(monkeypatch):
    """The names of the weights that go to the device."""
    names, start = [], Uploader.start
    monkeypatch.setattr(
        Uploader, "start", lambda self, layout, *rest: names.extend(layout.weights) or start(self, layout, *rest)
    )
    return names


def test_a_repeated_prompt_does_not_touch_the_text_encoder(shoehorn, ask, uploads):
    first = shoehorn.run(ask(), offload="phase")
    assert any("SelfAttention" in name for name in uploads)
    uploads.clear()
    second = shoehorn.run(ask(), offload="phase")
    assert not any("SelfAttention" in name for name in uploads)
    assert torch.equal(first.latents, second.latents)
    assert "text" in shoehorn.run(ask(prompt="a blue cat")).result["seconds"]


def test_a_damaged_cache_entry_is_made_again(shoehorn, ask):
    request = ask(steps=1, frames=1)
    first = shoehorn.run(request)
    next((shoehorn.home.cache / "prompts").iterdir()).write_bytes(b"cut")
    assert torch.equal(shoehorn.run(request).latents, first.latents)


def test_a_replaced_text_encoder_is_not_served_from_the_cache(shoehorn, ask, tmp_path):
    request = ask(steps=1, frames=1)
    request["checkpoint"] = str(shutil.copytree(request["checkpoint"], tmp_path / "copy"))
    shoehorn.run(request)
    path = tmp_path / "copy/text_encoder/model.safetensors"
    path.write_bytes(path.read_bytes()[:-40000] + bytes(40000))
    assert "text" in shoehorn.run(request).result["seconds"]


def test_with_no_offloading_the_model_stays_warm_until_it_changes(shoehorn, ask, uploads, tmp_path):
    def loads_blocks(request):
        uploads.clear()
        shoehorn.run(request, offload="none")
        return "attn1.to_q.weight" in uploads

    other = {"transformer": files.save(tmp_path / "a.safetensors", tiny_transformer(FIVE_B, 9).state_dict())}
    requests = [ask(), ask(seed=8, frames=5), ask(files=other), ask(T2V), ask()]
    assert [loads_blocks(request) for request in requests] == [True, False, True, True, True]


@pytest.mark.parametrize(
    ("recipe", "phase", "detail"),
    [
        ("lightning", "denoise_high", "step 2"),
        ("official", "denoise_low", ""),
        ("official", "denoise_low", "step 8"),
        ("lightning", "decode", "frame 3"),
    ],
)
def test_an_interrupted_job_resumes_to_the_same_result(shoehorn, ask, tmp_path, recipe, phase, detail):
    request, out = (
        ask(T2V, recipe=recipe, steps=8, seed=None, width=32, height=32, guidance=1, guidance_2=1),
        tmp_path / "job",
    )
    with pytest.raises(Cancelled):
        shoehorn.run(request, stop_at(phase, detail), out)
    assert [entry.name for entry in out.iterdir()] == [".resume"]
    listener = Recorder()
    resumed = shoehorn.run(request, listener, out)
    assert len(listener.previews) <= (0 if phase == "decode" else 7)
    assert not (out / ".resume").exists()
    assert torch.equal(resumed.latents, shoehorn.run(resumed.result["request"]).latents)


def test_another_request_does_not_resume_from_it(shoehorn, ask, tmp_path):
    with pytest.raises(Cancelled):
        shoehorn.run(ask(), stop_at("decode"), tmp_path / "job")
    other = ask(prompt="a blue cat")
    assert torch.equal(shoehorn.run(other, out=tmp_path / "job").latents, shoehorn.run(other).latents)


def test_progress_only_rises_and_each_step_has_a_preview(shoehorn, ask):
    listener = Recorder()
    shoehorn.run(ask(T2V), listener)
    fractions = [progress.fraction for progress in listener.heard]
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, pytest.approx(1))
    assert [picture.size for picture in listener.previews] == [(3 * 12, 8)] * 4


def test_nan_stops_the_job_at_that_step(shoehorn, ask, tmp_path):
    state = tiny_transformer(T2V, 2).state_dict()
    state["blocks.1.ffn.net.2.bias"][0] = torch.nan
    request = ask(T2V, files={"transformer_2": files.save(tmp_path / "a.safetensors", state)})
    with pytest.raises(JobFailed, match="Step 3 gave NaN"):
        shoehorn.run(request, out=tmp_path / "job")
    assert not (tmp_path / "job/frames").exists()


@pytest.mark.parametrize("fields", [{"frames": 1}, {"frames": 5, "format": "h264"}])
def test_a_picture_or_video_carries_its_request(shoehorn, ask, pictures, fields):
    job = shoehorn.run(ask(prompt='a=b; #c \\ "d"\n猫 ' * 1000, steps=1, guidance=1, **fields))
    found = shoehorn.plan(request_in(job.out / job.result["outputs"][0])).task.request
    assert found.model_dump(mode="json") == job.result["request"]
    for foreign in (Path(pictures["image"]), job.out / "result.json"):
        with pytest.raises(BadInput, match="holds no Shoehorn request"):
            request_in(foreign)
