"""All that shapes a result is in the keys of resumes, caches and batches, and cannot change under a job unnoticed."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from backends.adapters import parse_request
from backends.engine.planning.options import MemoryOptions
from backends.errors import Cancelled, SourceChanged
from backends.jobs.batch.items import read_items
from backends.jobs.sources import prepare_with_sources
from tests.support import files
from tests.support.batches import lines_of, run_batch, write_lines
from tests.support.checkpoints import WIDTH, random_picture
from tests.support.jobs import Recorder
from tests.support.samples import FAMILIES
from tests.support.transfer import moving_blocks, save_frames, transfer_request


def save_lora(path, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"lora_A": (2, WIDTH), "lora_B": (WIDTH, 2)}
    tensors = {
        f"diffusion_model.blocks.0.self_attn.v.{name}.weight": 0.1 * torch.randn(shape, generator=generator)
        for name, shape in shapes.items()
    }
    return files.save(path, tensors)


def lengthen_header(path):
    """The same tensors, at other offsets."""
    files.save(path.with_suffix(".new"), files.load(path), {"note": "x" * 999})
    path.write_bytes(path.with_suffix(".new").read_bytes())


def at(phase, detail, act):
    """A listener that acts once."""
    done = []

    def listen(progress):
        if progress.phase.startswith(phase) and progress.detail.startswith(detail) and not done:
            done.append(True)
            act()

    return Recorder(listen)


def cancel():
    raise Cancelled


@pytest.fixture
def small(ask, tmp_path):
    """With a checkpoint and a LoRA of its own to change."""
    request = ask(steps=3, frames=1, width=32, height=32, guidance=1)
    request["checkpoint"] = str(shutil.copytree(request["checkpoint"], tmp_path / "copy"))
    return request | {"loras": [{"path": save_lora(tmp_path / "style.safetensors", 0)}]}


@pytest.mark.parametrize("pattern", ["style.safetensors", "copy/transformer/*-00001-*.safetensors"])
def test_weights_that_are_replaced_in_mid_job_stop_it_by_name(shoehorn, small, tmp_path, pattern):
    expected = shoehorn.run(small, offload="disk", tight_phase="denoise").latents
    [path] = tmp_path.glob(pattern)
    out = tmp_path / "job"
    with pytest.raises(SourceChanged) as stop:
        shoehorn.run(small, at("denoise", "step 1", lambda: lengthen_header(path)), out, "denoise", offload="disk")
    assert str(path) in str(stop.value)
    assert not (out / "image.png").exists()
    again = shoehorn.run(small, out=out, offload="disk", tight_phase="denoise")
    assert torch.equal(again.latents, expected)


def test_frames_that_change_in_mid_job_stop_it_and_reach_no_cache(shoehorn, transfer, tmp_path, monkeypatch):
    monkeypatch.setattr("backends.jobs.sources.LISTING_SHARE", 1e-9)  # As for a folder that is slow to list.
    video = save_frames(tmp_path / "clip", moving_blocks(5, (32, 16)))
    request = transfer_request(transfer, video, width=32, height=16, stage="controls")
    repaint = Recorder(lambda now: now.fraction > 0 and random_picture(tmp_path / "clip/Frame5.png", (32, 16)))
    with pytest.raises(SourceChanged, match="clip changed while the job was running"):
        shoehorn.run(request, repaint)
    assert [path for path in shoehorn.home.cache.glob("controls/[!.]*") if path.is_dir()] == []


def change_the_scheduler(folder):
    path = folder / "copy/scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"flow_shift": 2.0}))


@pytest.mark.parametrize(
    "change", [change_the_scheduler, lambda folder: save_lora(folder / "style.safetensors", 1)], ids=["config", "lora"]
)
def test_a_change_after_an_interruption_starts_the_job_afresh(shoehorn, small, tmp_path, change):
    out = tmp_path / "job"
    with pytest.raises(Cancelled):
        shoehorn.run(small, at("denoise", "step 3", cancel), out)
    change(tmp_path)
    again = shoehorn.run(small, out=out)
    assert not any("Resumed" in warning for warning in again.result["warnings"])
    assert torch.equal(again.latents, shoehorn.run(small).latents)


def test_a_warm_model_does_not_keep_a_replaced_lora(shoehorn, small, tmp_path):
    before = shoehorn.run(small, offload="none").latents
    save_lora(tmp_path / "style.safetensors", 1)
    after = shoehorn.run(small, offload="none").latents
    assert torch.equal(after, shoehorn.run(small, offload="phase").latents)
    assert not torch.equal(after, before)


def test_a_batch_runs_again_what_a_changed_file_shaped(shoehorn, small, tmp_path):
    out = tmp_path / "out"
    said = []
    requests = [small, small | {"loras": []}]
    assert run_batch(shoehorn, requests, out) == {"done": 2}
    picture = (out / "0001/image.png").read_bytes()
    save_lora(tmp_path / "style.safetensors", 1)
    assert run_batch(shoehorn, requests, out, said=said) == {"done": 1, "skipped": 1}
    assert "style.safetensors has changed" in said[0]
    assert (out / "0001/image.png").read_bytes() != picture
    change_the_scheduler(tmp_path)
    assert run_batch(shoehorn, requests, out) == {"done": 2}
    shutil.rmtree(tmp_path / "copy")
    assert run_batch(shoehorn, requests, out) == {"skipped": 2}


def test_a_batch_without_stamps_is_finished_until_its_lora_is_newer(shoehorn, small, tmp_path):
    """As version 0.1 wrote it."""
    out = tmp_path / "out"
    run_batch(shoehorn, [small], out)
    [line] = lines_of(out)
    del line["sources"]
    (out / "manifest.jsonl").write_text(json.dumps(line) + "\n")
    assert run_batch(shoehorn, [small], out) == {"skipped": 1}
    later = (out / "0001/result.json").stat().st_mtime + 1
    os.utime(tmp_path / "style.safetensors", (later, later))
    assert run_batch(shoehorn, [small], out) == {"done": 1}


def test_files_inside_a_requests_lists_are_in_a_batchs_key_and_a_jobs_sources(shoehorn, small, tmp_path):
    lora = save_lora(tmp_path / "shot.safetensors", 1)
    picture = random_picture(tmp_path / "shot.png")
    film = small | {"frames": 5, "shots": [{}, {"image": picture, "loras": [{"path": lora}]}]}
    source = write_lines(tmp_path / "a.jsonl", [film])
    [before] = read_items(source, None)
    _, sources = prepare_with_sources(parse_request(film, tmp_path), MemoryOptions(), shoehorn.home)
    for path, replace in ((picture, random_picture), (lora, save_lora)):
        replace(Path(path), seed=2)
        assert sources.first_replaced() == path
        sources = sources.without([path])
    assert read_items(source, None)[0].key != before.key


@pytest.mark.parametrize("family", FAMILIES)
def test_every_config_and_weight_file_that_a_job_opens_is_among_its_sources(shoehorn, samples, monkeypatch, family):
    opened = set()
    path_open = Path.open
    monkeypatch.setattr(Path, "open", lambda path, *how, **named: opened.add(path) or path_open(path, *how, **named))
    shoehorn.run(samples[family] | ({} if family == "song" else {"steps": 1}))
    checkpoint = Path(samples[family]["checkpoint"])
    used = {path for path in opened if path.is_relative_to(checkpoint) and path.exists()}
    used |= {*checkpoint.rglob("tokenizer.json"), *checkpoint.rglob("*.tiktoken")}  # These may be cached.
    known = set(shoehorn.runner.sources.paths)
    assert len(used) >= 2
    assert {path for path in used if not {path, path.parent} & known} == set()


def test_a_damaged_quantized_copy_is_made_again(shoehorn, ask):
    request = ask(steps=1, frames=1, width=32, height=32, guidance=1)
    first = shoehorn.run(request, quantization="int8", offload="phase")
    [copy] = (shoehorn.home.cache / "quantized").iterdir()
    copy.write_bytes(copy.read_bytes()[:-1000])
    second = shoehorn.run(request, quantization="int8", offload="phase")
    assert "quantize" in second.result["seconds"]
    assert torch.equal(second.latents, first.latents)
