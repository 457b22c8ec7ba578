import pytest

from backends.store.home import Home
from tests.release.archive import Frozen
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main


@pytest.fixture(scope="session")
def frozen(tmp_path_factory):
    """Tests share it, so each changes only a part of its own."""
    return Frozen(tmp_path_factory.mktemp("frozen"))


@pytest.fixture
def home(frozen):
    return Home(frozen.root / "home")


@pytest.fixture
def command(home, capsys):
    """Runs a command line in the release's home, and returns its status, output and messages."""

    def run(*words):
        status = main(parse_arguments([*map(str, words), "--home", str(home.root), "--device", "cpu"]))
        return status, *capsys.readouterr()

    return run
