"""Song requests as people write them: upstream's files, bad input, kept stages, formats and the plan."""

import json
import shutil
import struct
import subprocess

import pytest
import soundfile
import torch
from safetensors.torch import load_file

from backends.adapters.yue2.config import OobleckConfig, TransformerConfig
from backends.errors import BadInput, JobFailed
from backends.jobs.queue.history import request_in
from backends.units import GIB
from tests.support import files
from tests.support.processes import APP

SCORE = "X:1\nT:星\nK:G\nG2 A2|\n"


def test_upstreams_files_and_flags(ask, tmp_path):
    request = ask(config=None, style=None, seed=None, tags="jazz", id="take.1", lang="en", clip_id=4, cot="full")
    request |= {"abc_path": "我的 score.ABC", "semantic_sampling": {"max_tokens": 9}}
    settings = {"semantic": {"min_tokens": 2, "max_tokens": 500}, "ode_steps": 1, "version": "yue2-native-v1"}
    for name, text in (
        ("request.json", json.dumps(request)),
        ("settings.json", json.dumps(settings)),
        ("我的 score.ABC", SCORE),
    ):
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = ["--config", "settings.json", "--cot", "Melody", "--cfg-scale", "1.5", "--offload-ar", "--home", "home"]
    done = subprocess.run(
        [*APP, "run", "request.json", "--out", "out", *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "cut off at 0:00" in done.stderr
    result = json.loads((tmp_path / "out/result.json").read_text("utf-8"))
    assert (result["outputs"], result["plan"]["offload"]) == (["audio.flac", "score.abc"], "phase")
    assert result["truncated"] == {"abc": False, "semantic": True}
    expected = {"model": "yue2-3b", "style": "jazz", "cot": "melody", "cfg_scale": 1.5, "seed": 831001, "abc": SCORE}
    assert {name: result["request"][name] for name in expected} == expected
    assert soundfile.info(tmp_path / "out/audio.flac").frames == 1920 * 9 - 64


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"lyrics": "la " * 9000}, r"context of 24,576 tokens: the style and lyrics take 27,\d+.*Shorten the lyrics"),
        ({"max_minutes": 17}, "the song may take 25,500"),
        ({"abc": "G" * 25000}, "the score takes 25,000"),
        ({"abc": " \n"}, "score is blank"),
        ({"abc": SCORE, "cot": "off"}, 'cannot be used with "cot" off'),
        ({"abc": SCORE, "abc_path": __file__}, "Keep one"),
        ({"abc_path": "nowhere.abc"}, "Cannot read .*nowhere.abc"),
        ({"stage": "plan", "cot": "off"}, "no score to stop after"),
        ({"style": None}, '"style" is missing'),
        ({"tags": "rock"}, "another name"),
        ({"prompt": "a song"}, '"prompt" is not the text'),
        ({"semantic_sampling": {"max_tokens": 5}}, 'under its "min_tokens" of 8'),
        ({"abc_sampling": {"top_p": 0}}, "abc_sampling.top_p"),
        ({"config": {"context": 100}}, "config.context"),
        ({"config": {"ode_step": 4}}, 'Did you mean "ode_steps"'),
        ({"config": "nowhere.json"}, "Cannot read .*nowhere.json"),
        ({"id": "../song"}, '"id"'),
        ({"lang": "\ud83d"}, '"lang'),
    ],
)
def test_bad_requests(shoehorn, ask, fields, words):
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(ask(**fields))


def test_lyrics_and_scores_from_any_editor_make_the_same_tokens(shoehorn, ask, tmp_path):
    lyrics = "[Verse]\nla\n\n[Chorus]\n星\n"
    (tmp_path / "a.abc").write_text(f"\n{SCORE} \n\n", "utf-16-le", newline="\r\n")
    clean = shoehorn.plan(ask(lyrics=lyrics, abc=SCORE)).task
    saved = shoehorn.plan(ask(lyrics=f"\ufeff\n{lyrics}\n".replace("\n", "\r\n"), abc_path="A.ABC")).task
    assert (saved.request.lyrics, saved.prompts, saved.supplied_score) == (lyrics, clean.prompts, clean.supplied_score)


