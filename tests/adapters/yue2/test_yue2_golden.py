"""The golden outputs of upstream's code for its tiny model. SHOEHORN_YUE2_DATA names the folder that holds both."""

import json
import os
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from backends.adapters.yue2.acoustics import load_field
from backends.adapters.yue2.config import HEAD, LAST_NORM
from backends.adapters.yue2.pipeline import Pipeline, rules_of
from backends.adapters.yue2.protocol import FIRST_CODE, MUSIC_END, VOCABULARIES, chunk_frames, prompt_text
from backends.adapters.yue2.stages import Written, save_written
from backends.adapters.yue2.writer import load_writer
from backends.engine.audio_vae.decoder import decode_sound
from backends.engine.decoding.sampler import Sampler
from backends.engine.planning.demand import chunks
from backends.engine.planning.machine import this_machine
from backends.engine.planning.options import OFFLOAD_MODES, MemoryOptions
from backends.jobs.planning import plan_task
from tests.support.jobs import Recorder

DATA = Path(os.environ.get("SHOEHORN_YUE2_DATA", "none")).absolute()
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs the shared YuE2 data: set SHOEHORN_YUE2_DATA")
every_mode = pytest.mark.parametrize("offload", OFFLOAD_MODES[1:])
ANY = {"style": "", "lyrics": ""}


def golden(name):
    path = DATA / "golden" / name
    return json.loads(path.read_text("utf-8")) if path.suffix == ".json" else load_file(path)


def assert_within(found, expected, tolerance):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.fixture
def task_of(shoehorn):
    return lambda request: shoehorn.plan(request | {"checkpoint": str(DATA / "tiny/YuE2-3B")}).task


@pytest.fixture
def running(shoehorn):
    """A run in which `stream` and `disk` keep no layer loaded, and take their smallest chunks."""

    @contextmanager
    def run(task, offload):
        options = MemoryOptions(
            offload=offload, quantization="none", budget_gib=1e-9 if offload in ("stream", "disk") else None
        )
        engine = shoehorn.runner.engine
        plan = plan_task(task, options, this_machine(engine.device.card(), options)).plan
        with engine.run(plan, Recorder()) as started:
            yield started

    return run


def with_codes(task, codes, prefix=None):
    """As if an earlier job had written them."""
    if prefix:
        task = replace(task)
        vars(task)["prompts"] = replace(task.prompts, score=prefix[:-2])
    save_written(task.stages("none", "float32").codes, Written([FIRST_CODE + code for code in codes]))
    return task


def test_tokenizer_and_prompts(task_of):
    cases, tokenizer = golden("prompts.json"), task_of(ANY).components.tokenizer
    assert [tokenizer.encode(case["text"]) for case in cases["encode"]] == [case["ids"] for case in cases["encode"]]
    assert [tokenizer.decode(case["ids"]) for case in cases["decode"]] == [case["text"] for case in cases["decode"]]
    for case in cases["prompts"]:
        task = task_of(case["request"])
        request = task.request
        score = task.supplied_score and task.supplied_score.ids if case["abc_ids"] is None else case["abc_ids"]
        assert prompt_text(request.cot, request.style, request.lyrics) == case["text"]
        assert request.cfg_scale == case["default_cfg_scale"]
        assert (task.prompts.score if score is None else task.prompts.positive(score)) == case["prefix"]
        assert case["negative_prefix"] is None or task.prompts.negative(score) == case["negative_prefix"]


@every_mode
def test_prefill(task_of, running, offload):
    task, expected = task_of(ANY), golden("prefill.safetensors")
    prompts = {case["name"]: case for case in golden("prompts.json")["prompts"]}
    with (
        running(task, offload) as run,
        run.phase("score") as phase,
        load_writer(phase, task.model, [200], False) as writer,
    ):
        norm, head = (phase.tensor(task.model.weights[name]) for name in (LAST_NORM, HEAD))
        for name, kind, _ in (key.split(".") for key in expected.keys() if key.endswith("hidden")):  # noqa: SIM118
            hidden = F.rms_norm(writer.read(prompts[name][kind]), norm.shape, norm, 1e-6)
            assert_within(hidden, expected[f"{name}.{kind}.hidden"], 2e-4)
            assert_within(head[expected["probe_ids"]] @ hidden[-1], expected[f"{name}.{kind}.logits"], 2e-4)


def test_filter(task_of):
    for case in golden("filter.json"):
        stage, ids = case["phase"], VOCABULARIES[case["phase"]].ids
        task = task_of(ANY | {"cot": "off" if case["cot_off"] else "full", f"{stage}_sampling": case["sampling"]})
        logits = golden("filter.safetensors")["logits"] + case["add"]
        for token, value in case["set"]:
            logits[token] = value
        sampler = Sampler(rules_of(task, stage), len(ids), 0, torch.device("cpu"))
        history = torch.tensor(case["history"], dtype=torch.long) - ids.start
        sampler.history[sampler.rules.penalty_window :][: len(history)] = history
        sampler.count += len(history)
        scores = sampler.scores(logits[None, ids.start : ids.stop])
        survivors = scores.isfinite().nonzero()[:, 0]
        if sampler.rules.temperature:
            order, running = sampler.candidates(scores)
            survivors = order[running.diff(prepend=running.new_zeros(1)) > 0]
            assert sorted((survivors + ids.start).tolist()) == case["ids"]
        assert (len(survivors), ids[scores.argmax()]) == (case["finite_count"], case["argmax"])
        assert_within(scores[torch.tensor(case["ids"]) - ids.start], torch.tensor(case["scores"]), 1e-4)


