"""In float32, one control gives the stock pipeline's video, and several give a plain loop's over its modules."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers import UniPCMultistepScheduler
from PIL import Image

from backends.engine import video_attention
from tests.support import files
from tests.support.jobs import error
from tests.support.transfer import moving_blocks, reference_controlnet, reference_transfer, save_frames


@pytest.mark.parametrize(
    ("name", "frames", "overlap", "guidance", "offload"),
    [("edge", 20, 1, 3, "none"), ("vis", 15, 5, 1, "disk"), ("depth", 12, 0, 2, "stream"), ("seg", 10, 2, 3, "phase")],
)
def test_one_supplied_control(shoehorn, ask, transfer, tmp_path, name, frames, overlap, guidance, offload):
    control = moving_blocks(frames, (72, 48) if name == "seg" else (48, 32), seed=1)
    path = save_frames(tmp_path / "control", control)
    request = ask(
        video=path,
        recipe="diffusers",
        controls={name: {"video": path, "weight": 0.8}},
        overlap=overlap,
        guidance=guidance,
    )
    job = shoehorn.run(
        request, offload=offload, quantization="none", tight_phase="denoise" if offload in ("disk", "stream") else None
    )

    def reference(output_type):
        return reference_transfer(transfer, name)(
            [Image.fromarray(frame) for frame in control],
            0.8,
            request["prompt"],
            height=32,
            width=48,
            num_frames_per_chunk=9,
            num_inference_steps=2,
            guidance_scale=guidance,
            num_ar_conditional_frames=overlap,
            output_type=output_type,
            generator=torch.Generator("cpu").manual_seed(request["seed"]),
        ).frames

    expected = reference("np")[0] * 255
    assert job.frames.shape == expected.shape == (frames, 32, 48, 3)
    assert expected.std() > 10
    assert np.abs(job.frames - expected).mean() < 0.6  # Stock truncates to 8 bits, and we round.
    assert error(job.latents, reference("latent")) < 1e-4


@torch.no_grad()
def test_nvidias_one_picture_request(shoehorn, transfer, tmp_path):
    source = moving_blocks(3)
    request = {"name": "image_to_image", "prompt": "a coast", "video_path": save_frames(tmp_path / "source", source)}
    request |= {"max_frames": 1, "num_video_frames_per_chunk": 1, "seed": 1, "edge": {}}
    stock = reference_transfer(transfer)
    for name, weight in stock.transformer.named_parameters():
        if name.endswith(("to_q.weight", "to_k.weight")):
            weight *= 1e-3  # So small that their norms' epsilon shows.
    request["files"] = {"transformer": files.save(tmp_path / "small.safetensors", stock.transformer.state_dict())}
    job = shoehorn.run(request | {"checkpoint": str(transfer), "width": 48, "num_steps": 1, "guidance": 0})
    assert job.result["outputs"][:2] == ["image.png", "control_edge"]

    # The stock pipeline raises a chunk to five frames, so its networks take the one step themselves.
    as_trained(stock.transformer, stock.controlnet)
    edges = torch.from_numpy(np.array(Image.open(job.out / "control_edge/00000.png"))).permute(2, 0, 1)
    hint = stock.vae.encode(edges[None, :, None] / 127.5 - 1).latent_dist.mode()
    hint = (hint - stock.latents_mean) / stock.latents_std
    noise = torch.randn(hint.shape, generator=torch.Generator().manual_seed(1))
    shared = {"timestep": torch.tensor([0.999]), "condition_mask": torch.zeros(1, 1, 1, 4, 6)}
    shared["encoder_hidden_states"] = stock.encode_prompt("a coast")[0], torch.zeros(1, 4, 16)
    shared["padding_mask"] = torch.zeros(1, 1, 32, 48)
    residuals = stock.controlnet(hint, noise, **shared)[0]
    velocity = stock.transformer(noise, block_controlnet_hidden_states=residuals, **shared)[0]
    assert error(job.latents, noise - 5 * 0.999 / (1 + 4 * 0.999) * velocity) < 1e-4


def as_trained(*nets, attends_to_image=True):
    for net in nets:
        for name, module in net.named_modules():
            if name.endswith(("norm_q", "norm_k")):
                module.eps = 1e-6
            if name.endswith("v_img") and not attends_to_image:
                module.weight.zero_()


def reference(reference, request, controls, masks, styles):
    """NVIDIA's recipe: mirrored padding, the posterior's mean, one time for all frames, and its norms' epsilon.

    `styles` are each branch's, or None for the multi-control network, which has no attention to an image.
    """
    nets = {name: reference_controlnet(request["folder"], name) for name in controls}
    texts = reference.encode_prompt(request["prompt"], request["negative_prompt"])
    as_trained(reference.transformer, *nets.values(), attends_to_image=styles is not None)
    generator, video, given = torch.Generator().manual_seed(request["seed"]), [], torch.zeros(1, 16, 3, 4, 6)

    def encode(pixels):
        return (reference.vae.encode(pixels).latent_dist.mode() - reference.latents_mean) / reference.latents_std

    for picks in ([*range(9)], [8, 9, 10, 11, 12, 13, 13, 12, 11]):
        hints = {
            name: encode(torch.from_numpy(frames[picks]).permute(3, 0, 1, 2)[None] / 127.5 - 1)
            for name, frames in controls.items()
        }
        weights = {name: torch.full((1, 18, 1), request["controls"][name]["weight"]) for name in controls}
        for name, frames in masks.items():
            mask = torch.from_numpy(frames[picks])[None, None] / 255
            parts = (
                F.interpolate(part, (count, 2, 3), mode="trilinear")
                for part, count in ((mask[:, :, :1], 1), (mask[:, :, 1:], 2))
            )
            weights[name] = weights[name] * torch.cat(list(parts), dim=2).view(1, -1, 1)
        total = sum(weights.values()).clamp_min(1) if masks else 1
        is_given = torch.zeros(1, 1, 3, 4, 6)
        is_given[:, :, 0] = bool(video)
        scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5)
        scheduler.set_timesteps(sigmas=np.linspace(0.999, 0, request["steps"] + 1)[:-1])
        latents = noise = torch.randn(given.shape, generator=generator)
        for timestep in scheduler.timesteps:
            x, velocities = torch.lerp(latents, given, is_given), []
            for text, style in zip(texts, styles or [torch.zeros(1, 4, 16)] * 2, strict=True):
                shared = {"timestep": timestep[None] / 1000, "encoder_hidden_states": (text, style)}
                shared |= {"condition_mask": is_given, "padding_mask": torch.zeros(1, 1, 32, 48)}
                each = [
                    nets[name](hints[name], x, conditioning_scale=weights[name] / total, **shared)[0] for name in nets
                ]
                residuals = [sum(block) for block in zip(*each, strict=True)]
                velocities.append(
                    torch.lerp(
                        reference.transformer(x, block_controlnet_hidden_states=residuals, **shared)[0],
                        noise - given,
                        is_given,
                    )
                )
            latents = scheduler.step(velocities[0] + 3 * (velocities[0] - velocities[1]), timestep, latents).prev_sample
        pixels = reference.vae.decode(latents * reference.latents_std + reference.latents_mean).sample
        given = encode(pixels[:, :, -1:]).expand_as(given)
        video += list(pixels[0].permute(1, 2, 3, 0)[bool(video) :])
    return (torch.stack(video[:14]).numpy() + 1) * 127.5


@pytest.mark.parametrize("case", ["four controls", "masks and a style image"])
@torch.no_grad()
def test_several_controls(shoehorn, ask, transfer, estimators, pictures, tmp_path, case):
    weights = {"edge": 0.9, "depth": 0.7, "seg": 0.4} | ({"vis": 0.2} if case == "four controls" else {})
    controls = {name: moving_blocks(14, seed=seed) for seed, name in enumerate(weights)}
    asked = {name: {"weight": weights[name], "video": save_frames(tmp_path / name, controls[name])} for name in weights}
    request, masks, styles = ask(controls=asked, negative_prompt="flat", steps=3), {}, None
    if case != "four controls":
        masks = {
            "edge": (moving_blocks(14, seed=7)[..., 0] > 100) * np.uint8(255),
            "seg": moving_blocks(1, seed=8)[..., 0].repeat(14, 0),
        }
        asked["edge"]["mask"], asked["seg"]["mask"] = (
            save_frames(tmp_path / "mask", masks["edge"]),
            str(tmp_path / "still.png"),
        )
        Image.fromarray(masks["seg"][0]).save(asked["seg"]["mask"])
        request |= {"style_image": pictures["image"], "estimators": estimators}
        picture = np.array(Image.open(pictures["image"]).resize((48, 32), Image.Resampling.LANCZOS))
        inputs = transformers.Siglip2ImageProcessorPil(max_num_patches=4)(picture, return_tensors="pt")
        grey = transformers.Siglip2ImageProcessorPil(max_num_patches=4, do_rescale=False, image_mean=128.0)(
            np.full_like(picture, 128), return_tensors="pt"
        )
        encoder = transformers.Siglip2VisionModel.from_pretrained(estimators["style"])
        styles = [encoder(**each).last_hidden_state for each in (inputs, grey)]
    job = shoehorn.run(request, offload="disk", quantization="none", tight_phase="denoise")
    expected = reference(reference_transfer(transfer), request | {"folder": transfer}, controls, masks, styles)
    assert np.abs(job.frames - expected).max() < 0.6


def test_quantized_blocks_are_named_and_stay_close(shoehorn, ask):
    job = shoehorn.run(ask(), quantization="int8")
    assert 1e-4 < error(job.latents, shoehorn.run(ask()).latents) < 0.1
    assert job.result["lossy"] == ["transformer weights in int8", "edge weights in int8"]


def test_draft_with_every_block_kept_gives_the_dense_result(shoehorn, ask, tmp_path, monkeypatch):
    """Random weights fail the check, so only the order of the tokens differs, with masks and given frames in it."""
    monkeypatch.setenv("SHOEHORN_DRAFT_BLOCK", "4")
    monkeypatch.setattr(video_attention, "ERROR_BOUND", 0.0)
    mask = save_frames(tmp_path / "mask", moving_blocks(14, seed=7))
    request = ask(width=96, height=64, controls={"edge": {"mask": mask}}, steps=1)
    dense = shoehorn.run(request)
    draft = shoehorn.run(request | {"speed": "draft"})
    assert error(draft.latents, dense.latents) < 1e-4
    monkeypatch.setenv("SHOEHORN_DRAFT_SHARE", "0.25")
    assert 1e-4 < error(shoehorn.run(request | {"speed": "draft"}).latents, dense.latents) < 0.5
