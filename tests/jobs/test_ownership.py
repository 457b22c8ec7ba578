"""Shoehorn replaces or deletes only what it has recorded as its own, and never an input."""

import json
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest

from backends.errors import BadInput, Cancelled
from backends.jobs import publishing, results
from backends.media.video import write_frames
from tests.support.batches import lines_of, run_batch
from tests.support.checkpoints import random_picture
from tests.support.jobs import Recorder
from tests.support.transfer import moving_blocks, transfer_request

PICTURE = {"model": "starter", "prompt": "a red circle", "width": 32, "height": 32, "frames": 1, "steps": 1}
PICTURE |= {"guidance": 1, "seed": 1}
CLIP = PICTURE | {"frames": 5, "format": "png"}
OUR_NAMES = (
    "image.png", "image-2.png", "SCORE.ABC", "image.png/a.txt", "video.mp4", "video-2.mp4", "frames/00000.png",
    "frames", "frames/00099.png", "frames-2/00000.png", ".frames/00000.png", "control_edge.mp4",
    "control_edge/00000.png", "sound.wav", "audio.wav", "latents.safetensors", "worst.png", ".lock",
    ".20240101.notes.txt", ".0123abcd.image.png", ".resume/notes.txt", ".resume/old/state.safetensors",
)  # fmt: skip
FIXED_NAMES = ("result.json", "manifest.jsonl", ".resume", ".resume/job.json")
"""These have no other name to take."""


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_untouched(files):
    assert [path for path, content in files.items() if not path.is_file() or path.read_bytes() != content] == []


