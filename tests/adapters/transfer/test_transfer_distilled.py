"""NVIDIA's distilled edge model: its file, its sampler in NVIDIA's own terms, and what it refuses."""

import copy
import io
import math
import os
import pickle
import shutil
import zipfile
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import CosmosControlNetModel, CosmosTransformer3DModel

from backends.adapters.components import guardrail
from backends.adapters.transfer import nvidia_files
from backends.adapters.transfer.config import TransformerConfig
from backends.engine.weights.reader import open_torch_weights
from backends.errors import BadInput, Cancelled
from backends.store.catalogue import Catalogue
from tests.support import files
from tests.support.checkpoints import scramble
from tests.support.fuzz import check_read_or_refused, damaged_bytes
from tests.support.jobs import Recorder, error
from tests.support.transfer import SIZES, TRANSFER, moving_blocks, reference_transfer, save_frames

ANGLES = [math.pi / 2, math.atan(15), math.atan(5), math.atan(5 / 3)]
IN_BLOCKS = {
    "mlp.layer1": "ff.net.0.proj", "mlp.layer2": "ff.net.2", "before_proj": "before_proj", "after_proj": "after_proj",
    **{f"adaln_modulation_{part}.{layer}": f"norm{number}.linear_{layer}"
       for number, part in enumerate(("self_attn", "cross_attn", "mlp"), 1) for layer in (1, 2)},
    **{f"{part}.{theirs}": f"attn{number}.{ours}"
       for number, part in enumerate(("self_attn", "cross_attn"), 1)
       for theirs, ours in (("q_proj", "to_q"), ("k_proj", "to_k"), ("v_proj", "to_v"), ("output_proj", "to_out.0"),
                             ("q_norm", "norm_q"), ("k_norm", "norm_k"))},
}  # fmt: skip


@pytest.fixture(scope="module")
def student(transfer, tmp_path_factory):
    """Stock models with no style image, and one file of theirs in NVIDIA's layout, beside a general folder."""
    sizes = SIZES | {"img_context_dim_in": None}
    main = scramble(CosmosTransformer3DModel(17, num_layers=4, controlnet_block_every_n=2, **sizes), 20)
    control = scramble(CosmosControlNetModel(n_controlnet_blocks=2, model_channels=32, **sizes), 21)
    control.time_embed, control.patch_embed_base = main.time_embed, main.patch_embed
    control.crossattn_proj = main.crossattn_proj
    for name, module in (*main.named_modules(), *control.named_modules()):
        if name.endswith(("norm_q", "norm_k")):
            module.eps = 1e-6  # As NVIDIA trained them.
    layers = {
        "x_embedder.proj.1": main.patch_embed.proj, "control_embedder.proj.1": control.patch_embed.proj,
        "t_embedder.1": main.time_embed.t_embedder, "t_embedding_norm": main.time_embed.norm,
        "final_layer.adaln_modulation.1": main.norm_out.linear_1, "final_layer.linear": main.proj_out,
        "final_layer.adaln_modulation.2": main.norm_out.linear_2, "crossattn_proj": main.crossattn_proj,
    }  # fmt: skip
    for prefix, blocks in (("blocks", main.transformer_blocks), ("control_blocks", control.control_blocks)):
        for index, modules in enumerate(dict(block.named_modules()) for block in blocks):
            layers |= {
                f"{prefix}.{index}.{theirs}": modules[ours] for theirs, ours in IN_BLOCKS.items() if ours in modules
            }
    state = {"net.accum_iteration": torch.tensor(7), "net.pos_embedder.seq": torch.arange(9.0)}
    state["net.t_embedding_norm._extra_state"] = io.BytesIO(b"an engine's own")
    state["net.blocks.0.self_attn.q_norm._extra_state"] = torch.empty(0, dtype=torch.uint8)
    for prefix, layer in layers.items():
        state |= layer.bfloat16().state_dict(prefix=f"net.{prefix}.")
    root = tmp_path_factory.mktemp("distilled")
    shutil.copytree(transfer, root / "general")
    for shard in root.glob("general/transformer/*.safetensors"):
        shard.unlink()
    (file := root / nvidia_files.DISTILLED_FOLDER / nvidia_files.DISTILLED_NAME).parent.mkdir(parents=True)
    torch.save(state, file)
    return SimpleNamespace(main=main.float(), control=control.float(), file=file, general=root / "general", state=state)


@pytest.fixture
def ask(ask, student):
    return partial(ask, recipe="distilled", checkpoint=str(student.general), steps=None)


