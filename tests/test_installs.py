"""Installed from a wheel or from git, Shoehorn runs a job away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import imageio_ffmpeg
import pytest

from tests.support.processes import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
REQUEST = {"model": "starter", "prompt": "a red circle moving left", "frames": 5, "steps": 2, "seed": 1}
PROGRAM = "import shoehorn; print(shoehorn.__file__); print(shoehorn.run('a.json', 'imported').outputs[0])"


def call(*command, **how):
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **how)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def is_packaged(path):
    """Not added by pip or by Python."""
    return path.parts[0] != "bin" and "-" not in path.parts[0] and path.suffix != ".pyc"


def contents(site):
    paths = (path.relative_to(site) for path in site.rglob("*") if path.is_file())
    return {path: (site / path).read_bytes() for path in paths if is_packaged(path)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since building leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    for package in ("backends", "presets", "shoehorn", "ui"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source)
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
        call(*git, *arguments, cwd=source)
    site = tmp_path_factory.mktemp("git")
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, f"git+{source.as_uri()}")
    return site


@pytest.mark.parametrize("install", ["from_wheel", "from_git"])
def test_an_install_runs_a_job_as_the_command_and_as_a_module(install, request, tmp_path):
    site = request.getfixturevalue(install)
    (tmp_path / "a.json").write_text(json.dumps(REQUEST))
    environment = os.environ | {"PYTHONPATH": str(site), "SHOEHORN_HOME": str(tmp_path / "home")}
    command = shutil.which("shoehorn", path=site / "bin")
    [by_command] = call(command, "run", "a.json", "--out", "command", cwd=tmp_path, env=environment)
    module, by_import = call(sys.executable, "-c", PROGRAM, cwd=tmp_path, env=environment)
    assert module == str(site / "shoehorn/__init__.py")
    frames = [list(imageio_ffmpeg.read_frames(path))[1:] for path in (by_command, by_import)]
    assert len(frames[0]) == 5
    assert frames[0] == frames[1]


def test_an_install_from_git_has_the_wheels_files(from_wheel, from_git):
    assert contents(from_git) == contents(from_wheel)