def test_broken_downloads_are_named(shoehorn, ask, yue2, tmp_path):
    folder = shutil.copytree(yue2.folder.parent, tmp_path / "copy") / "YuE2-3B"
    with pytest.raises(BadInput, match=r'is not YuE2.s VAE, which "files\.vae" must be'):
        shoehorn.plan(ask(files={"vae": str(folder)}))
    (folder / "qwen.tiktoken").write_bytes((folder / "qwen.tiktoken").read_bytes()[:9000])
    with pytest.raises(BadInput, match=r"qwen\.tiktoken is missing or damaged"):
        shoehorn.plan(ask(checkpoint=str(folder)))
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    lacking = files.save(
        tmp_path / "lacking.safetensors", {name: weights[name] for name in weights if "llm2vae" not in name}
    )
    with pytest.raises(BadInput, match=r"lacks llm2vae\.weight"):
        shoehorn.plan(ask(files={"transformer": lacking}))
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    with pytest.raises(JobFailed, match="token model gave NaN"):
        shoehorn.run(ask(files={"transformer": files.save(tmp_path / "nan.safetensors", weights)}))


def test_only_the_stages_whose_inputs_changed_run_again(shoehorn, ask):
    def phases(**fields):
        return list(shoehorn.run(ask(**fields)).result["seconds"])

    first = shoehorn.run(ask(stage="plan")).result
    assert (list(first["seconds"]), first["outputs"], first["truncated"]["abc"]) == (["score"], ["score.abc"], True)
    assert phases(stage="plan") == []
    assert phases() == ["tokens", "solve", "sound"]
    assert phases(config=ask()["config"] | {"ode_steps": 3}) == ["condition", "solve", "sound"]
    assert phases(format="wav") == ["sound"]
    for path in shoehorn.home.cache.glob("songs/*.json"):
        path.write_text('{"ids": [1, "')
    assert phases() == ["score", "tokens", "solve", "sound"]


@pytest.mark.parametrize("name", ["flac", "wav", "mp3"])
def test_each_format_holds_a_request_that_repeats_the_song(shoehorn, ask, name):
    job = shoehorn.run(ask(format=name, lyrics='[Verse]\n"星" la', lang="x" * 70_000))
    path = job.out / f"audio.{name}"
    with soundfile.SoundFile(path) as sound:
        assert (sound.format, sound.samplerate, sound.channels, sound.frames) == (
            name.upper(),
            48000,
            2,
            1920 * 20 - 64,
        )
        assert (sound.title, sound.read().std() > 0.001) == ("song", True)
        tag = sound.comment
    if name == "wav":  # libsndfile reads only short comments there.
        raw = path.read_bytes()
        assert struct.unpack_from("<I", raw, 4) == (len(raw) - 8,)
        tag = raw.rpartition(b"ICMT")[2][4:].rstrip(b"\0")
    assert json.loads(tag)["request"] == request_in(path)
    assert shoehorn.plan(request_in(path)).task.request.model_dump(mode="json") == job.result["request"]


@pytest.mark.parametrize(
    ("fields", "quantization", "budget"),
    [({}, "none", 4.5), ({"cfg_scale": 2}, "none", 6), ({"kv_cache": "int8"}, "int8", 2.75)],
)
def test_the_documented_budgets_hold_the_token_half(full_size, fields, quantization, budget):
    plan = full_size(fields, quantization=quantization, budget_gib=budget).plan
    assert plan.vram_bytes <= budget * GIB
    assert [phase.placement.streamed for phase in plan.phases if phase.is_token_by_token] == [0, 0]


def test_the_plan_says_what_streaming_costs_and_auto_avoids_it(full_size, monkeypatch):
    monkeypatch.setattr("backends.engine.planning.machine.wants_triton", lambda: True)
    assert "ruinous" in full_size({}, quantization="none", budget_gib=3.5).notices[-1]
    assert full_size({}, budget_gib=3.5).plan.quantization == "int8"
    assert full_size({"config": {"ode_steps": 1}}).plan.quantization == "none"


def test_full_size_shapes_give_the_published_parameter_counts():
    counts = [
        sum(torch.Size(shape).numel() for shape in each.shapes().values())
        for each in (TransformerConfig(), OobleckConfig().decoder())
    ]
    assert counts == [3_630_684_224, 66_374_466]