def sampled(student, text, hint, given, noise, angles, weight):
    """TrigFlow, scaled for a rectified-flow network, in float64."""
    is_given = torch.zeros(1, 1, *noise.shape[2:])
    is_given[:, :, 0] = given is not None
    given, x = torch.zeros_like(noise) if given is None else given, noise.double()

    def scalings(angle):
        return 1 / (math.cos(angle) + math.sin(angle)), math.sin(angle) / (math.cos(angle) + math.sin(angle))

    for angle, next_angle in zip(angles, [*angles[1:], 0], strict=True):
        c_in, c_noise = scalings(angle)
        times = torch.where(is_given[..., :1, :1].bool(), scalings(math.atan(1e-4))[1], c_noise).bfloat16().float()
        inputs = torch.lerp((x * c_in).float(), given, is_given)
        shared = {"timestep": times, "encoder_hidden_states": text, "condition_mask": is_given}
        shared["padding_mask"] = torch.zeros(1, 1, 32, 48)
        residuals = student.control(hint, inputs, conditioning_scale=weight, **shared)[0]
        output = student.main(inputs, block_controlnet_hidden_states=residuals, **shared)[0]
        clean = torch.where(is_given.bool(), given, c_in * x - c_noise * output)
        x = math.cos(next_angle) * clean + math.sin(next_angle) * noise
    return x.float()


@pytest.mark.parametrize(
    ("steps", "angles", "offload"),
    [
        (None, ANGLES, "disk"),
        (2, ANGLES[:2], "none"),
        (5, [math.atan2(5 * n, 5 - n) for n in range(5, 0, -1)], "phase"),
    ],
)
@torch.no_grad()
def test_two_chunks_follow_nvidias_equations(shoehorn, ask, student, transfer, tmp_path, steps, angles, offload):
    control = moving_blocks(17, seed=1)
    control[8:] *= steps != 2  # A black chunk is not encoded: the controlnet gets zeros.
    path = save_frames(tmp_path / "control", control)
    request = ask(video=path, controls={"edge": {"video": path, "weight": 0.8}}, steps=steps)
    job = shoehorn.run(
        request, offload=offload, quantization="none", tight_phase="denoise" if offload == "disk" else None
    )
    reference, generator = reference_transfer(transfer), torch.Generator().manual_seed(request["seed"])
    text, given, chunks = reference.encode_prompt(request["prompt"], do_classifier_free_guidance=False)[0], None, []

    def encode(pixels):
        return (reference.vae.encode(pixels).latent_dist.mode() - reference.latents_mean) / reference.latents_std

    for frames in (control[:9], control[8:]):
        hint = encode(torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1) * int(frames.any())
        latents = sampled(student, text, hint, given, torch.randn(hint.shape, generator=generator), angles, 0.8)
        chunks.append(latents[:, :, bool(chunks) :])
        given = encode(reference.vae.decode(latents * reference.latents_std + reference.latents_mean).sample[:, :, -1:])
    assert error(job.latents, torch.cat(chunks, dim=2)) < 5e-6
    assert job.result["passes"] == {"run": 2 * len(angles), "skipped": 0}
    notices = " ".join(job.result["warnings"])
    assert ("joins may show" in notices, "trained for 4 steps" in notices) == (True, bool(steps))


def test_a_stopped_job_goes_on_to_the_same_video(shoehorn, ask, tmp_path):
    def interrupt(progress):
        if progress.detail.startswith("step 3 of 4, part 2"):
            raise Cancelled

    with pytest.raises(Cancelled):
        shoehorn.run(ask(), Recorder(interrupt), out=tmp_path / "stopped")
    resumed = shoehorn.run(ask(), out=tmp_path / "stopped")
    assert "Chunk 2: Resumed after step 2 of 4." in resumed.result["warnings"]
    unbroken = shoehorn.run(resumed.result["request"])
    assert resumed.latents.equal(unbroken.latents)
    assert np.array_equal(resumed.frames, unbroken.frames)


def test_the_published_file_replaces_the_transformer_and_the_controlnet(shoehorn, ask):
    task = shoehorn.plan(ask(checkpoint=None, chunk_frames=None)).task
    general, file, *checkers = task.downloads
    assert checkers == list(guardrail.DOWNLOADS)
    assert "transformer/*.safetensors" not in general.patterns
    assert file.name == "distilled/general/edge/41f07f13-f2e4-4e34-ba4c-86f595acbc20_ema_bf16.pt"
    assert file in Catalogue(shoehorn.home, "auto").entry(TRANSFER).downloads
    [denoise] = [demand for demand in task.demands("none", "bfloat16") if demand.name == "denoise"]
    assert (denoise.setups[0].sweeps, len(task.token_ids)) == (4, 1)
    assert shoehorn.plan(ask(steps=20, speed="fastest")).task.passes.total == 20
    main, control = (part.weights for part in nvidia_files.open_nets(None, TransformerConfig(), is_distilled=True))
    own = [weight for name, weight in control.items() if name.startswith(("control_blocks.", "patch_embed."))]
    nbytes = sum(weight.data.file_bytes for weight in (*main.values(), *own))
    assert nbytes == pytest.approx(file.nbytes, rel=2e-4)


