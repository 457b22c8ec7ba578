"""However the work is cut up, the autoencoder equals diffusers' whole, untiled run."""

import weakref

import pytest
import torch

from backends.adapters.components.wan_vae import open_vae
from backends.adapters.wan.variants import VARIANTS
from backends.engine.devices.device import open_device
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.plan import PhasePlan, Placement, Plan
from backends.engine.vae import codec
from backends.engine.vae.layers import Layers
from backends.errors import JobFailed
from tests.support.checkpoints import tiny_vae
from tests.support.jobs import FIVE_B, T2V, Recorder


def plan_with(**settings):
    phase = PhasePlan("vae", Placement(), settings, 0, 0, 1.0, "vae", False)
    return Plan("stream", "none", "float32", "CPU", 1 << 30, 1 << 30, (phase,))


@pytest.mark.parametrize("model", [T2V, FIVE_B])
@pytest.mark.parametrize(("band_bytes", "spill_bytes"), [(1 << 30, 0), (30_000, 50_000), (1, 1 << 30)])
def test_bands_and_spills_leave_no_seams(shoehorn, checkpoints, model, band_bytes, spill_bytes):
    reference, vae = (
        tiny_vae(model),
        open_vae(checkpoints[model] / "vae", None, model, VARIANTS[model].vae_name, needs_encoder=True),
    )
    mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))
    stride, generator = vae.config.space_stride, torch.Generator().manual_seed(0)
    frames = torch.rand(9, 5 * stride, 3 * stride, 3, generator=generator) * 2 - 1
    latents = torch.randn(len(mean), 3, 5, 3, generator=generator)

    plan = plan_with(band_bytes=band_bytes, spill_bytes=spill_bytes)
    with shoehorn.runner.engine.run(plan, Recorder()) as run, run.phase("vae") as phase:
        encoded = codec.encode(phase, vae.config, vae.weights, list(frames), len(frames))
        decoded = torch.stack(list(codec.decode(phase, vae.config, vae.weights, latents)))
    expected = (reference.encode(frames.permute(3, 0, 1, 2)[None]).latent_dist.mode()[0] - mean) / std
    torch.testing.assert_close(encoded, expected, atol=1e-4, rtol=1e-4)
    expected = reference.decode((latents * std + mean)[None]).sample[0].permute(1, 2, 3, 0)
    torch.testing.assert_close(decoded, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 30])
def test_every_frame_is_fetched_and_none_with_nan(count):
    device = open_device()
    frames = (torch.arange(count).view(-1, 1, 1, 1).expand(-1, 256, 256, 3) / 127.5 - 1).to(device.torch)
    assert [set(each.flat) for each in list(codec.to_pixels(frames, device))] == [{level} for level in range(count)]
    frames[-1, 1, 1, 1] = torch.nan
    with pytest.raises(JobFailed, match="The VAE gave NaN"):
        list(codec.to_pixels(frames, device))


@pytest.mark.parametrize(
    ("model", "strips", "spill_bytes"), [(T2V, 3, 0), (FIVE_B, 2, 50_000), (T2V, 5, 0), (FIVE_B, 5, 0)]
)
def test_strips_leave_no_seams(shoehorn, checkpoints, model, strips, spill_bytes):
    """Tall enough that the middle strips' margins reach no edge at any stage."""
    vae = open_vae(checkpoints[model] / "vae", None, model, VARIANTS[model].vae_name, needs_encoder=False)
    latents = torch.randn(vae.config.latent_channels, 2, 41, 1, generator=torch.Generator().manual_seed(0))

    def decoded(**settings):
        with shoehorn.runner.engine.run(plan_with(**settings), Recorder()) as run, run.phase("vae") as phase:
            return torch.stack(list(codec.decode(phase, vae.config, vae.weights, latents)))

    whole = decoded(band_bytes=1 << 30, spill_bytes=0)
    torch.testing.assert_close(
        decoded(band_bytes=1 << 30, spill_bytes=spill_bytes, strips=strips), whole, atol=2e-5, rtol=0
    )


def test_repeated_frames_are_skipped_without_changing_the_result(shoehorn, checkpoints, monkeypatch):
    vae = open_vae(checkpoints[T2V] / "vae", None, T2V, VARIANTS[T2V].vae_name, needs_encoder=True)
    first, blank, last = torch.rand(3, 16, 16, 3, generator=torch.Generator().manual_seed(0))
    frames, calls = [first, *[blank] * 39, last], []
    convolve = torch.nn.functional.conv2d
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda *args, **kwargs: calls.append(1) or convolve(*args, **kwargs)
    )
    plan = plan_with(band_bytes=1 << 30, spill_bytes=0)
    with shoehorn.runner.engine.run(plan, Recorder()) as run, run.phase("vae") as phase:
        skipping = codec.encode(phase, vae.config, vae.weights, frames, len(frames))
        fewer = len(calls)
        in_full = codec.encode(phase, vae.config, vae.weights, [frame.clone() for frame in frames], len(frames))
    assert torch.equal(skipping, in_full)
    assert fewer < 0.8 * (len(calls) - fewer)


def test_a_layer_remembers_frames_in_the_same_memory_and_leaves_its_inputs_alone():
    """Frames that come and go leave holes on the card, more with each frame."""
    weights = {"conv.weight": torch.ones(1, 1, 1, 3, 1), "conv.bias": torch.zeros(1)}
    forward = Layers(weights, Kernels(), "", {"band_bytes": 1 << 20, "spill_bytes": 0}, is_clip=True).causal("conv")
    frames = [torch.full((2, 2, 1), float(level)) for level in (1, 2, 3, 4, 5)]
    assert [float(forward(frame).mean()) for frame in frames] == [1, 3, 6, 9, 12]
    assert [float(frame.mean()) for frame in frames] == [1, 2, 3, 4, 5]
    last = weakref.ref(frames[-1])
    frames.clear()
    assert last() is None
