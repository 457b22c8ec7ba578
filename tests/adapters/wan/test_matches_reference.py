"""With the `diffusers` recipe in float32, every mode gives the stock pipeline's result in every offload mode."""

import numpy as np
import pytest

from tests.support.checkpoints import reference_pipeline, run_reference
from tests.support.jobs import FIVE_B, I2V, T2V, error

MODES = {
    "5b text to image": (FIVE_B, {"frames": 1}, ()),
    "5b text to video": (FIVE_B, {"negative_prompt": "blurry"}, ()),
    "5b image to video": (FIVE_B, {}, ("image",)),
    "a14b text to image": (T2V, {"frames": 1}, ()),
    "a14b text to video": (T2V, {"guidance": 4, "guidance_2": 2.5}, ()),
    "a14b image to video": (I2V, {"frames": 29, "width": 48, "height": 32}, ("image",)),
    "a14b first and last frame": (I2V, {"frames": 33, "width": 48, "height": 32}, ("image", "last_image")),
}


@pytest.mark.parametrize("mode", MODES)
def test_latents_and_frames(shoehorn, ask, pictures, mode):
    model, fields, images = MODES[mode]
    request = ask(model, **fields, **{name: pictures[name] for name in images})
    reference = reference_pipeline(request["checkpoint"], with_image=bool(images))
    latents, frames = run_reference(reference, request), run_reference(reference, request, "np")[0] * 255
    assert frames.std() > 20

    for offload in ("auto", "none", "phase", "stream", "disk"):
        streams = offload in ("stream", "disk")
        budget = shoehorn.smallest_budget(request, "", offload=offload) if streams else None
        job = shoehorn.run(request, offload=offload, budget_gib=budget, quantization="none")
        assert job.latents.shape == latents.shape
        assert error(job.latents, latents) < 1e-4
        assert np.abs(job.frames - frames).max() < 0.6
        blocks = job.phase("denoise")["blocks"]
        assert (blocks["streamed"] > 0) == streams
        assert blocks["in_ram"] == (blocks["streamed"] if offload == "stream" else 0)


@pytest.mark.parametrize(("guidance", "guidance_2"), [(1, 1), (1, 3), (3, 1), (3, 0.5)])
def test_guidance_switches_as_in_reference(shoehorn, ask, guidance, guidance_2):
    request = ask(T2V, guidance=guidance, guidance_2=guidance_2)
    assert (
        error(shoehorn.run(request).latents, run_reference(reference_pipeline(request["checkpoint"]), request)) < 1e-4
    )


@pytest.mark.parametrize(
    "prompt", ["  a &amp;amp; red\n\tcat，猫 Ω", "the blue fox in snow, " * 120], ids=["odd", "long"]
)
def test_prompts_are_cleaned_and_cut_as_in_reference(shoehorn, ask, prompt):
    request = ask(prompt=prompt, frames=1)
    job = shoehorn.run(request)
    assert error(job.latents, run_reference(reference_pipeline(request["checkpoint"]), request)) < 1e-4
    assert any("reads only the first 512" in warning for warning in job.result["warnings"]) == (len(prompt) > 1000)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_types_stay_near_float32(shoehorn, ask, dtype):
    request = ask(frames=5, width=64, height=32, steps=2, guidance=1)
    assert 1e-5 < error(shoehorn.run(request, dtype=dtype).latents, shoehorn.run(request).latents) < 0.03
