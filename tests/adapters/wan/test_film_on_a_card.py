"""A film's steps on the stand-in for a card, which refuses a tensor that is on the wrong device."""

from backends.engine.kernels.attention import sdpa
from backends.store.timings import Timings
from benchmarks.finishing.weights import random_networks
from tests.support.arc import Arc
from tests.support.jobs import I2V, Shoehorn


def test_a_finished_film_and_its_refinement_run_in_bfloat16(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(Timings, "wants_calibration", lambda *_: False)
    monkeypatch.setattr("backends.engine.runtime.fastest_backend", lambda *_: sdpa.SLICED)
    finish = {"fps": 32, "height": 48, **random_networks(tmp_path / "networks", is_tiny=True)}
    film = ask(I2V, recipe="svi", steps=2, svi_loras=False, width=32, height=32, shots=[{}, {}])
    with Arc().installed():
        app = Shoehorn(tmp_path, None)
        job = app.run(film | {"finish": finish}, dtype="bfloat16", offload="stream")
        refined = app.run(film | {"video": str(job.out / "frames"), "strength": 0.3}, dtype="bfloat16")
        app.runner.engine.close()
    assert "Arc" in job.result["plan"]["device"]
    assert job.frames.shape == (26, 48, 48, 3)
    assert refined.frames.shape == (13, 32, 32, 3)
