from functools import partial

import pytest

from tests.support.transfer import moving_blocks, save_frames, transfer_request


@pytest.fixture
def ask(transfer, tmp_path):
    """For a folder of 14 frames, which makes two chunks."""
    return partial(transfer_request, transfer, video=save_frames(tmp_path / "源 frames", moving_blocks(14)))
