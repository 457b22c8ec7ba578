"""Whatever is done to a file that we parse, it is read or refused, and what is read can be planned and recorded."""

import json
import shutil
import struct
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image

from backends.adapters import adapter_for
from backends.adapters.yue2.tokenizer import open_tokenizer
from backends.engine.weights.lora import apply_lora
from backends.engine.weights.reader import open_weights
from backends.engine.weights.stored import placeholder
from backends.jobs.batch.items import read_items
from backends.jobs.batch.manifest import Manifest
from backends.jobs.queue.history import request_in
from backends.media.audio import save_sound
from backends.media.decoding import stream_from
from backends.media.footage import open_footage
from backends.media.video import ffmpeg_path, write_frames
from tests.support import files
from tests.support.cosmos import COSMOS
from tests.support.fuzz import check_read_or_refused, damaged_bytes, damaged_json
from tests.support.media import ffmpeg
from tests.support.transfer import moving_blocks, save_frames, transfer_request
from tests.support.yue2 import song_request

TAG = json.dumps({"version": 1, "request": {"prompt": "a=b; #c \\ 雨"}})


@pytest.fixture
def fresh(tmp_path):
    """Under a new name each time, since readers remember a file by its size and date."""

    def write(content, suffix=""):
        number = max((int(old.stem[4:]) for old in tmp_path.glob("fuzz*") if not old.unlink()), default=0)
        path = tmp_path / f"fuzz{number + 1}{suffix}"
        path.write_bytes(content)
        return path

    return write


@pytest.fixture
def requests(ask, cosmos, yue2, transfer, tmp_path):
    clip = save_frames(tmp_path / "clip", moving_blocks(3))
    camera = {"fx": 9, "fy": 9, "cx": 9, "cy": 9, "distortion": [0, 0, 0, 0]}
    controls = {"edge": {"weight": 0.5, "mask": clip}}
    official = {"video_path": "clip", "prompt": "rain", "checkpoint": str(transfer), "resolution": "256"}
    official |= {"edge": {"control_weight": 1, "control_path": "clip", "preset_edge_threshold": "low"}, "num_steps": 2}
    return {
        "wan": ask(files={}, loras=[]),
        "cosmos": ask()
        | {"model": COSMOS, "checkpoint": str(cosmos), "prompt": {"scene": ["a"]}, "sound": True, "guardrail": False},
        "song": song_request(yue2.folder) | {"model": "yue2-3b"},
        "transfer": transfer_request(transfer, clip, camera=camera, controls=controls),
        "nvidia": official | {"model": "cosmos-transfer25"},
    }


@pytest.mark.parametrize("kind", ["wan", "cosmos", "song", "transfer", "nvidia"])
def test_requests(shoehorn, requests, kind):
    names = list(adapter_for(requests[kind]["model"]).request_type.model_fields)
    names += ["prompt_path", "vis", "seg", "context_frame_index"] * (kind == "nvidia")

    def attempt(chance):
        job = shoehorn.plan(damaged_json(chance, requests[kind], names))
        json.dumps([job.to_json(), job.task.request.tag], ensure_ascii=False, allow_nan=False).encode()

    check_read_or_refused(40, attempt)


@pytest.mark.parametrize("kind", ["wan", "cosmos", "song", "transfer"])
def test_configs(shoehorn, requests, tmp_path, kind):
    request = requests[kind]
    original = tmp_path / request["checkpoint"]
    is_alone = kind in ("wan", "cosmos")
    root = shutil.copytree(original if is_alone else original.parent, tmp_path / "copy")
    request["checkpoint"] = str(root if is_alone else root / original.name)
    configs = sorted(
        path for path in root.rglob("*.json") if "tokenizer/" not in path.as_posix() or "sound" in str(path)
    )

    def attempt(chance):
        path = chance.choice(configs)
        whole = path.read_text()
        path.write_text(json.dumps(damaged_json(chance, json.loads(whole))))
        try:
            json.dumps(shoehorn.plan(request).to_json(), allow_nan=False)
        finally:
            path.write_text(whole)

    check_read_or_refused(40 if kind == "song" else 12, attempt)


@pytest.mark.parametrize("kind", ["nf4", "fp8", "lora"])
def test_safetensors_records(tmp_path, fresh, kind):
    weight = {"a.weight": torch.ones(16, 64)}
    lora = {"a.lora_A.weight": torch.ones(2, 64), "a.lora_B.weight": torch.ones(16, 2), "a.alpha": torch.tensor(2.0)}
    tensors = (
        files.as_nf4(weight)[0] if kind == "nf4" else files.as_fp8(weight, "weight_scale")[0] if kind == "fp8" else lora
    )
    records = [name for name in tensors if name.endswith(("__nf4", "comfy_quant"))]

    def attempt(chance):
        changed = {name: json.loads(bytes(tensors[name].tolist())) for name in records if chance.random() < 0.5}
        changed = {name: files.json_tensor(damaged_json(chance, record)) for name, record in changed.items()}
        files.save(tmp_path / "whole", tensors | changed, {"_quantization_metadata": "{}"})
        whole = (tmp_path / "whole").read_bytes()
        end = 8 + int.from_bytes(whole[:8], "little")
        header = (
            whole[8:end]
            if changed or chance.random() < 0.1
            else json.dumps(damaged_json(chance, json.loads(whole[8:end]))).encode()
        )
        path = fresh(struct.pack("<Q", len(header)) + header + whole[end:])
        assert all(side >= 0 for each in open_weights(path).weights.values() for side in each.shape)
        if kind == "lora":
            apply_lora({"a.weight": placeholder((16, 64), "F16")}, path, 1, lambda module, part: f"{module}.{part}")

    check_read_or_refused(100, attempt)


