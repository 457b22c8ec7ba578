import pytest

from tests.support.cosmos import COSMOS, build_edge
from tests.support.jobs import SMALL


@pytest.fixture(scope="session")
def edge(tmp_path_factory):
    return str(build_edge(tmp_path_factory.mktemp("edge")))


@pytest.fixture
def ask(cosmos):
    """80x48 is an odd number of latent rows and columns, so the patches are padded."""

    def make(**fields):
        request = SMALL | {"model": COSMOS, "checkpoint": str(cosmos), "width": 80, "height": 48, "guardrail": False}
        return {name: value for name, value in (request | fields).items() if value is not None}

    return make