def test_nvidias_file_for_one_control_replaces_both_nets(shoehorn, ask, transfer, tmp_path):
    """Unlike the diffusers edition, each such file has the image attention that was tuned for its control."""
    shared = ("time_embed", "crossattn_proj", "img_context_proj")
    pipeline = reference_transfer(transfer, "depth")
    main = pipeline.transformer
    control = pipeline.controlnet
    for name in shared:
        setattr(control, name, copy.deepcopy(getattr(main, name)))
    control.patch_embed_base = copy.deepcopy(main.patch_embed)
    control.save_pretrained(tmp_path / "net")
    state = {
        f"net.{nvidia_files.stored_name(name, net is control)}": tensor
        for net in (main, control)
        for name, tensor in net.state_dict().items()
    }
    assert "net.blocks.0.cross_attn.q_img_norm.weight" in state
    torch.save(state, tmp_path / "depth_ema_bf16.pt")
    request = ask(recipe="official", checkpoint=str(transfer), steps=1, max_frames=5, chunk_frames=5)
    depth = {"video": request["video"]}
    from_folders = shoehorn.run(request | {"controls": {"depth": depth | {"checkpoint": str(tmp_path / "net")}}})
    request["files"] = {"transformer": "depth_ema_bf16.pt"}
    assert shoehorn.run(request | {"controls": {"depth": depth}}).latents.equal(from_folders.latents)
    for path in ("depth_ema_bf16.pt", files.save(tmp_path / "converted.safetensors", state)):
        with pytest.raises(BadInput, match="made for one control"):
            shoehorn.plan(request | {"files": {"transformer": path}, "controls": {"depth": depth, "edge": {}}})
    assert shoehorn.plan(request | {"files": {"transformer": path}, "controls": {"depth": depth}}).plan.fits


def test_nvidias_request_may_hold_what_nvidia_ignores(shoehorn, ask, student):
    fields = {"video_path": ask()["video"], "recipe": "Distilled", "checkpoint": str(student.general), "prompt": "a"}
    request = shoehorn.plan(fields | {"edge": {}, "guidance": 3, "negative_prompt": "b", "num_steps": 4}).task.request
    assert (request.guidance, request.negative_prompt) == (0, "")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"controls": {"edge": {}, "depth": {}, "seg": {}}}, "edges only. Leave depth and seg out"),
        ({"controls": {"edge": {"weight": 0}}}, "weight of 0"),
        ({"controls": {"edge": {"checkpoint": "./net"}}}, "in its own file"),
        ({"style_frame": 0}, "no style image"),
        ({"guidance": 3}, "guidance built in"),
        ({"negative_prompt": "flat"}, "no negative prompt"),
        ({"shift": 3}, "fixed noise levels"),
    ],
)
def test_what_it_cannot_take(shoehorn, ask, fields, words):
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(ask(**fields))


def test_other_files_are_refused_by_name(shoehorn, ask, student, transfer, tmp_path):
    turned, whole = "net.final_layer.linear.weight", student.file.read_bytes()
    cases = [
        (student.state | {"net.img_context_proj.0.weight": torch.ones(1)}, "not NVIDIA's distilled"),
        (student.state | {turned: None}, r"lacks final_layer\.linear\.weight"),
        (student.state | {turned: student.state[turned].T.contiguous().T}, "row by row"),
        (whole[: len(whole) // 2], "cut off"),
        (next(transfer.glob("vae/*.safetensors")).read_bytes(), "not a PyTorch weight file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ]
    for number, (content, words) in enumerate(cases):
        path = tmp_path / f"权重 {number}.PT"
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(BadInput, match=f"{path.name}.*{words}"):
            shoehorn.plan(ask(files={"transformer": path.name}))


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_tensors_are_found_and_nothing_in_the_pickle_runs(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    whole = torch.arange(24.0).view(4, 6)
    tensors = OrderedDict(whole=whole, rows=whole[1:3], half=torch.nn.Parameter(whole.half()), one=whole[3, 2])
    state = tensors | {"object": MakesFolder(), "list": [1.5, {2}, whole]}
    state._metadata = {"": {"version": 1}}
    torch.save(state, tmp_path / "a.pt", pickle_protocol=protocol)
    found = open_torch_weights(tmp_path / "a.pt").weights
    assert {name: (each.shape, each.data.read_bytes()) for name, each in found.items()} == {
        name: (each.shape, each.detach().numpy().tobytes()) for name, each in tensors.items()
    }
    assert not (tmp_path / "ran").exists()


def test_a_damaged_file_is_read_or_refused(tmp_path):
    torch.save({"a": torch.ones(4, 3), "b": torch.ones(2).bfloat16()}, whole := io.BytesIO())
    pickled = zipfile.ZipFile(whole).read("archive/data.pkl")

    def attempt(chance):
        data, path = damaged_bytes(chance, whole.getvalue(), 1500), tmp_path / f"{chance.getrandbits(64)}"
        if chance.random() < 0.5:  # In place, so that the zip around it stays sound.
            data = whole.getvalue().replace(pickled, (damaged_bytes(chance, pickled) + b"...")[: len(pickled)])
        path.write_bytes(data)
        try:
            weights = open_torch_weights(path).weights
        finally:
            path.unlink()
        assert all(each.data.offset + each.data.file_bytes <= len(data) for each in weights.values())

    check_read_or_refused(600, attempt)
