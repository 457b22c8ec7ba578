"""The ways to work on a song, on the stand-in for an Arc, which refuses a tensor on the wrong device."""

import soundfile
import torch

from backends.adapters.yue2.sheetsage import recording
from backends.engine.kernels.attention import sdpa
from backends.jobs.demo.transcriber import write_transcriber
from backends.store.timings import Timings
from tests.support import files
from tests.support.arc import Arc
from tests.support.jobs import Shoehorn
from tests.support.sheetsage import chirp


def test_a_cover_with_a_lora_is_redone(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(Timings, "wants_calibration", lambda *_: False)
    monkeypatch.setattr("backends.engine.runtime.fastest_backend", lambda *_: sdpa.SLICED)
    monkeypatch.setattr(recording, "WINDOW_SECONDS", 4)  # Whole windows take seconds here, and show no more.
    soundfile.write(tmp_path / "song.wav", chirp(3), 24_000)
    shapes = {
        "mlp.up_proj.lora_A": (2, 64), "mlp.up_proj.lora_B": (128, 2),
        "nar_mlp.up_proj.lora_A": (2, 64), "nar_mlp.up_proj.lora_B": (128, 2),
        "self_attn.o_proj.lokr_w1": (2, 2), "self_attn.o_proj.lokr_w2": (32, 64),
    }  # fmt: skip
    lora = {f"model.layers.0.{name}": torch.full(shape, 0.01) for name, shape in shapes.items()}
    request = ask(
        loras=[{"path": files.save(tmp_path / "lora.safetensors", lora)}], semantic_sampling={"max_tokens": 8}
    )
    transcriber = str(write_transcriber(tmp_path / "sheetsage.safetensors"))
    with Arc().installed() as card:
        app = Shoehorn(tmp_path, None)
        cover = app.run(request | {"cover": "song.wav", "files": {"transcriber": transcriber}}, dtype="bfloat16")
        redo = app.run(request | {"continue_from": str(cover.out), "keep_seconds": 0.2, "seed": 4}, dtype="bfloat16")
        app.runner.engine.close()
    assert "Arc" in redo.result["plan"]["device"]
    assert torch.equal(redo.latents[:5], cover.latents[:5])
    assert not torch.equal(redo.latents[5:], cover.latents[5:])
    assert card.reserved_bytes == 0
