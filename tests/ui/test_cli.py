"""The command line's contract."""

import json
import os
import shutil

import imageio_ffmpeg
import pytest
from safetensors.torch import load_file

from tests.support.jobs import FIVE_B, T2V
from tests.support.processes import run_app
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main


def test_run_writes_a_video_and_its_result(ask, pictures, tmp_path):
    folder = tmp_path / "我的 jobs"
    shutil.copytree(ask()["checkpoint"], folder / "models/tiny")
    shutil.copy(pictures["image"], folder / "first frame.png")
    request = ask(checkpoint="models\\tiny", image="first frame.png", format=None, frames=10, recipe="Official")
    (folder / "a.json").write_text(json.dumps(request, indent=1).replace("\n", "\r\n"), "utf-8-sig", newline="")
    done = run_app(
        "run", "我的 jobs/a.json", "--out", "out", "--save-latents", "--home", "home", "--device", "cpu", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert all(words in done.stderr for words in ("Denoising", "9 frames, not 10"))

    result = json.loads((tmp_path / "out/result.json").read_text("utf-8"))
    assert (result["version"], result["status"]) == (1, "done")
    assert result["outputs"] == ["video.mp4", "latents.safetensors"]
    assert sorted(os.listdir(tmp_path / "out")) == ["latents.safetensors", "result.json", "video.mp4"]
    assert list(result["seconds"]) == ["text", "encode", "denoise", "decode"]
    assert (result["request"]["guidance"], result["request"]["frames"], result["plan"]["fits"]) == (5, 9, True)
    assert result["peak_vram_gib"] == 0 < result["peak_ram_gib"]
    assert load_file(tmp_path / "out/latents.safetensors")["latents"].shape == (1, 48, 3, 4, 6)
    reader = imageio_ffmpeg.read_frames(done.stdout.strip())
    assert (next(reader)["size"], len(list(reader))) == ((96, 64), 9)


def test_plan_needs_neither_torch_nor_weights(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"model": T2V, "prompt": "a fox", "recipe": "lightning"}), "utf-16")
    done = run_app(
        "--preset",
        "8GB",
        "plan",
        tmp_path / "a.json",
        "--json",
        SHOEHORN_HOME=str(tmp_path),
        PYTHONPROFILEIMPORTTIME="1",
    )
    plan = json.loads(done.stdout)
    assert {"offload", "quantization", "peak_ram_gib", "seconds", "phases"} <= plan.keys()
    assert plan["fits"]
    assert 0 < plan["peak_vram_gib"] <= 7
    assert "transformer weights in Q4_K and Q6_K" in plan["lossy"]
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "gradio", "diffusers"}


@pytest.fixture
def command(tmp_path, capsys):
    def call(name, content, *flags):
        (tmp_path / "a.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        out = ["--out", str(tmp_path / "out")] if name == "run" else []
        status = main(parse_arguments([name, str(tmp_path / "a.json"), "--home", str(tmp_path), *out, *flags]))
        return status, "".join(capsys.readouterr())

    return call


def test_a_plan_that_does_not_fit_is_an_answer_not_an_error(command):
    status, text = command("plan", {"model": FIVE_B, "prompt": "a"}, "--preset", "8gb", "--offload", "none")
    assert status == 0
    assert all(words in text for words in ("does not fit", "set offload to auto", "Denoising", "Downloads 18.1 GB"))


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (b"", [], "not valid JSON"),
        (b'{"image": "C:\\Users\\me.png"}', [], "Write paths with /"),
        (b'{"prompt": "caf\xe9"}', [], "Save it as UTF-8"),
        (b"[" * 100_000, [], "nested too deeply"),
        (b" " * (1 << 21), [], "limit of 1 MiB"),
        (b"[]", [], "one JSON object"),
        ({"prompt": "a"}, [], '"model"'),
        ({"model": FIVE_B, "prompt": "a", "checkpoint": "a--b/c"}, [], '"checkpoint"'),
        ({"model": FIVE_B, "prompt": "a"}, ["--preset", "9gb"], "8gb"),
        ({"model": FIVE_B, "prompt": "a"}, ["--offload", "cpu"], "stream"),
        ({"model": FIVE_B, "prompt": "a"}, ["--budget", "nan"], "above 0"),
        ({"model": FIVE_B, "prompt": "a"}, ["--device", "gpu"], "cuda:0"),
        ({"model": FIVE_B, "prompt": "a"}, ["--device", "xpu:9"], "not available"),
        ({"model": FIVE_B, "prompt": "a"}, ["--budget", "0.5"], "does not fit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_ends_with_status_2(command, tmp_path, content, flags, words):
    status, text = command("run", content, *flags)
    assert status == 2
    assert words in text
    assert not (tmp_path / "out").exists()


def test_an_output_folder_that_is_a_file(command, ask, tmp_path):
    (tmp_path / "out").write_text("mine")
    status, text = command("run", ask())
    assert (status, (tmp_path / "out").read_text()) == (2, "mine")
    assert "another output folder" in text


def test_a_flag_is_not_abbreviated():
    with pytest.raises(SystemExit):
        parse_arguments(["plan", "a.json", "--pre", "8gb"])
