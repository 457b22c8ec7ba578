"""Cosmos 3, Transfer and YuE2 on encoded weights, against the stock modules on the values that those stand for."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from PIL import Image

from backends.adapters.yue2.take import load_take
from tests.support import files, ggml
from tests.support.cosmos import reference_cosmos, run_reference_cosmos
from tests.support.jobs import error
from tests.support.samples import transformer_tensors
from tests.support.transfer import moving_blocks, reference_transfer, save_frames
from tests.support.yue2 import FIRST_CODE

OFFLOADS = ("none", "phase", "stream", "disk")


def unrotated_quanto(weight):
    parts, values = files.encode_quanto(weight)
    return parts | {"comfy_quant": files.json_tensor({"format": "int8_tensorwise", "convrot": False})}, values


def in_8_bits(tensors, folder):
    """ConvRot, block FP8 and quanto, a layer each in turn."""
    encoders = partial(files.encode_convrot, group=16), partial(files.encode_block_fp8, block=16), unrotated_quanto
    stored, values = files.encoded(tensors, *encoders, multiple=16)
    assert {torch.int8, torch.float8_e4m3fn} <= {tensor.dtype for tensor in stored.values()}
    return files.save(folder / "a.safetensors", stored), values


def in_iq4(tensors, folder):
    """IQ4_NL alone, since a block of IQ4_XS is wider than these models."""
    generator = torch.Generator().manual_seed(0)
    packed = {
        name: (ggml.random_blocks("IQ4_NL", tensor.shape, generator), "IQ4_NL")
        for name, tensor in tensors.items()
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0 and ("layers." in name or "blocks." in name)
    }
    assert packed
    path = ggml.write_gguf(folder / "a.gguf", {name: each.numpy() for name, each in tensors.items()} | packed, None)
    return str(path), ggml.read_with_gguf(path)


@pytest.fixture(params=[in_8_bits, in_iq4])
def encode(request, tmp_path):
    """Gives the job's request an encoded transformer. Returns its values."""

    def encode(asked):
        path, values = request.param(transformer_tensors(asked), tmp_path)
        asked["files"] = {"transformer": path}
        return values

    return encode


def in_every_offload_mode(shoehorn, request):
    for offload in OFFLOADS:
        tight_phase = "*" if offload in ("stream", "disk") else None
        yield shoehorn.run(request, offload=offload, quantization="none", tight_phase=tight_phase)


def test_cosmos_3(shoehorn, samples, encode):
    request = samples["cosmos"] | {"steps": 1, "frames": 1, "guidance": 1, "sound": False}
    del request["image"]
    stock = reference_cosmos(request["checkpoint"])
    stock.transformer.load_state_dict(encode(request))
    expected = run_reference_cosmos(stock, request).video
    assert max(error(job.latents, expected) for job in in_every_offload_mode(shoehorn, request)) < 1e-4


def test_transfer(shoehorn, samples, transfer, encode, tmp_path):
    control = moving_blocks(5, (32, 16))
    video = save_frames(tmp_path / "control", control)
    request = samples["transfer"] | {"video": video, "controls": {"edge": {"video": video}}, "recipe": "diffusers"}
    request |= {"steps": 1, "guidance": 1}
    stock = reference_transfer(transfer)
    stock.transformer.load_state_dict(encode(request))
    sizes = {"height": 16, "width": 32, "num_frames_per_chunk": 5, "num_inference_steps": 1, "guidance_scale": 1}
    generator = torch.Generator().manual_seed(request["seed"])
    pictures = [Image.fromarray(frame) for frame in control]
    expected = stock(pictures, 1.0, request["prompt"], **sizes, generator=generator, output_type="latent").frames
    assert max(error(job.latents, expected) for job in in_every_offload_mode(shoehorn, request)) < 1e-4


def stock_yue2(yue2, values):
    stock = copy.deepcopy(replace(yue2, vae=None))
    acoustic = {
        name.removeprefix("model.layers.").replace("nar_", "").replace("pre_mlp", "post_attention"): tensor
        for name, tensor in values.items()
        if ".nar_" in name
    }
    stock.acoustic.layers.load_state_dict(acoustic)
    for module in (stock.tokens, stock.ends):
        module.load_state_dict({name: values[name] for name in module.state_dict()})
    return stock


def test_yue2(shoehorn, samples, yue2, encode):
    greedy = {"temperature": 0, "repetition_penalty": 1, "min_tokens": 3, "max_tokens": 3}
    request = samples["song"] | {"cot": "off", "cfg_scale": 1, "semantic_sampling": greedy, "config": {"ode_steps": 1}}
    stock = stock_yue2(yue2, encode(request))
    prefix = shoehorn.plan(request).task.prompts.positive([])
    codes = []
    for _ in range(3):
        codes.append(FIRST_CODE + int(stock.logits(prefix + codes)[FIRST_CODE : FIRST_CODE + 32768].argmax()))
    noise = torch.randn(3, 64, generator=torch.Generator().manual_seed(request["seed"]))
    expected = stock.solve(prefix, codes, noise, steps=1)
    for job in in_every_offload_mode(shoehorn, request):
        assert list(load_take(job.out).codes.ids) == codes
        assert error(job.latents, expected) < 1e-4