@every_mode
def test_greedy(task_of, running, offload, tmp_path):
    for case in golden("greedy.json"):
        task = task_of(case["request"] | {f"{case['phase']}_sampling": case["sampling"]})
        if case["phase"] == "semantic":
            task = replace(task, supplied_score=Written(case["abc_ids"] or task.supplied_score.ids))
            assert task.branches(task.supplied_score.ids) == [
                ids for ids in (case["prefix"], case["negative_prefix"]) if ids
            ]
        with running(task, offload) as run:
            song = Pipeline(task, run, tmp_path, tmp_path)
            (song.write_score if case["phase"] == "abc" else song.write_codes)()
        assert (song.score if case["phase"] == "abc" else song.codes) == Written(case["tokens"], case["truncated"])


@every_mode
def test_acoustics(task_of, running, offload, tmp_path):
    cases, expected = golden("nar.json"), golden("nar.safetensors")
    prefix, request = cases["prefix"], ANY | {"cot": "off", "seed": cases["seed"]}
    long_noise = torch.randn(
        len(cases["long"]["codec"]), 64, generator=torch.Generator().manual_seed(cases["long"]["seed"])
    )
    fields = [
        (cases["codec"], expected["noise"], cases["velocity_times"], [f"velocity.{index}" for index in range(4)]),
        (cases["long"]["codec"], long_noise, [cases["long"]["t"]], ["long_velocity"]),
    ]
    for codes, noise, times, names in fields:
        task, ids = (
            with_codes(task_of(request), codes, prefix),
            [*prefix, *(FIRST_CODE + code for code in codes), MUSIC_END],
        )
        with running(task, offload) as run:
            with run.phase("condition") as phase, load_writer(phase, task.model, [len(ids)], False) as writer:
                writer.read(ids)
            with (
                run.phase("solve") as phase,
                load_field(phase, task.model, writer.cache, len(ids), len(codes), times) as field,
            ):
                for index, name in enumerate(names):
                    assert_within(field.velocity(noise, index, lambda _: None), expected[name], 2e-4)
        for index, layer in enumerate(writer.cache.layers if codes is cases["codec"] else ()):
            assert_within(layer.data, torch.stack([expected[f"prefix_kv.{index}.{part}"] for part in "kv"]), 2e-4)

    for case in cases["solves"]:
        task = replace(task_of(request | {"config": {"ode_steps": case["steps"]}}), context=case["context"])
        task = with_codes(task, cases["codec"], prefix)
        with running(task, offload) as run:
            song = Pipeline(task, run, tmp_path, tmp_path / case["tensor"])
            for _ in song.chunks():
                song.condition()
                song.solve()
        assert_within(song.latents, expected[case["tensor"]], 2e-4)
    for case in cases["chunk_rule"]:
        parts = chunks(0, case["frames"], chunk_frames(case["prefix_tokens"], case["context"]))
        assert [[part.start, part.stop] for part in parts] == case["chunks"]


@every_mode
def test_decoder(task_of, running, offload):
    task, expected = task_of(ANY), golden("vae.safetensors")
    vae, latents = task.components.vae, expected["latent"][0]
    with running(task, offload) as run, run.phase("sound") as phase:
        for name, frames, core in (("whole", 40, 40), ("tiled", 40, 7), ("one_frame", 1, 7)):
            phase.settings = {"chunk_frames": core}
            assert_within(
                decode_sound(phase, vae.config, vae.weights, latents[:, :frames]),
                expected[name][0].clamp(-1, 1),
                1e-4,
            )


@pytest.mark.parametrize("offload", OFFLOAD_MODES)
def test_a_whole_song(shoehorn, offload):
    expected = golden("e2e/expected.json")
    request = golden("e2e/request.json") | {
        "config": golden("e2e/settings.json"),
        "checkpoint": str(DATA / "tiny/YuE2-3B"),
    }
    streams = offload in ("stream", "disk")
    job = shoehorn.run(request, offload=offload, quantization="none", tight_phase="*" if streams else None)
    assert all((job.phase(name)["blocks"]["streamed"] > 0) == streams for name in ("score", "tokens", "solve"))
    kept = shoehorn.plan(request).task.kept("none", "float32")
    assert (kept.score.ids, [token - FIRST_CODE for token in kept.codes.ids]) == (
        expected["abc_ids"],
        expected["semantic"],
    )
    assert (job.out / "score.abc").read_bytes().decode() == expected["abc"]
    assert job.result["truncated"] == expected["truncated"]
    assert_within(job.latents, golden("e2e/latent.safetensors")["latent"], 5e-4)
    waves = [soundfile.read(path, dtype="float32") for path in (job.out / "audio.flac", DATA / "golden/e2e/audio.wav")]
    assert waves[0][1] == waves[1][1] == 48000
    assert_within(waves[0][0], waves[1][0], 5e-4)
