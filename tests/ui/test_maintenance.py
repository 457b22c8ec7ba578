"""The commands `models` and `doctor`."""

import shutil

import pytest

from backends.adapters.wan import catalogue
from backends.adapters.wan.variants import VARIANTS
from backends.engine.devices import torch_build
from backends.store.home import Home
from backends.store.model_store import ModelStore
from tests.support.jobs import T2V
from tests.support.processes import HAS_SYMLINKS
from tests.support.yue2 import song_request
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main


@pytest.fixture
def command(shoehorn, capsys):
    def run(*words):
        status = main(parse_arguments([*map(str, words), "--home", str(shoehorn.home.root)]))
        return status, "".join(capsys.readouterr())

    return run


def test_an_added_folder_is_used_in_place_and_offline(command, shoehorn, yue2, tmp_path):
    folder = shutil.copytree(yue2.folder.parent, tmp_path / "我的 models/music").parent
    status, said = command("models", "list")
    assert (status, "7.8 GB  not on disk " in said, "non-commercial" in said) == (0, True, True)
    assert "comes with Shoehorn" in command("models", "download", "starter")[1]
    assert "7.8 GB  on disk " in command("models", "add", folder)[1]
    assert shoehorn.run(song_request(None, checkpoint=None)).result["outputs"][0] == "audio.flac"
    assert "Deleted 0.0 GB" in command("models", "remove", "yue2-3b")[1]
    assert "7.8 GB  not on disk " in command("models", "remove", folder)[1]
    assert (folder / "music/YuE2-3B/model.safetensors").exists()
    for words in (("add", tmp_path / "nowhere"), ("remove", "yue"), ("remove", "starter"), ("download", "yue")):
        assert command("models", *words)[0] == 2


def test_comfyuis_files_are_matched_by_name_and_size(tmp_path):
    wanted, store = catalogue.default_edition(VARIANTS[T2V], "vae", "auto").file, ModelStore(Home(tmp_path).models)
    path = tmp_path / "ComfyUI/models/vae/Wan_2.1_VAE.safetensors"
    path.parent.mkdir(parents=True)
    if HAS_SYMLINKS:
        (path.parent / "loop").symlink_to(tmp_path / "ComfyUI")
    for nbytes, expected in ((wanted.nbytes // 2, None), (wanted.nbytes, path)):
        with path.open("wb") as file:
            file.truncate(nbytes)
        assert store.add(tmp_path / "ComfyUI") == [path]
        assert store.find(wanted) == expected


def test_doctor_knows_a_missing_windows_runtime(command, monkeypatch):
    def open_device(_):
        error = OSError('Error loading "c10.dll" or one of its dependencies.')
        error.winerror = 126
        raise error

    monkeypatch.setattr("backends.engine.devices.device.open_device", open_device)
    status, said = command("doctor")
    assert (status, "c10.dll" in said, "Visual C++ Redistributable" in said) == (1, True, True)


def test_doctor_names_each_problem_with_its_command(command, monkeypatch):
    monkeypatch.setattr("backends.jobs.doctor.LEAST_FREE_BYTES", 0)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    status, said = command("doctor", "--device", "cpu")
    assert (status, "ffmpeg version" in said, "!!" in said) == (0, True, False)

    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "no-such-program")
    monkeypatch.setattr(shutil, "which", lambda name: "/opt/tools/ffmpeg" if name == "ffmpeg" else None)
    monkeypatch.setattr(torch_build, "suitable_build", lambda: "xpu")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    status, said = command("doctor")
    assert (status, "wrong with: torch, ffmpeg." in said) == (1, True)
    assert all(words in said for words in ("whl/xpu", "--force-reinstall imageio-ffmpeg"))
