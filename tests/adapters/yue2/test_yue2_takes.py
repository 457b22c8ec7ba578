"""Going on from a take: its tokens, its sound, and folders that hold none."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

from backends.adapters.contract import Result
from backends.adapters.yue2 import ADAPTER
from backends.adapters.yue2.stages import Written
from backends.adapters.yue2.take import load_take, save_take
from backends.engine.sampling import solver
from backends.errors import BadInput, Cancelled
from backends.jobs import sources
from tests.support.fuzz import check_read_or_refused, damaged_bytes, damaged_json
from tests.support.jobs import Recorder, Shoehorn, error
from tests.support.yue2 import FIRST_CODE, MUSIC_END, song_request

FRAME = 1920


def length(frames, **sampling):
    return {"min_tokens": frames, "max_tokens": frames} | sampling


@pytest.fixture(scope="module")
def first(tmp_path_factory, yue2):
    """A greedy take of 40 frames, made under another home."""
    app = Shoehorn(tmp_path_factory.mktemp("first"))
    job = app.run(song_request(yue2.folder, cfg_scale=1.5, semantic_sampling=length(40, temperature=0)))
    app.runner.engine.close()
    return job


def test_a_greedy_song_that_is_cut_and_continued_has_the_unbroken_songs_tokens(shoehorn, ask, first, yue2):
    cut = shoehorn.run(ask(cfg_scale=1.5, semantic_sampling=length(17, temperature=0)))
    shutil.rmtree(shoehorn.home.cache)
    moved = shutil.move(cut.out, cut.out.with_name("我的 take"))
    going_on = {"model": "yue2-3b", "checkpoint": str(yue2.folder), "continue_from": str(moved)}
    job = shoehorn.run(going_on | {"semantic_sampling": length(40)}, offload="disk", tight_phase="*")
    take, unbroken = load_take(job.out), load_take(first.out)
    assert (take.score, take.codes) == (unbroken.score, unbroken.codes)
    assert list(job.result["seconds"]) == ["tokens", "solve", "sound"]
    assert (job.out / "score.abc").read_bytes() == (first.out / "score.abc").read_bytes()


def test_a_redone_song_keeps_its_start_and_solves_the_rest_beside_it(shoehorn, ask, first, yue2):
    request = ask(continue_from=str(first.out / "audio.flac"), keep_seconds=1, seed=8, lyrics="[Verse]\nnew words")
    request["semantic_sampling"] = length(36, temperature=1)
    job = shoehorn.run(request)
    old, new = load_take(first.out), load_take(job.out)
    assert new.codes.ids[:25] == old.codes.ids[:25]
    assert new.codes.ids[25:] != old.codes.ids[25:36]
    assert torch.equal(job.latents[:25], first.latents[:25])

    ids = [*shoehorn.plan(request).task.prompts.positive(old.score.ids), *new.codes.ids, MUSIC_END]
    noise = torch.randn(36, 64, generator=torch.Generator().manual_seed(8))

    def velocity(rest, time):
        return yue2.velocity(ids, torch.cat([torch.lerp(first.latents[:25], noise[:25], time), rest]), time)[25:]

    rest = noise[25:]
    for time in (1, 0.5):
        rest = rest - velocity(rest - velocity(rest, time) / 4, time - 0.25) / 2
    assert error(job.latents[25:], rest) < 1e-4

    # One decode of both parts leaves no seam, and the samples beyond its reach are the old ones.
    before, after = (soundfile.read(each.out / "audio.flac")[0] for each in (first, job))
    assert error(torch.from_numpy(after), yue2.vae(job.latents.T[None])[0].T.clamp(-1, 1)) < 1e-4
    assert np.abs(after[: 13 * FRAME] - before[: 13 * FRAME]).max() < 1e-6


@pytest.mark.parametrize("detail", ["0:01 of at most 0:02", "step 2 of 2"])
def test_an_interrupted_redo_goes_on_to_the_same_song(shoehorn, ask, first, tmp_path, monkeypatch, detail):
    monkeypatch.setattr(solver, "SAVE_EVERY_SECONDS", 0)
    request = ask(continue_from=str(first.out), keep_seconds=0.4, seed=5, semantic_sampling=length(50, temperature=1))
    expected = shoehorn.run(request, dtype="bfloat16").latents
    shutil.rmtree(shoehorn.home.cache / "songs")

    def interrupt(progress):
        if progress.detail == detail:
            raise Cancelled

    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(interrupt), out=tmp_path / "song", dtype="bfloat16")
    job = shoehorn.run(request, out=tmp_path / "song", dtype="bfloat16")
    assert any(warning.startswith("Resumed") for warning in job.result["warnings"])
    assert torch.equal(job.latents, expected)


def test_chunks_that_are_kept_whole_are_not_solved_again(shoehorn, ask, first, monkeypatch):
    request = ask(continue_from=str(first.out), keep_seconds=0.4)
    task = shoehorn.plan(request).task
    context = len(task.branches(task.supplied_score.ids)[0]) + 3 + 2 * 8
    prepare = sources.prepare
    monkeypatch.setattr(sources, "prepare", lambda *given: replace(prepare(*given), context=context))
    job = shoehorn.run(request, listener := Recorder())
    assert "step 4 of 4" in {progress.detail for progress in listener.heard}  # Frames 8 to 16, and 16 to 20.
    assert torch.equal(job.latents[:10], first.latents[:10])


def test_the_pages_follow_up_gives_a_cut_off_song_room(shoehorn, first):
    [follow_up] = ADAPTER.follow_ups
    job = shoehorn.plan(follow_up.request(Result(first.result["request"], first.out / "audio.flac", "sound", "")))
    assert (len(job.task.kept_codes), job.task.sampling("semantic").max_tokens) == (40, 80)
    assert "The kept part fills the longest length, so that is now 0:03." in job.notices
    assert shoehorn.plan(job.task.request.model_dump(mode="json")).task.request == job.task.request


def test_a_takes_arrangement_is_not_made_twice(shoehorn, ask):
    job = shoehorn.run(ask(abc="X:1\nM:2/4\nL:1/4\nK:C\nCD|\n", transpose=2, instrumental=True))
    for fields in ({}, {"transpose": 2, "instrumental": True}):
        task = shoehorn.plan(ask(continue_from=str(job.out), **fields)).task
        assert task.arranged(task.supplied_score) == load_take(job.out).score
        assert (task.request.transpose, task.request.instrumental) == (2, True)


def test_what_cannot_be_continued_is_named(shoehorn, ask, first, tmp_path):
    def refused(words, **fields):
        with pytest.raises(BadInput, match=words):
            shoehorn.plan(ask(**{"continue_from": str(folder)} | fields))

    folder = shutil.copytree(first.out, tmp_path / "take")
    refused("the take lasts 1.6 seconds", keep_seconds=3)
    refused('needs "continue_from"', keep_seconds=1, continue_from=None)
    refused("does not exist", continue_from="nowhere")
    refused("holds no take.safetensors", continue_from=str(tmp_path))
    refused('any other recording as "cover"', continue_from=str(shutil.copy(folder / "audio.flac", folder / "b.flac")))
    refused("is damaged, or is not a take", continue_from=str(folder / "latents.safetensors"))
    with pytest.raises(BadInput, match="is an input of this job"):
        shoehorn.run(ask(continue_from=str(folder)), out=folder)
    whole = (folder / "take.safetensors").read_bytes()
    (folder / "take.safetensors").write_bytes(whole.replace(b'version\\": 1', b'version\\": 2'))
    refused("from a newer Shoehorn")
    (folder / "take.safetensors").write_bytes(whole[:-9])
    refused("is damaged")
    (folder / "take.safetensors").unlink()
    (folder / "result.json").write_text(json.dumps({"audio_seconds": 1.6}))
    refused("from an older Shoehorn")


def test_a_six_minute_redo_is_planned_in_the_songs_budget(full_size, tmp_path):
    whole = full_size({}, quantization="none", budget_gib=4.5)
    score, codes = Written([0] * 4096), Written([FIRST_CODE] * 9000)
    save_take(tmp_path / "take.safetensors", whole.task.request, score, codes, np.zeros((9000, 64), np.float32))
    redo = full_size({"continue_from": str(tmp_path), "keep_seconds": 270}, quantization="none", budget_gib=4.5).plan
    assert (redo.fits, redo.phase("tokens").placement.streamed) == (True, 0)
    assert redo.phase("tokens").seconds < 0.4 * whole.plan.phase("tokens").seconds


def test_a_damaged_take_is_read_or_refused(first, tmp_path):
    whole = (first.out / "take.safetensors").read_bytes()

    def attempt(chance):
        is_record_damaged = chance.random() < 0.3
        (tmp_path / "take.safetensors").write_bytes(whole if is_record_damaged else damaged_bytes(chance, whole, 1200))
        record = {"take": "take.safetensors", "outputs": ["audio.flac"]}
        (tmp_path / "result.json").write_text(json.dumps(damaged_json(chance, record) if is_record_damaged else record))
        load_take(tmp_path / "audio.flac")

    (tmp_path / "audio.flac").touch()
    check_read_or_refused(150, attempt)
