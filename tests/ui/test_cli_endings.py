"""What the command line does when the system, and not the request, is at fault."""

import errno
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from backends.jobs.workbench import Workbench
from tests.support.processes import APP
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main
from ui.cli.console import Console

STARTER = {"model": "starter", "prompt": "a red circle", "width": 32, "height": 32, "frames": 1, "steps": 4}
RUN = ["run", "a.json", "--out", "動画", "--home", "home", "--device", "cpu"]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.json").write_text(json.dumps(STARTER))


@pytest.mark.parametrize("name", [name for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)])
def test_a_signal_makes_the_last_save_as_ctrl_c_does(monkeypatch, capsys, name):
    number = getattr(signal, name)

    def send(_, progress):
        if progress.detail.startswith("step 3"):
            assert callable(signal.getsignal(number))
            signal.raise_signal(number)

    before = signal.signal(number, signal.SIG_DFL)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Console, "progress", send)
            assert main(parse_arguments(RUN)) == 1
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert main(parse_arguments(RUN)) == 0
    assert "Resumed after step 2 of 4." in capsys.readouterr().err


def test_a_pipe_gets_the_real_path_and_a_closed_one_stops_nothing(monkeypatch):
    """The pipe has Windows' default encoding."""
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", closed)
        assert main(parse_arguments(RUN)) == 0
    assert Path(os.fsdecode(pipe.buffer.getvalue()).strip()) == Path.cwd() / "動画/image.png"


def test_a_plan_into_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*APP, "plan", "a.json", "--preset", "8gb", "--home", "home"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_a_home_that_cannot_be_written_is_named_with_the_cure(monkeypatch, capsys):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "touch", refuse)  # No permission would stop root.
    for command in (RUN, ["batch", *RUN[1:]]):
        assert main(parse_arguments(command)) == 2
        assert "Read-only file system. Make it writable, or name another with --home" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_too_little_address_space_is_named():
    limited = ["sh", "-c", 'ulimit -v 800000 && exec "$@"', "sh", *APP, *RUN]
    done = subprocess.run(limited, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "only 0.8 GiB of address space" in done.stderr


def test_the_systems_errors_get_words_and_a_bug_keeps_its_traceback(monkeypatch, capsys):
    def run_with(error):
        def fail(*_):
            raise error

        monkeypatch.setattr(Workbench, "run", fail)
        return main(parse_arguments(RUN)), capsys.readouterr().err

    for error, words in (
        (MemoryError(), "Close other programs"),
        (RuntimeError("can't start new thread"), "Close other programs"),
        (PermissionError(errno.EACCES, "Permission denied", "a.mp4"), "a.mp4: Permission denied. Check that your"),
    ):
        status, said = run_with(error)
        assert (status, words in said, "Errno" in said) == (1, True, False)
    with pytest.raises(ImportError):
        run_with(ImportError("No module named 'nothing'"))