def test_batch_files_and_the_manifest(requests, fresh, tmp_path):
    def attempt(chance):
        lines = [damaged_json(chance, request, ["name", "id"]) for request in requests.values()]
        suffix = chance.choice([".json", ".jsonl"])
        text = json.dumps(lines) if suffix == ".json" else "\n".join(map(json.dumps, lines))
        template = tmp_path / "template.json"
        template.write_text(json.dumps(damaged_json(chance, requests["transfer"])))
        items = read_items(fresh(damaged_bytes(chance, text.encode()), suffix), chance.choice([None, template]))
        entry = {"version": 1, "key": items[0].key, "name": "a", "status": "done", "outputs": ["a/b"]}
        (tmp_path / "manifest.jsonl").write_text(json.dumps(damaged_json(chance, entry)))
        manifest = Manifest(tmp_path)
        assert not any(manifest.is_done(item) and manifest.entries[item.key]["outputs"] == ["a/b"] for item in items)
        names = [item.name.casefold() for item in manifest.placed(items)]
        assert len(set(names)) == len(items)
        assert all(len(name.encode()) < 256 and not set(name) & set('<>:"/\\|?*\0') for name in names)

    check_read_or_refused(40, attempt)


def test_tiktoken(yue2, fresh):
    whole = (yue2.folder / "qwen.tiktoken").read_bytes()
    contents = iter([b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"), whole[:999]])

    def attempt(chance):
        content = next(contents, None) or damaged_bytes(chance, whole)
        tokenizer = open_tokenizer(fresh(content))
        assert tokenizer.decode(tokenizer.encode("la 雨\n")) == "la 雨\n"

    check_read_or_refused(3, attempt)


@pytest.mark.parametrize("name", ["image.png", "video.mp4", "a.flac", "a.mp3", "a.wav"])
def test_tags(tmp_path, fresh, name):
    if name.startswith("a."):
        save_sound(np.zeros((2, 2000), np.float32), 48000, tmp_path / name, "song", TAG)
    else:
        write_frames(moving_blocks(1), tmp_path, "h264" if name.endswith("mp4") else None, 16, comment=TAG)
    whole = (tmp_path / name).read_bytes()
    assert request_in(tmp_path / name) == json.loads(TAG)["request"]
    at = whole.index(b'{"version') - 24

    def attempt(chance):
        head, tail = whole[:at], whole[at:]
        request_in(
            fresh(chance.choice([head + damaged_bytes(chance, tail, 60), damaged_bytes(chance, whole, 60), whole]))
        )

    check_read_or_refused(6, attempt)


def test_ffmpegs_report(tmp_path):
    path = write_frames(moving_blocks(2), tmp_path, "h264", 16)
    command = [ffmpeg_path(), "-hide_banner", "-v", "level+info", "-i", path, "-vf", "showinfo", "-f", "null", "-"]
    lines = subprocess.run(command, capture_output=True).stderr.splitlines(keepends=True)
    whole = b"".join(line for line in lines if b"Duration" in line or b"Stream #" in line or b" fmt:" in line)
    whole = whole[: whole.index(b"\n", whole.index(b" fmt:"))]

    def attempt(chance):
        stream = stream_from(path, damaged_bytes(chance, whole, len(whole)).decode(errors="replace"))
        assert min(stream.size) > 0

    check_read_or_refused(300, attempt)


@pytest.mark.parametrize("suffix", [".mkv", ".png", ".jpg", ".gif", ".webp", ".tiff"])
def test_footage(tmp_path, fresh, suffix):
    first, *others = map(Image.fromarray, moving_blocks(3))
    exif, path = Image.Exif(), tmp_path / f"whole{suffix}"
    exif[0x0112] = 6
    if suffix == ".mkv":
        source = write_frames(moving_blocks(3), tmp_path, "h264", 16)
        ffmpeg("-i", source, "-c", "copy", "-bitexact", path)
    else:
        first.save(path, exif=exif, **({} if suffix == ".jpg" else {"save_all": True, "append_images": others}))

    def attempt(chance):
        footage = open_footage(fresh(damaged_bytes(chance, path.read_bytes()), suffix), "video")
        assert all(frame.shape[1::-1] == footage.size for frame in footage.frames(range(len(footage))))
        assert all(0 <= pick < len(footage) for pick in footage.resampled(1, 0, 9))

    check_read_or_refused(8 if suffix == ".mkv" else 40, attempt)
