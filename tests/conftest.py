import functools
import gc
import os
import sys

import pytest

# Set before any import reads them: no test may reach the hub, or the user's own downloads.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "SHOEHORN_NO_SETUP": "1"}
os.environ["HF_HUB_CACHE"] = os.path.join(os.path.dirname(__file__), "no-such-cache")
if sys.platform == "linux":  # As a job sets it. Here the references' imports would start the allocator first.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.support.checkpoints import build_checkpoint, random_picture
from tests.support.cosmos import build_cosmos
from tests.support.estimators import build_estimators
from tests.support.jobs import FIVE_B, I2V, SMALL, T2V, Recorder, Shoehorn
from tests.support.samples import sample_requests
from tests.support.transfer import build_transfer
from tests.support.yue2 import build_yue2


def pytest_collection_finish():
    gc.freeze()  # Every job collects garbage, and would go over the libraries' million objects each time.


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {model: build_checkpoint(root / model, model) for model in (FIVE_B, T2V, I2V)}


@pytest.fixture(scope="session")
def cosmos(tmp_path_factory):
    return build_cosmos(tmp_path_factory.mktemp("cosmos"))


@pytest.fixture(scope="session")
def yue2(tmp_path_factory):
    return build_yue2(tmp_path_factory.mktemp("yue2"))


@pytest.fixture(scope="session")
def transfer(tmp_path_factory):
    return build_transfer(tmp_path_factory.mktemp("transfer"))


@pytest.fixture(scope="session")
def estimators(tmp_path_factory):
    return build_estimators(tmp_path_factory.mktemp("estimators"))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    return {name: random_picture(root / f"{name}.png", seed=seed) for seed, name in enumerate(("image", "last_image"))}


@pytest.fixture(scope="session")
def samples(tmp_path_factory, checkpoints, cosmos, transfer, yue2, pictures):
    folder = tmp_path_factory.mktemp("samples")
    return sample_requests(folder, checkpoints[I2V], cosmos, transfer, yue2.folder, pictures["image"])


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, samples):
    """Each family's sample, run once on the CPU in its least memory."""
    app = Shoehorn(tmp_path_factory.mktemp("unbroken"))

    @functools.cache
    def run(family):
        job = app.run(samples[family], listener := Recorder(), offload="phase", tight_phase="*")
        job.previews = len(listener.previews)
        return job

    yield run
    app.runner.engine.close()


@pytest.fixture
def ask(checkpoints, pictures):
    """Makes a small request for a model's tiny checkpoint. A field set to None is left out."""

    def make(model=FIVE_B, **fields):
        request = SMALL | {"model": model, "checkpoint": str(checkpoints[model])}
        request |= {"image": pictures["image"]} if model == I2V else {}
        return {name: value for name, value in (request | fields).items() if value is not None}

    return make


@pytest.fixture
def shoehorn(tmp_path):
    app = Shoehorn(tmp_path)
    yield app
    app.runner.engine.close()
