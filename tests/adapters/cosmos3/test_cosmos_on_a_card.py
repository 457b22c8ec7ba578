"""Controls, actions and Edge on the stand-in for an Arc, which refuses a tensor that is on the wrong device."""

import pytest

from backends.adapters.cosmos3 import sizes
from backends.engine.kernels.attention import sdpa
from backends.store.timings import Timings
from tests.support.arc import Arc
from tests.support.cosmos import EDGE
from tests.support.jobs import Shoehorn, error
from tests.support.transfer import moving_blocks, save_frames

MODES = {
    "controls": {"controls": {"edge": {}, "vis": {}}, "chunk_frames": 5, "frames": 6, "control_guidance": 2},
    "actions": {"actions": {"camera_path": "left", "resolution": 256}, "frames": 5},
}


@pytest.mark.parametrize("mode", MODES)
def test_bfloat16_on_a_card_stays_close_to_the_cpu(shoehorn, ask, edge, tmp_path, monkeypatch, mode):
    monkeypatch.setitem(sizes.SIZES, "256", ((80, 48), (80, 64), (64, 64)))
    monkeypatch.setattr(Timings, "wants_calibration", lambda *_: False)
    video = save_frames(tmp_path / "source", moving_blocks(6))
    usual = {"model": EDGE, "checkpoint": edge, "recipe": "official", "video": video, "prompt": "a", "steps": 1}
    request = ask(**usual | {"guidance": 1, "width": 48, "height": 32} | MODES[mode])
    expected = shoehorn.run(request).latents
    monkeypatch.setattr("backends.engine.runtime.fastest_backend", lambda *_: sdpa.SLICED)
    with Arc().installed():
        app = Shoehorn(tmp_path / "arc", None)
        job = app.run(request, dtype="bfloat16")
        app.runner.engine.close()
    assert 1e-4 < error(job.latents, expected) < 0.05
