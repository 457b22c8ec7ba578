"""Films of several shots: each equals the stock pipeline, and the whole is planned, kept and resumed."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from backends.adapters.video.request import MAX_SHOTS
from backends.errors import BadInput, Cancelled
from tests.support.checkpoints import (
    LIGHTNING_SIGMAS,
    embedded,
    encoded,
    reference_pipeline,
    run_reference,
    seeded_noise,
)
from tests.support.jobs import FIVE_B, I2V, T2V, Recorder, Shoehorn, error
from tests.support.shortages import SHORTAGES
from ui.wording import plan_text

TINY = {"width": 32, "height": 32, "steps": 2, "guidance": 1}
FILM = {
    "model": "starter", "frames": 9, "steps": 2, "guidance": 1, "seed": 3, "format": "png",
    "shots": [{"prompt": f"a red circle moving {way}"} for way in ("left", "up", "right")],
}  # fmt: skip


def latents_of(job):
    return load_file(job.out / "latents.safetensors")


def phases_of(plan):
    return [phase.name for phase in plan.plan.phases]


def shots_run(job):
    return sorted({int(name.split("/")[0].split()[1]) for name in job.result["seconds"] if "/" in name})


def with_shot(film, index, **fields):
    return film | {"shots": [shot | fields if at == index else shot for at, shot in enumerate(film["shots"])]}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    app = Shoehorn(tmp_path_factory.mktemp("film"))
    job = app.run(FILM)
    job.cache = app.home.cache
    app.runner.engine.close()
    return job


@pytest.fixture
def after_one_film(shoehorn, made):
    shutil.copytree(made.cache, shoehorn.home.cache, dirs_exist_ok=True)
    return shoehorn


@pytest.mark.parametrize("model", [FIVE_B, T2V])
def test_each_shot_is_the_stock_pipelines_given_the_same_frame(shoehorn, ask, checkpoints, pictures, tmp_path, model):
    going_on = {"checkpoint": str(checkpoints[I2V])} if model == T2V else {}
    ending = {"last_image": pictures["last_image"]} if model == T2V else {}
    shots = [{}, {"prompt": "a blue cat", "frames": 5} | going_on | ending, {"cut": True, "seed": 1}]
    request = ask(model, **TINY, shots=shots)
    job = shoehorn.run(request)
    frames = job.frames
    assert len(frames) == 9 + 4 + 9
    Image.fromarray(frames[8]).save(tmp_path / "end.png")
    second = request | shots[1] | {"seed": 8, "image": tmp_path / "end.png"}
    first = reference_pipeline(request["checkpoint"])
    for name, pipeline, fields, own in (
        ("shot 1", first, request, frames[:9]),
        ("shot 2", reference_pipeline(second["checkpoint"], with_image=True), second, frames[9:13]),
        ("shot 3", first, request | {"seed": 1}, frames[13:]),
    ):
        assert error(latents_of(job)[f"{name}/latents"], run_reference(pipeline, fields)) < 1e-4
        assert np.abs(own - 255 * run_reference(pipeline, fields, "np")[0][-len(own) :]).max() < 0.6
    assert shoehorn.plan(request).task.media.cuts == (13,)


def test_the_5b_holds_five_clean_frames_over_a_join(shoehorn, ask):
    request = ask(**TINY, recipe="lightning", hold_colour=False, shots=[{}, {}]) | {"steps": 4}
    job = shoehorn.run(request)
    assert len(job.frames) == 9 + 4
    stock = reference_pipeline(request["checkpoint"])
    held = encoded(stock, job.frames[4:9])
    prompt = embedded(stock, request["prompt"])
    latents = seeded_noise(request["seed"] + 1, 48, 3, 2, 2)
    for sigma, next_sigma in pairwise(LIGHTNING_SIGMAS):
        latents[:, :, :2] = held
        velocity = stock.transformer(latents, torch.tensor([[0, 0, 1000 * sigma]]), prompt).sample.detach()
        latents = latents + (next_sigma - sigma) * velocity
    assert error(latents_of(job)["shot 2/latents"], torch.cat([held, latents[:, :, 2:]], 2)) < 1e-4


def test_svi_is_given_the_anchor_then_the_last_latent_then_zeros(shoehorn, ask):
    request = ask(I2V, **TINY, recipe="svi", svi_loras=False, frames=13, shots=[{}, {}, {}]) | {"steps": 4}
    job = shoehorn.run(request)
    assert len(job.frames) == 13 + 8 + 8
    stock = reference_pipeline(request["checkpoint"], with_image=True)
    picture = Image.open(request["image"]).resize((32, 32), Image.Resampling.LANCZOS, box=(12, 0, 68, 56))
    prompt = embedded(stock, request["prompt"])
    condition = torch.zeros(1, 20, 4, 4, 4)
    condition[:, :4, 0] = 1
    condition[:, 4:, :1] = encoded(stock, [np.array(picture)])
    for shot in range(3):
        latents = seeded_noise(request["seed"] + shot, 16, 4, 4, 4)
        for sigma, next_sigma in pairwise(LIGHTNING_SIGMAS):
            expert = stock.transformer if sigma >= 0.9 else stock.transformer_2
            velocity = expert(torch.cat([latents, condition], 1), torch.tensor([1000.0 * sigma]), prompt).sample
            latents = latents + (next_sigma - sigma) * velocity.detach()
        assert error(latents_of(job)[f"shot {shot + 1}/latents"], latents) < 1e-4
        condition[:, 4:, 1] = latents[:, :, -1]


def test_a_text_only_a14b_film_says_what_going_on_downloads(shoehorn):
    plan = shoehorn.plan({"model": T2V, "recipe": "svi", "prompt": "a fox", "shots": [{}, {}, {}, {"cut": True}]})
    models = [link.step.clip.request.model for link in plan.task.links[:-1]]
    assert models == [T2V, I2V, I2V, T2V]
    [notice] = [notice for notice in plan.notices if "downloads" in notice]
    assert notice.startswith(f"Shot 2, shot 3: {I2V} is used")
    assert all(word in notice for word in ("24.2 GB", "I2V-A14B-HighNoise", "i2v_lightx2v", "SVI_v2_PRO"))
    assert "umt5" not in notice
    assert plan.task.media.frames == 81 + 76 + 76 + 81


def test_the_result_lists_its_shots_and_repeats_itself(made, shoehorn):
    shots = made.result["shots"]
    assert [(shot["first_frame"], shot["frames"], shot["seed"]) for shot in shots] == [(0, 9, 3), (9, 8, 4), (17, 8, 5)]
    assert Image.open(made.out / shots[2]["thumbnail"]).size == (64, 64)
    assert not list(made.out.glob("*.jpg"))  # They would be read as the folder's frames.
    assert made.result["passes"] == {"run": 6, "skipped": 0}
    assert np.array_equal(shoehorn.run(made.result["request"]).frames, made.frames)


def test_a_retake_keeps_the_shots_before_it(after_one_film, made):
    retaken = with_shot(made.result["request"], 1, seed=99)
    assert not any(name.startswith("shot 1") for name in phases_of(after_one_film.plan(retaken)))
    job = after_one_film.run(retaken)
    assert shots_run(job) == [2, 3]
    assert [shot["kept"] for shot in job.result["shots"]] == [True, False, False]
    assert np.array_equal(job.frames[:9], made.frames[:9])
    assert not np.array_equal(job.frames[17:], made.frames[17:])


@pytest.mark.parametrize(
    ("changed", "planned"),
    [
        (FILM | {"format": "h264", "finish": {"fps": 16}}, ""),
        (FILM | {"shots": [*FILM["shots"], {"prompt": "a red circle moving down"}]}, "4"),
        (with_shot(FILM, 2, prompt="a blue square moving up"), "3"),
        (with_shot(FILM, 1, hold_colour=False), "23"),
        (FILM | {"speed": "fast"}, "123"),
        (FILM | {"seed": None}, "123"),
    ],
)
def test_only_what_a_change_reaches_is_planned_again(after_one_film, changed, planned):
    names = phases_of(after_one_film.plan(changed))
    assert "".join(name[5] for name in names if name.endswith("/denoise")) == planned


def test_a_kept_shot_follows_its_files(shoehorn, tmp_path, made):
    folder = shutil.copytree(shoehorn.plan(FILM).task.links[0].step.clip.variant.folder, tmp_path / "model")
    Image.fromarray(made.frames[0]).save(tmp_path / "a.png")
    request = FILM | {"checkpoint": str(folder), "image": "a.png", "shots": FILM["shots"][:1]}
    shoehorn.run(request)
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    assert phases_of(shoehorn.plan(request | {"image": "copy.png"})) == ["join"]
    Image.fromarray(made.frames[5]).save(tmp_path / "copy.png")
    assert "shot 1/denoise" in phases_of(shoehorn.plan(request | {"image": "copy.png"}))
    config = json.loads((folder / "vae/config.json").read_text())
    (folder / "vae/config.json").write_text(json.dumps(config | {"latents_mean": [0.5] * 16}))
    assert "shot 1/denoise" in phases_of(shoehorn.plan(request))


@pytest.mark.parametrize("name", ["00003.png", "latents.safetensors"])
def test_a_damaged_kept_shot_is_made_again(after_one_film, made, name):
    entries = sorted((after_one_film.home.cache / "shots").iterdir(), key=lambda entry: len(list(entry.iterdir())))
    (entries[-1] / name).write_bytes(b"damaged")
    job = after_one_film.run(FILM)
    assert shots_run(job) == [1]
    assert np.array_equal(job.frames, made.frames)


def failing_once(phase, fault, detail=""):
    pending = [fault]

    def on_progress(progress):
        if progress.phase == phase and detail in progress.detail and pending:
            raise pending.pop()()

    return Recorder(on_progress)


@pytest.mark.parametrize(
    ("phase", "detail", "left"),
    [("shot 2/denoise", "step 2", [2, 3]), ("shot 3/decode", "frame 6", [3]), ("join", "frame 12", [])],
)
def test_a_stopped_film_goes_on_from_its_step_even_without_the_cache(shoehorn, made, tmp_path, phase, detail, left):
    with pytest.raises(Cancelled):
        shoehorn.run(FILM, failing_once(phase, Cancelled, detail), tmp_path / "out")
    shutil.rmtree(shoehorn.home.cache / "shots")
    job = shoehorn.run(FILM, out=tmp_path / "out")
    assert shots_run(job) == left
    assert ("shot 3/denoise" in job.result["seconds"]) == (2 in left)
    assert np.array_equal(job.frames, made.frames)
    assert any("Resumed after step" in warning for warning in job.result["warnings"]) == bool(left)
    assert not any("Resumed" in warning for warning in shoehorn.run(FILM).result["warnings"])


def test_running_out_of_memory_repeats_no_finished_shot(shoehorn, made):
    listener = failing_once("shot 2/decode", SHORTAGES[0])
    job = shoehorn.run(FILM, listener)
    heard = [progress.phase for progress in listener.heard]
    after = heard[heard.index("shot 2/decode") :]
    assert not any(name.startswith("shot 1") or name == "shot 2/denoise" for name in after)
    assert any("ran out of memory in the shot 2/decode" in warning for warning in job.result["warnings"])
    assert np.abs(job.frames.astype(int) - made.frames).max() <= 2


@pytest.mark.parametrize(
    ("shot", "words", "field"),
    [
        ({"image": "missing.png"}, "missing.png", None),
        ({"prompt": " "}, "empty", "shots.2.prompt"),
        ({"loras": [{"path": "other.safetensors"}]}, "other.safetensors", None),
        ({"frames": 1}, "at least 5", "shots.2.frames"),
        ({"frames": 0}, "at least 1", None),
        ({"frames": 9, "motion_frames": 9}, "at least 13", "shots.2.frames"),
        ({"frames": 41, "motion_frames": 33}, "has 17 frames", "shots.2"),
        ({"width": 32}, "whole film", None),
        ({"model": "cosmos3-nano"}, "not Wan", "shots.2.model"),
        ({"strength": 0.5}, '"video"', "shots.2.strength"),
        ({"promt": "a"}, 'Did you mean "prompt"', None),
    ],
)
def test_bad_input_names_its_shot_before_the_first_starts(shoehorn, tmp_path, shot, words, field):
    pair = {"lora_A.weight": torch.zeros(2, 5120), "lora_B.weight": torch.zeros(5120, 2)}
    save_file({f"diffusion_model.blocks.0.self_attn.q.{k}": v for k, v in pair.items()}, tmp_path / "other.safetensors")
    listener = Recorder()
    with pytest.raises(BadInput, match=r"^Shot 3: ") as refusal:
        shoehorn.run(with_shot(FILM, 2, **shot), listener)
    assert words in str(refusal.value)
    assert field in (None, refusal.value.field)
    assert listener.heard == []


def test_shots_have_a_limit(shoehorn):
    with pytest.raises(BadInput, match=f"limit of {MAX_SHOTS}"):
        shoehorn.plan(FILM | {"prompt": "a", "shots": [{}] * (MAX_SHOTS + 1)})


def test_too_many_seconds_are_offered_as_shots(shoehorn):
    request = {"model": FIVE_B, "prompt": "a fox", "frames": 401}
    [notice] = [notice for notice in shoehorn.plan(request).notices if "may loop" in notice]
    assert 'set "frames" to 105 and "shots" to [{}, {}, {}, {}]' in notice
    film = shoehorn.plan(request | {"frames": 105, "shots": [{}] * 4})
    assert film.task.media.frames == 405
    assert not any("may loop" in notice for notice in film.notices)


def test_a_films_plan_is_printed_in_straight_columns(shoehorn):
    job = shoehorn.plan({"model": "starter", "prompt": "a red circle", "shots": [{}, {}]})
    heading, *rows = plan_text(job).split("\n\n")[1].splitlines()
    assert {row.index(".") for row in rows} == {heading.index("VRAM") + 2}
