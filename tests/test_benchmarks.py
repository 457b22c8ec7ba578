"""The benchmarks still run: at a tiny size where they can, and else as far as the work that they would start."""

import inspect
import itertools
import json
import pkgutil
import sys
from dataclasses import replace
from importlib import import_module

import pytest

from backends.adapters.components.wan_vae import VAE_22
from backends.adapters.cosmos3.config import NANO, PUBLISHED
from backends.adapters.video.clip import Clip
from backends.adapters.wan.variants import STARTER
from benchmarks import attention, limits, measure, passes, vae, weight_files
from benchmarks.cases import Case, Suite
from benchmarks.cosmos3 import reference as cosmos3_reference
from benchmarks.cosmos3 import shoehorn as cosmos3_shoehorn
from benchmarks.cosmos3.cases import WORLD_MODEL
from benchmarks.cosmos3.folder import write_folder
from benchmarks.predictions import jobs
from benchmarks.predictions.cases import COMBINATIONS, LARGEST, preset_cases
from benchmarks.weights import write_transformer
from tests.support.processes import ROOT

CLIP = Clip(64, 64, 5)
MODULES = sorted(".".join(path.relative_to(ROOT).with_suffix("").parts) for path in (ROOT / "benchmarks").rglob("*.py"))
ONLY_START_PROCESSES = ("passes", "cosmos3.__main__ steps torch", "transfer.__main__ pass draft", "yue2.__main__")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks are for a Linux machine with a GPU")


def rows_of(capsys):
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    assert [row for row in rows if "failed" in row] == []
    return rows


@on_linux
def test_every_module_imports():
    assert all(import_module(name) for name in MODULES)


@pytest.mark.parametrize("command", ONLY_START_PROCESSES)
def test_the_work_that_a_benchmark_starts_exists_and_takes_its_arguments(command, monkeypatch):
    name, *arguments = command.split()
    started = []

    def check(work, *given, environment=None):
        if work is measure.call_by_name:
            work, *given = pkgutil.resolve_name(given[0]), *given[1:]
        started.append(inspect.signature(work).bind(*given))

    module = import_module(f"benchmarks.{name}")
    for each in (measure, module):
        monkeypatch.setattr(each, "in_own_process", check, raising=False)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    module.main()
    assert len(started) > 1


def test_passes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(passes, "ACCURACY_CLIP", CLIP)
    suite = Suite("tiny", STARTER.name, ".safetensors", (Case(CLIP, 1, 1),))
    path = write_transformer(tmp_path / "transformer.safetensors", STARTER)
    passes.shoehorn(suite, path, ["exact", "draft-forced"], skipped=[])
    assert [row["finite"] for row in rows_of(capsys)] == [True] * 3


def test_weight_files(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["weight_files", str(tmp_path), "--tiny", "--all"])
    weight_files.main()
    _, convrot, *adapters = (row["change"] for row in rows_of(capsys))
    assert 0 < convrot < 0.02 < min(adapters)


def test_cosmos3(tmp_path, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 272}
    config = PUBLISHED[NANO].model_copy(update=sizes | {"num_attention_heads": 1, "num_key_value_heads": 1})
    write_folder(tmp_path / "nf4", config, replace(VAE_22, encoder_width=8, decoder_width=8), is_nf4=False)
    cases = [replace(WORLD_MODEL[1], width=32, height=32, frames=5, tokens=None)]
    for contender in (cosmos3_shoehorn, cosmos3_reference):
        contender.time_cases(tmp_path, cases)
    assert rows_of(capsys)[-1]["shoehorn_differs_by"] < 0.1


def test_attention(capsys):
    attention.compare((5, 16, 32), heads=1, tiles=[])
    assert [row["error"] < 0.05 for row in rows_of(capsys)] == [True]


@on_linux
def test_matmul(capsys, monkeypatch):
    from benchmarks import matmul

    monkeypatch.setattr(matmul, "TOKENS", 2)
    monkeypatch.setattr(matmul, "seconds_each", lambda device, work, seconds: measure.seconds_of(work))
    matmul.measure(8, 256, [("int8", 3)])
    assert [row["error"] < 0.03 for row in rows_of(capsys)] == [True]


def test_vae(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(vae, "CAPS_GIB", (3,))
    clips = [(STARTER, Clip(16, 16, 13))]
    vae.write_files(tmp_path, clips)
    vae.shoehorn(tmp_path, clips)
    vae.reference(tmp_path, clips)
    assert rows_of(capsys)[-1]["torch 3"] < 0.05


@on_linux
def test_faults(capsys, monkeypatch):
    from benchmarks.faults.__main__ import main

    monkeypatch.setattr(sys, "argv", ["faults", "kills", "history", "--tiny"])
    main()
    kills, history = rows_of(capsys)
    assert kills["kills"] == 1 <= kills["jobs"] == kills["done"] == kills["equal"] == kills["folders"]
    assert history["10"]["open"] > 0


@on_linux
def test_limits(tmp_path):
    """The later inputs take long to write."""
    messages = [limits.refuse(path)[-1] for _, path in itertools.islice(limits.cases(tmp_path), 7)]
    assert ["over" in message or "at most" in message for message in messages] == [True] * 7


def test_a_job_is_compared_with_its_plan(shoehorn, ask):
    result = shoehorn.run(ask()).result
    assert set(jobs.compared(result, is_timed=True)["phases"]) == set(result["seconds"])
    assert len({case.label for case in (*COMBINATIONS, *LARGEST, *preset_cases())}) > 30
