"""Whole songs against transformers' Qwen3 and diffusers' Oobleck decoder, and what may not change a seeded one."""

import shutil
from dataclasses import replace

import pytest
import soundfile
import torch

from backends.adapters.yue2 import estimates, writer
from backends.engine.devices.device import Device
from backends.engine.kernels.attention import sdpa
from backends.engine.sampling import solver
from backends.errors import Cancelled
from backends.jobs import sources
from tests.support.jobs import Recorder, Shoehorn, error
from tests.support.yue2 import FIRST_CODE, MUSIC_END

GREEDY = {"temperature": 0, "repetition_penalty": 1}


def written(app, request, quantization="none"):
    task = app.plan(request).task
    kept = task.kept(quantization, "float32")
    return task.prompts, kept.score.ids, kept.codes.ids


def noise_of(request, frames):
    return torch.randn(frames, 64, generator=torch.Generator().manual_seed(request["seed"]))


@pytest.mark.parametrize(
    ("cot", "guidance", "offload"), [("full", 1, "none"), ("melody", 2.5, "disk"), ("off", None, "stream")]
)
def test_a_greedy_song(shoehorn, ask, yue2, monkeypatch, cot, guidance, offload):
    monkeypatch.setattr(writer, "READING_TOKENS", 50)
    monkeypatch.setattr(sdpa, "CAUSAL_QUERIES", 24)
    monkeypatch.setattr(estimates, "SPAN_TOKENS", 8)
    request = ask(cot=cot, cfg_scale=guidance, abc_sampling=GREEDY, semantic_sampling=GREEDY)
    job = shoehorn.run(request, offload=offload, quantization="none", tight_phase=None if offload == "none" else "*")
    prompts, score, codes = written(shoehorn, request)
    assert (len(score), len(codes)) == (0 if cot == "off" else 6, 20)
    assert score == [int(yue2.logits(prompts.score + score[:step])[:151643].argmax()) for step in range(len(score))]
    for step, code in enumerate(codes):
        positive, negative = (
            yue2.logits(ids + codes[:step]) for ids in (prompts.positive(score), prompts.negative(score))
        )
        assert (
            code
            == MUSIC_END
            + (negative + (guidance or 1.01) * (positive - negative))[MUSIC_END : FIRST_CODE + 32768].argmax()
        )
    latents = yue2.solve(prompts.positive(score), codes, noise_of(request, 20), steps=2)
    assert error(job.latents, latents) < 1e-4
    wave, expected = soundfile.read(job.out / "audio.flac")[0], yue2.vae(latents.T[None])[0].T
    assert 0.001 < expected.std() < 0.5
    assert error(torch.from_numpy(wave), expected.clamp(-1, 1)) < 1e-4
    assert "condition" not in job.result["seconds"]


def test_a_song_longer_than_a_chunk_resumes_and_equals_its_chunks(shoehorn, ask, yue2, monkeypatch, tmp_path):
    request, prepare = ask(cot="off"), sources.prepare
    prefix = shoehorn.plan(request).task.prompts.positive([])
    monkeypatch.setattr(sources, "prepare", lambda *given: replace(prepare(*given), context=len(prefix) + 3 + 2 * 8))
    monkeypatch.setattr(solver, "SAVE_EVERY_SECONDS", 0)

    def interrupt(progress):
        if progress.detail == "step 4 of 6":
            raise Cancelled

    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(interrupt), out=tmp_path / "song")
    job = shoehorn.run(request, out=tmp_path / "song")
    assert "Resumed after step 3 of 6." in job.result["warnings"]
    codes, noise = written(shoehorn, request)[2], noise_of(request, 20)
    parts = [yue2.solve(prefix, codes[at : at + 8], noise[at : at + 8], steps=2) for at in (0, 8, 16)]
    assert error(job.latents, torch.cat(parts)) < 1e-4


def test_a_seeded_song_changes_with_its_seed_alone(ask, tmp_path, monkeypatch):
    def codes_of(name, seed=3, most=20, **memory):
        app, request = Shoehorn(tmp_path / name), ask(seed=seed, cfg_scale=1.5, semantic_sampling={"max_tokens": most})
        job = app.run(request, dtype="bfloat16", **memory)
        app.runner.engine.close()
        return app.plan(request).task.kept("none", "bfloat16").codes.ids, job.result

    first, _ = codes_of("first")
    longer, result = codes_of("first", most=27)
    assert "score" not in result["seconds"]
    assert longer[:20] == first == codes_of("streamed", offload="disk", quantization="none", tight_phase="*")[0]
    assert codes_of("first", seed=4)[0] != first

    monkeypatch.setattr(Device, "record", lambda _, work: work)  # Steps then run on without the host's looks.
    replayed, result = codes_of("replayed")
    assert (replayed, result["plan"]["replayed"]) == (first, ["score", "tokens"])


def test_steps_past_the_end_token_leave_no_trace(shoehorn, ask, yue2, monkeypatch, tmp_path):
    request = ask(cot="off", cfg_scale=1, semantic_sampling={"min_tokens": 0})
    choose = writer.Sampler.choose

    def end_sixth(sampler, logits):
        logits[:, 0] = 1000 if sampler.count == 5 else -1000
        return choose(sampler, logits)

    monkeypatch.setattr(writer.Sampler, "choose", end_sixth)
    monkeypatch.setattr(Device, "record", lambda _, work: work)
    job = shoehorn.run(request)
    prompts, _, codes = written(shoehorn, request)
    assert (len(codes), job.result["truncated"]) == (5, {"abc": False, "semantic": False})
    assert error(job.latents, yue2.solve(prompts.positive([]), codes, noise_of(request, 5), steps=2)) < 1e-4


@pytest.mark.parametrize(
    ("quantization", "kv_cache", "most"),
    [("fp8", "full", 0.1), ("int8", "int8", 0.04), ("nf4", "full", 0.3), ("none", "int8", 0.02)],
)
def test_lossy_settings_are_named_and_stay_close(shoehorn, ask, yue2, quantization, kv_cache, most):
    request = ask(kv_cache=kv_cache, cfg_scale=1.2)
    job = shoehorn.run(request, quantization=quantization)
    prompts, score, codes = written(shoehorn, request, quantization)
    assert 1e-4 < error(job.latents, yue2.solve(prompts.positive(score), codes, noise_of(request, 20), steps=2)) < most
    weights = [f"{half} half weights in {quantization}" for half in ("token", "acoustic") if quantization != "none"]
    assert job.result["lossy"] == weights + ["key-value cache in int8"] * (kv_cache == "int8")
    assert any("expanded for every token" in warning for warning in job.result["warnings"]) == bool(weights)


def test_the_solver_is_replayed_at_a_fast_speed_to_the_same_latents(shoehorn, ask, monkeypatch):
    request = ask(cot="off", speed="fastest", semantic_sampling={"max_tokens": 8})
    expected = shoehorn.run(request).latents
    shutil.rmtree(shoehorn.home.cache / "songs")
    monkeypatch.setattr(Device, "record", lambda _, work: work)
    job = shoehorn.run(request)
    assert job.result["plan"]["replayed"] == ["tokens", "solve"]
    assert torch.equal(job.latents, expected)
