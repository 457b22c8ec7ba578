"""A film's steps on the stand-in for a card, which refuses a tensor that is on the wrong device."""

from backends.engine.kernels.attention import sdpa
from backends.engine.planning.demand import RING_SLABS, SLAB_BYTES
from backends.store.timings import Timings
from benchmarks.finishing.weights import random_networks
from tests.support.arc import Arc
from tests.support.jobs import I2V, Recorder, Shoehorn


def test_a_finished_film_and_its_refinement_run_in_bfloat16_and_finishing_frees_the_ring(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(Timings, "wants_calibration", lambda *_: False)
    monkeypatch.setattr("backends.engine.runtime.fastest_backend", lambda *_: sdpa.SLICED)
    finish = {"fps": 32, "height": 48, **random_networks(tmp_path / "networks", is_tiny=True)}
    film = ask(I2V, recipe="svi", steps=2, svi_loras=False, width=32, height=32, shots=[{}, {}])
    with Arc().installed():
        app = Shoehorn(tmp_path, None)
        pinned = {}
        listener = Recorder(lambda progress: pinned.update({progress.phase: app.runner.engine.uploader.pinned_bytes}))
        job = app.run(film | {"finish": finish}, listener, dtype="bfloat16", offload="stream")
        assert pinned["upscale"] == SLAB_BYTES < RING_SLABS * SLAB_BYTES <= pinned["shot 2/decode"]
        pinned.clear()
        refined = app.run(film | {"video": str(job.out / "frames"), "strength": 0.3}, listener, dtype="bfloat16")
        assert next(iter(pinned.values())) >= RING_SLABS * SLAB_BYTES
        app.runner.engine.close()
    assert "Arc" in job.result["plan"]["device"]
    assert job.frames.shape == (26, 48, 48, 3)
    assert refined.frames.shape == (13, 32, 32, 3)
