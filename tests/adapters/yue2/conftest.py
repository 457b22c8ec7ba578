from functools import partial

import pytest

from backends.adapters import parse_request
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.jobs.planning import plan_task, prepare
from backends.store.home import Home
from tests.support.yue2 import song_request


@pytest.fixture
def ask(yue2):
    return partial(song_request, yue2.folder)


@pytest.fixture
def full_size(tmp_path):
    def plan(fields, **memory):
        options = MemoryOptions(preset="8gb", **memory)
        request = parse_request({"style": "folk", "lyrics": "la la " * 300} | fields, tmp_path)
        return plan_task(prepare(request, options, Home(tmp_path)), options, nominal_machine(options))

    return plan
