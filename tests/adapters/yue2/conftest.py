from functools import partial

import pytest

from tests.support.yue2 import song_request


@pytest.fixture
def ask(yue2):
    return partial(song_request, yue2.folder)