def put(path, content=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return {path: content}


def footage(folder, video_format="png", name=None, seed=0):
    """Named as a result's files are."""
    return write_frames(moving_blocks(5, (32, 16), seed), folder, video_format, 16, name=name)


@pytest.fixture
def restyle(transfer):
    def make(video, **fields):
        return transfer_request(transfer, video, width=32, height=16, chunk_frames=5, steps=1, guidance=0, **fields)

    return make


def stopping(progress):
    if progress.phase == "decode":
        raise Cancelled


@pytest.mark.parametrize("video_format", ["png", "h264"])
def test_a_job_into_its_sources_folder_leaves_the_sources_alone(shoehorn, restyle, tmp_path, video_format):
    out = tmp_path / "data"
    source = footage(out, video_format)
    control = footage(out, video_format, "control_edge", seed=1)
    mine = snapshot(out)
    request = restyle(source, format=video_format, controls={"edge": {"video": str(control)}})
    for _ in range(2):
        result = shoehorn.run(request, out=out).result
        assert result["outputs"][:2] == [f"{path.stem}-2{path.suffix}" for path in (source, control)]
        assert any(f"{source.name} is saved as" in warning for warning in result["warnings"])
    assert_untouched(mine)


def test_an_earlier_result_is_kept_once_it_is_an_input(shoehorn, tmp_path):
    first = shoehorn.run(PICTURE)
    made = {first.out / "image.png": (first.out / "image.png").read_bytes()}
    again = shoehorn.run(PICTURE | {"seed": 2, "image": str(first.out / "image.png"), "frames": 5}, out=first.out)
    assert again.result["outputs"][0] == "video.mp4"
    assert shoehorn.run(PICTURE | {"seed": 3}, out=first.out).result["outputs"][0] == "image-2.png"
    assert_untouched(made)


def test_a_rerun_removes_the_earlier_outputs_unless_someone_has_changed_them(shoehorn, tmp_path):
    out = shoehorn.run(CLIP | {"format": "h264"}).out
    shoehorn.run(CLIP, out=out)
    assert sorted(os.listdir(out)) == ["frames", "latents.safetensors", "result.json"]
    put(out / "frames/00001.png", b"retouched")
    mine = snapshot(out / "frames")
    assert shoehorn.run(CLIP, out=out).result["outputs"][0] == "frames-2"
    results.remove(out)
    assert snapshot(out) == mine


def test_a_result_without_hashes_is_known_by_its_tags(shoehorn):
    """As version 0.1 wrote it."""
    job = shoehorn.run(CLIP)
    del job.result["sha256"]
    job.result["outputs"].append("image.png")
    mine = put(job.out / "image.png", Path(random_picture(job.out / "image.png")).read_bytes())
    (job.out / "result.json").write_text(json.dumps(job.result))
    shoehorn.run(PICTURE, out=job.out)
    assert sorted(os.listdir(job.out)) == ["image-2.png", "image.png", "latents.safetensors", "result.json"]
    assert_untouched(mine)


def test_a_job_that_dies_while_publishing_leaves_no_orphans(shoehorn, tmp_path):
    out = shoehorn.run(CLIP).out
    with mock.patch("backends.jobs.runner.publish_record", side_effect=Cancelled), pytest.raises(Cancelled):
        shoehorn.run(PICTURE, out=out)
    shoehorn.run(PICTURE, out=out)
    assert sorted(os.listdir(out)) == ["image.png", "latents.safetensors", "result.json"]


def test_a_record_cannot_claim_what_lies_outside_its_folder(shoehorn, tmp_path):
    job = shoehorn.run(PICTURE)
    mine = put(tmp_path / "notes.txt")
    known = publishing.content_hash(tmp_path / "notes.txt")
    claims = {"../notes.txt": known, str(tmp_path / "notes.txt"): known}
    (job.out / "result.json").write_text(json.dumps(job.result | {"sha256": claims}))
    shoehorn.run(PICTURE, out=job.out)
    assert_untouched(mine)


@pytest.mark.parametrize("name", ["result.json", "result.json/a", ".resume", ".resume/job.json"])
def test_what_is_in_the_way_is_refused_before_any_work(shoehorn, tmp_path, name):
    mine = put(tmp_path / "out" / name, b'{"version": 1, "status": "done"}')
    with pytest.raises(BadInput, match="is in the way, and Shoehorn did not make it"):
        shoehorn.run(PICTURE, Recorder(pytest.fail), tmp_path / "out")
    assert snapshot(tmp_path / "out") == mine


def test_a_folder_of_frames_is_no_output_folder_for_its_own_job(shoehorn, restyle, tmp_path):
    frames = footage(tmp_path)
    with pytest.raises(BadInput, match="is an input of this job"):
        shoehorn.run(restyle(frames), out=frames)


def test_one_job_at_a_time_holds_a_folder(shoehorn, restyle, tmp_path):
    out = tmp_path / "out"
    refused = []

    def intrude(progress):
        if progress.phase == "finish" and not refused:
            chunks = snapshot(out / ".resume") if os.name != "nt" else {}  # Windows lets nobody read a lock.
            for second in (lambda: shoehorn.run(PICTURE, out=out), lambda: run_batch(shoehorn, [PICTURE], out)):
                with pytest.raises(BadInput, match="Another job or batch is writing") as refusal:
                    second()
                refused.append(refusal)
            assert_untouched(chunks)

    assert len(shoehorn.run(restyle(footage(tmp_path)), Recorder(intrude), out).frames) == 5
    assert len(refused) == 2


def test_a_batch_into_its_datas_folder_keeps_the_data_and_is_then_finished(shoehorn, restyle, tmp_path):
    data = tmp_path / "data"
    sources = {"scene1": footage(data / "scene1"), "scene2": footage(data, name="scene2", seed=1)}
    mine = snapshot(data) | put(data / ".lock")
    requests = [restyle(video, name=name, export_controls=False) for name, video in sources.items()]
    assert run_batch(shoehorn, requests, data) == {"done": 2}
    assert [line["outputs"] for line in lines_of(data)] == [["scene1/frames-2"], ["scene2-2/frames"]]
    assert run_batch(shoehorn, requests, data) == {"skipped": 2}
    assert_untouched(mine)


def test_a_batch_into_its_own_source_folder_does_not_take_its_results_for_clips(shoehorn, tmp_path):
    clips = tmp_path / "clips"
    clips.mkdir()
    random_picture(clips / "a.png")
    (tmp_path / "template.json").write_text(json.dumps(CLIP))
    assert run_batch(shoehorn, clips, clips, tmp_path / "template.json") == {"done": 1}
    shoehorn.run(PICTURE, out=clips / "b")
    assert run_batch(shoehorn, clips, clips, tmp_path / "template.json") == {"skipped": 1}


def test_items_of_one_name_get_a_folder_each_whenever_they_finish(shoehorn, tmp_path):
    out = tmp_path / "out"
    first = PICTURE | {"name": "x", "checkpoint": str(tmp_path / "later"), "prompt": "a blue square"}
    second = PICTURE | {"name": "x"}
    assert run_batch(shoehorn, [first], out) == {"refused": 1}
    assert run_batch(shoehorn, [second], out) == {"done": 1}
    made = snapshot(out / "x")
    shutil.copytree(Path(__file__).parents[2] / "presets/starter", tmp_path / "later")
    assert run_batch(shoehorn, [first], out) == {"done": 1}
    assert run_batch(shoehorn, [first, second], out) == {"skipped": 2}
    assert [line["name"] for line in lines_of(out)] == ["x", "x", "x-2"]
    assert_untouched(made)


def test_an_item_whose_folder_went_to_another_job_is_not_skipped(shoehorn, tmp_path):
    out = tmp_path / "out"
    run_batch(shoehorn, [PICTURE], out)
    [line] = lines_of(out)
    with (out / "manifest.jsonl").open("a") as manifest:  # Version 0.1 could give two items one folder.
        manifest.write(json.dumps(line | {"key": "another"}) + "\n")
    assert run_batch(shoehorn, [PICTURE], out) == {"done": 1}
    assert lines_of(out)[-1]["name"] == "0001-2"
    shoehorn.run(PICTURE | {"seed": 9}, out=out / "0001-2")
    assert run_batch(shoehorn, [PICTURE], out) == {"done": 1}


def test_a_batch_takes_no_folder_that_holds_a_result_and_no_foreign_manifest(shoehorn, tmp_path):
    out = tmp_path / "out"
    shoehorn.run(PICTURE | {"seed": 9}, out=out / "a")
    mine = snapshot(out) | put(out / "b/result.json") | put(out / "c")
    run_batch(shoehorn, [PICTURE | {"name": name} for name in "abc"], out)
    assert [line["name"] for line in lines_of(out)] == ["a-2", "b-2", "c-2"]
    mine |= put(out / "manifest.jsonl", b'{"version": 1, "audio_filepath": "a.wav"}\n')
    with pytest.raises(BadInput, match=r"manifest\.jsonl is in the way"):
        run_batch(shoehorn, [PICTURE], out)
    assert_untouched(mine)


def scatter(chance, folder, mine):
    """New files, and changes to those that are there. A place that is taken by the other kind is passed over."""
    names = chance.sample(OUR_NAMES, 6) + chance.sample(FIXED_NAMES, int(chance.random() < 0.15))
    for path in (folder / name for name in names):
        is_record = path.name in FIXED_NAMES or path.name == "job.json"
        if not (path.is_dir() or any(map(Path.is_file, path.parents)) or (is_record and path.exists())):
            mine |= put(path, chance.randbytes(20))


@pytest.mark.parametrize("seed", range(5))
def test_a_users_files_outlast_any_jobs_and_batches(shoehorn, restyle, samples, tmp_path, seed):
    chance = random.Random(seed)
    data = tmp_path / "数据 set"
    folders = [data, data / "a", data / "b"]
    inputs = tmp_path / "inputs" if seed % 2 else data / "b"
    frames = footage(inputs, name="clip")
    picture = random_picture(inputs / "input.png")
    mine = snapshot(inputs)
    kinds = [PICTURE, CLIP, CLIP | {"format": "h264", "image": picture}, restyle(frames), samples["song"]]
    finished = []
    for _ in range(6):
        for folder in (*folders, inputs):
            if chance.random() < 0.4:
                scatter(chance, folder, mine)
        out = chance.choice(folders)
        request = chance.choice(kinds) | {"seed": chance.randrange(2)}
        action = chance.choice(["run", "run", "batch", "batch", "interrupt", "remove"])
        try:
            if action == "batch":
                finished.append(run_batch(shoehorn, [request | {"name": chance.choice("ab")}], data))
            elif action == "remove":
                results.remove(out)
            else:
                result = shoehorn.run(request, Recorder(stopping if action == "interrupt" else None), out).result
                assert not {out / name for name in result["outputs"]} & mine.keys()
                finished.append(result)
        except Cancelled:
            pass
        except BadInput as refusal:
            assert "is in the way" in str(refusal)  # noqa: PT017
        assert_untouched(mine)
    assert finished
