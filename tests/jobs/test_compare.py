"""`compare` finds no difference where there is none, finds one where there is, and outlives stock's failures."""

import json
import os
import pickle
import time
from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import load_file

from backends.adapters import parse_request
from backends.adapters.transfer import reference as transfer_reference
from backends.adapters.wan import reference as wan_reference
from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.files import read_bytes
from backends.jobs.compare import driver, report, sides
from backends.jobs.compare.isolation import ProcessLost, in_own_process
from backends.store.home import Home
from tests.support import files
from tests.support.checkpoints import tiny_transformer
from tests.support.guardrail import GuardrailDouble
from tests.support.jobs import FIVE_B, T2V, Recorder, error
from tests.support.transfer import stand_in_for_torchvision
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main

STARTER = {"model": "starter", "prompt": "a red circle moving left", "frames": 5, "steps": 2}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Two fresh processes would spend ten seconds on imports."""
    monkeypatch.setattr(driver, "in_own_process", lambda work, *_: pickle.loads(pickle.dumps(work))())
    monkeypatch.setattr(transfer_reference, "find_spec", lambda _: stand_in_for_torchvision() or True)


@pytest.fixture
def compare(tmp_path):
    def run(request, guardrail=None, **memory):
        options = MemoryOptions(**{"device": "cpu"} | memory)
        job = sides.Job(parse_request(request, tmp_path), options, Home(tmp_path / "home"), guardrail)
        return driver.compare(job, tmp_path / "out", Recorder(), print)

    return run


def assert_same(facts):
    assert facts["difference"]["latent_error"] < 1e-4
    assert (facts["difference"]["psnr_db"] or 99) > 48


def test_the_command_shows_what_nf4_costs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b.json").write_text(json.dumps(STARTER))
    flags = ["--home", "home", "--device", "cpu", "--quantization", "nf4"]
    assert main(parse_arguments(["compare", "a b.json", *flags])) == 0
    out, text = tmp_path / "a b-compared", capsys.readouterr().out
    assert text == (out / "report.md").read_text("utf-8")
    assert all(words in text for words in ("transformer weights in nf4", "diffusers 0.43", '"recipe": "diffusers"'))

    difference = json.loads((out / "report.json").read_text())["difference"]
    ours, reference = (load_file(out / side / "latents.safetensors")["latents"] for side in ("shoehorn", "stock"))
    assert 0.01 < difference["latent_error"] == pytest.approx(error(ours, reference))
    assert 10 < difference["psnr_db"] < 45
    assert f"{difference['psnr_db']} dB" in text
    assert all((out / side / "video.mp4").exists() for side in ("shoehorn", "stock"))


@pytest.mark.parametrize(("family", "mode"), [*zip(("cosmos", "transfer", "wan"), sides.MODES, strict=True)])
def test_each_family_equals_reference(compare, samples, tmp_path, monkeypatch, family, mode):
    monkeypatch.setattr(sides, "MODES", (mode,))
    facts = compare(samples[family] | {"steps": 2, "shift": 7})
    assert_same(facts)
    assert facts["stock"]["mode"] == mode
    assert str(tmp_path.parent) not in json.dumps(facts) + report.markdown(facts)
    assert facts["request"]["checkpoint"] == "(local)"
    if family == "cosmos":
        ours, reference = (soundfile.read(tmp_path / "out" / side / "sound.wav")[0] for side in ("shoehorn", "stock"))
        assert np.abs(ours - reference).max() < 1e-4 < ours.std()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mode", sides.MODES)
@pytest.mark.parametrize("family", ["wan", "cosmos", "transfer"])
def test_every_mode_on_a_gpu(compare, samples, monkeypatch, family, mode):
    monkeypatch.setattr(sides, "MODES", (mode,))
    facts = compare(samples[family] | {"steps": 2}, device="cuda:0", budget_gib=4)
    assert (facts["stock"]["mode"], facts["stock"]["problem"]) == (mode, None)
    assert facts["difference"]["latent_error"] < 0.15
    assert facts["stock"]["peak_vram_gib"] > 0


def test_a_gguf_transformer_and_a_first_frame(compare, ask, pictures, tmp_path):
    path = tmp_path / "wan.gguf"
    files.write_quantized_gguf(path, files.state_of(tiny_transformer(FIVE_B, 9)), ["Q8_0"], small="F32")
    request = ask(files={"transformer": str(path)}, image=pictures["image"], width=32, height=32, frames=5, steps=2)
    assert compare(request)["difference"]["latent_error"] < 1e-3  # Stock expands GGUF in float16.


class BlocksTheSecondVideo(GuardrailDouble):
    videos = 0

    def check_video_safety(self, frames):
        BlocksTheSecondVideo.videos += 1
        return frames if BlocksTheSecondVideo.videos < 2 else None


@pytest.mark.parametrize("family", ["cosmos", "transfer"])
def test_references_frames_pass_the_guardrail_too(compare, samples, tmp_path, monkeypatch, family):
    monkeypatch.setattr(BlocksTheSecondVideo, "videos", 0)
    changes = {"guardrail": True, "sound": False} if family == "cosmos" else {"max_frames": 5}
    facts = compare(samples[family] | changes | {"steps": 1}, BlocksTheSecondVideo)
    assert (facts["difference"], facts["stock"]["problem"]) == (None, "The guardrail blocked its frames.")
    assert not (tmp_path / "out/stock").exists()


def test_our_side_is_reported_when_no_mode_fits(compare, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(wan_reference, "generate", no_room)
    facts = compare(STARTER)
    assert [*facts["stock"]["did_not_fit"], facts["stock"]["mode"]] == list(sides.MODES)
    assert facts["shoehorn"]["seconds"] > 0
    assert "gave no result.** It ran out of the card's memory." in report.markdown(facts)


def test_references_decoder_is_tiled_only_after_running_out(compare, monkeypatch):
    decode = AutoencoderKLWan.decode

    def only_in_tiles(vae, *arguments, **named):
        if not vae.use_tiling:
            raise torch.OutOfMemoryError
        return decode(vae, *arguments, **named)

    monkeypatch.setattr(AutoencoderKLWan, "decode", only_in_tiles)
    facts = compare(STARTER)
    assert_same(facts)
    assert (facts["stock"]["did_not_fit"], facts["stock"]["tiled_vae"]) == ([], True)


def test_modes_without_room_for_the_weights_are_not_tried():
    assert [sides.first_with_room(sides.MODES, [4, 5], budget) for budget in (10, 9, 5)] == list(sides.MODES)


def test_what_reference_cannot_run_is_refused_before_anything_runs(compare, samples, ask, tmp_path, monkeypatch):
    fp8 = files.save(tmp_path / "fp8.safetensors", files.as_fp8(files.state_of(tiny_transformer(FIVE_B, 9)))[0])
    monkeypatch.setattr(transfer_reference, "find_spec", lambda _: None)
    for request, words in (
        (samples["song"], "no pipeline for yue2-3b"),
        ({"model": T2V, "prompt": "a"}, 'Set "checkpoint" to "Wan-AI/Wan2.2-T2V-A14B-Diffusers"'),
        (ask(recipe="lightning"), 'Leave out "recipe"'),
        (ask(files={"transformer": fp8}), "drops the scales"),
        (samples["cosmos"] | {"files": {"vae": samples["cosmos"]["checkpoint"] + "/vae"}}, 'Leave out "files"'),
        (samples["transfer"] | {"controls": {"edge": {}, "vis": {}}}, "exactly one control"),
        (samples["transfer"] | {"deflicker": True, "crossfade": True}, '"crossfade", "deflicker"'),
        (samples["transfer"], "pip install torchvision"),
    ):
        with pytest.raises(BadInput, match=words):
            compare(request)
    assert not (tmp_path / "out").exists()


def test_a_side_in_its_own_process(tmp_path):
    assert in_own_process(partial(os.getenv, "SIDE"), {"SIDE": "stock"}) == "stock" != os.getenv("SIDE")
    with pytest.raises(BadInput, match="Cannot read"):
        in_own_process(partial(read_bytes, tmp_path / "missing", 1), {})
    with pytest.raises(ProcessLost, match="status 9"):
        in_own_process(partial(os._exit, 9), {})
    with pytest.raises(ProcessLost, match="ran out of RAM"):
        in_own_process(partial(time.sleep, 60), {}, least_free_bytes=1 << 60)


def test_a_comparison_leaves_other_files_alone_and_replaces_its_own(compare, tmp_path):
    out = tmp_path / "out"
    mine = [out / "stock/video.mp4", out / "report.md"]
    mine[0].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    request = STARTER | {"width": 32, "height": 32, "steps": 1, "format": "png"}
    for _ in range(2):
        compare(request)
    assert sorted(os.listdir(out)) == ["report-2.md", "report.json", "report.md", "shoehorn", "stock", "stock-2"]
    mine.append(out / "report.json")
    mine[-1].write_text("mine")
    with pytest.raises(BadInput, match=r"report\.json is in the way"):
        compare(request)
    assert [path.read_text() for path in mine] == ["mine"] * 3
