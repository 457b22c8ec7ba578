"""`start.bat` under `cmd`, beside an `app.py` that only reports how it was started."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows' cmd")
APP = """
import json, sys
print(json.dumps(sys.argv[1:]))
sys.exit(3 if "fail" in sys.argv else 0)
"""


@pytest.fixture
def start(tmp_path):
    folder = tmp_path / "My programs (x86) & 動画!"
    (folder / "ui/cli").mkdir(parents=True)
    for name in ("start.bat", "ui/cli/pythons.py"):
        shutil.copy(ROOT / name, folder / name)
    (folder / "app.py").write_text(APP)
    (tmp_path / "tools").mkdir()

    def run(arguments="", **commands):
        """`commands` are all that is on PATH, each as the text of a batch file."""
        for name, text in commands.items():
            (tmp_path / f"tools/{name}.bat").write_text(f"@{text}\n", "oem")
        variables = os.environ | dict.fromkeys(("PATH", "LOCALAPPDATA", "PROGRAMFILES"), str(tmp_path / "tools"))
        variables["WINEPATH"] = ""
        line = f'"{os.environ["COMSPEC"]}" /d /c .\\start.bat {arguments}'
        done = subprocess.run(line, cwd=folder, env=variables, input=b"\r\n", capture_output=True, timeout=120)
        return done.returncode, done.stdout.decode("oem")

    run.folder = folder
    return run


PYTHON = f'"{sys.executable}" %*'
UNSUITABLE = "exit /b 9009"
"""As the Microsoft Store's placeholder answers."""


def test_it_passes_over_a_python_that_does_not_suit_and_hands_on_the_arguments(start):
    status, said = start('run "my clip.json"', py=UNSUITABLE, python=UNSUITABLE, python3=PYTHON)
    assert (status, json.loads(said)) == (0, ["run", "my clip.json"])


def test_it_waits_for_a_key_after_an_error(start):
    status, said = start("fail", python=PYTHON)
    assert (status != 0, "stopped with an error" in said) == (True, True)
    assert not said.strip().endswith("problems.md.")  # What `pause` prints depends on the system's language.


def test_without_a_python_it_says_how_to_get_one(start):
    status, said = start(python=UNSUITABLE)
    assert (status, "from 3.11 to 3.14" in said, "winget install Python" in said) == (1, True, True)


def test_inside_a_zip_file_it_says_to_extract_that(start):
    shutil.rmtree(start.folder / "ui")
    status, said = start(python=PYTHON)
    assert (status, "Extract All" in said) == (1, True)
