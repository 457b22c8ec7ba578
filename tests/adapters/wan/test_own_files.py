"""The layouts, encodings and adapters that people have, each against the stock pipeline on merged weights."""

import itertools
import json
import shutil

import pytest
import torch

from backends.errors import BadInput
from tests.support import files, spellings
from tests.support.checkpoints import reference_pipeline, run_reference
from tests.support.hub import using_hub
from tests.support.jobs import I2V, T2V, Recorder, error
from tests.support.live_bytes import LiveBytes

WAN_21 = "wan21-t2v-1.3b"
SMALLER = {"frames": 1, "steps": 2}


@pytest.fixture
def stock(checkpoints):
    return reference_pipeline(checkpoints[T2V])


def spelled(module, spell, prefix=""):
    return {prefix + spell(name): tensor for name, tensor in files.state_of(module).items()}


def original_vae(name):
    return spellings.original_vae(name, is_22=False)


def assert_equals(job, stock, request):
    assert error(job.latents, run_reference(stock, request)) < 1e-4


def weights_of(task):
    found = task.components
    return [part.weights for part in (*found.experts.values(), found.text_encoder)]


def said(job, *words):
    return any(all(word in warning for word in words) for warning in job.result["warnings"])


def every_kind_of_update(model, prefix, strength, seed):
    """Merges one kind after another into the blocks' layers. Returns the adapter's tensors."""
    generator = torch.Generator().manual_seed(seed)
    layers = [
        (name, each) for name, each in model.named_modules() if "blocks" in name and type(each) is torch.nn.Linear
    ]
    tensors = {}

    def noise(*shape):
        return 0.15 * torch.randn(shape, generator=generator)

    for (name, layer), kind in zip(layers, itertools.cycle(("lokr", "loha", "dora", "bias", "factored lokr", "pair"))):
        weight = layer.weight.data
        rows, columns = weight.shape
        parts = {"lora_A.weight": noise(4, columns), "lora_B.weight": noise(rows, 4)}
        update = parts["lora_B.weight"] @ parts["lora_A.weight"] / 2
        if kind == "lokr":
            parts = {"lokr_w1": noise(8, 8), "lokr_w2": noise(rows // 8, columns // 8)}
            update = torch.kron(*parts.values())
        elif kind == "factored lokr":
            parts = {"lokr_w1": noise(8, 8), "lokr_w2_a": noise(rows // 8, 4), "lokr_w2_b": noise(4, columns // 8)}
            update = torch.kron(parts["lokr_w1"], parts["lokr_w2_a"] @ parts["lokr_w2_b"]) / 2
        elif kind == "loha":
            parts = {f"hada_w{n}_a": noise(rows, 4) for n in "12"} | {f"hada_w{n}_b": noise(4, columns) for n in "12"}
            update = (parts["hada_w1_a"] @ parts["hada_w1_b"]) * (parts["hada_w2_a"] @ parts["hada_w2_b"]) / 2
        elif kind == "dora":
            parts["dora_scale"] = 1 + noise(rows, 1)
            update = parts["dora_scale"] * torch.nn.functional.normalize(weight + update) - weight
        elif kind == "bias":
            parts["lora_B.bias"] = noise(rows)
            layer.bias.data += strength * parts["lora_B.bias"] / 2
        weight += strength * update
        module = prefix + spellings.original_transformer(f"{name}.")
        tensors |= {module + ending: tensor for ending, tensor in (parts | {"alpha": torch.tensor(2.0)}).items()}
    return tensors


@pytest.mark.parametrize("encodings", ["8 bits", "IQ4 and plain"])
def test_every_adapter_on_every_encoding_in_every_offload_mode(shoehorn, ask, stock, tmp_path, encodings):
    """The adapter is one file for both experts, with a strength for each."""
    request = ask(T2V, **SMALLER, guidance=1, files={})
    spell = spellings.original_transformer
    if encodings == "8 bits":
        for name, encoders in (
            ("transformer", [files.encode_convrot]),
            ("transformer_2", [files.encode_quanto, files.encode_block_fp8]),
        ):
            stored, values = files.encoded(spelled(getattr(stock, name), spell), *encoders)
            files.load_into(getattr(stock, name), values, spell)
            request["files"][name] = files.save(tmp_path / f"{name}.safetensors", stored)
    else:
        tensors = spelled(stock.transformer, spell)
        values = files.write_quantized_gguf(tmp_path / "a.gguf", tensors, ["IQ4_NL", "IQ4_XS"])
        files.load_into(stock.transformer, values, spell)
        request["files"]["transformer"] = "a.gguf"
    adapter = every_kind_of_update(stock.transformer, "diffusion_model.transformer_1.", 0.8, seed=0)
    adapter |= every_kind_of_update(stock.transformer_2, "diffusion_model.transformer_2.", 0.4, seed=1)
    path = files.save(tmp_path / "ink_high.safetensors", adapter)
    request["loras"] = [{"path": path, "strength": 0.8, "strength_2": 0.4}]
    expected = run_reference(stock, request)

    for offload in ("none", "phase", "stream"):
        assert error(shoehorn.run(request, offload=offload).latents, expected) < 1e-4
    memory = {"offload": "disk", "budget_gib": shoehorn.smallest_budget(request, "", offload="disk")}
    with LiveBytes() as counter:
        job = shoehorn.run(request, Recorder(counter.enter), **memory)
    assert error(job.latents, expected) < 1e-4
    assert not said(job, "keys")
    for phase in shoehorn.plan(request, **memory).plan.phases:
        assert "denoise" not in phase.name or 0 < counter.peaks[phase.name] <= phase.vram_bytes


def test_an_all_in_one_file_runs_every_step_with_each_part_stored_its_own_way(shoehorn, ask, stock, tmp_path):
    spell = spellings.original_transformer
    transformer, values = files.as_fp8(spelled(stock.transformer, spell), spelling=None)
    files.load_into(stock.transformer, values, spell)
    stock.transformer_2 = stock.transformer
    text, values = files.as_fp8(files.state_of(stock.text_encoder))
    files.load_into(stock.text_encoder, values, str)
    tensors = {f"model.diffusion_model.{name}": tensor for name, tensor in transformer.items()}
    tensors |= {f"text_encoders.umt5xxl.transformer.{name}": tensor for name, tensor in text.items()}
    tensors |= spelled(stock.vae, original_vae, "vae.") | {"text_encoders.umt5xxl.logit_scale": torch.tensor(4.6)}
    path = files.save(tmp_path / "rapid.safetensors", tensors)

    request = ask(T2V, **SMALLER, files=dict.fromkeys(("transformer", "transformer_2", "text_encoder", "vae"), path))
    job = shoehorn.run(request)
    assert_equals(job, stock, request)
    assert said(job, "rapid.safetensors runs every step")
    assert not said(job, "does not use")

    alone = shoehorn.plan(ask(T2V, checkpoint=path)).task
    assert weights_of(alone) == weights_of(shoehorn.plan(request).task)
    assert [download.name for download in alone.downloads] == ["tokenizer/tokenizer.json"]
    files.save(tmp_path / "whole.safetensors", tensors | {"text_encoders.spiece_model": torch.ones(9).byte()})
    assert not shoehorn.plan(ask(T2V, checkpoint=str(tmp_path / "whole.safetensors"))).task.downloads
    lone = shoehorn.plan(ask(T2V, checkpoint=None, files={"transformer": path, "text_encoder": path})).task
    assert weights_of(lone) == weights_of(alone)
    assert any("The VAE in rapid.safetensors would be used only" in notice for notice in lone.notices)


def test_wan_ais_own_folder_and_one_of_its_experts_alone(shoehorn, ask, stock, checkpoints, tmp_path, monkeypatch):
    folder = tmp_path / "Wan2.2-T2V-A14B"
    for name, expert in (("high_noise_model", stock.transformer), ("low_noise_model", stock.transformer_2)):
        tensors = spelled(expert, spellings.original_transformer)
        files.save(folder / name / "diffusion_pytorch_model.safetensors", tensors)
        (folder / name / "config.json").write_text(json.dumps({"dim": 256, "num_heads": 2, "num_layers": 4}))
    torch.save(spelled(stock.vae, original_vae), folder / "Wan2.1_VAE.pth")
    torch.save(spelled(stock.text_encoder, spellings.original_text), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    shutil.copytree(checkpoints[T2V] / "tokenizer", folder / "google/umt5-xxl")
    request = ask(T2V, **SMALLER, checkpoint=str(folder))
    job = shoehorn.run(request)
    assert_equals(job, stock, request)
    assert (job.frames == shoehorn.run(ask(T2V, **SMALLER)).frames).all()

    with using_hub(tmp_path, monkeypatch) as hub:
        hub.serve_folder("Wan-AI/Wan2.2-T2V-A14B", folder)
        assert torch.equal(shoehorn.run(request | {"checkpoint": "Wan-AI/Wan2.2-T2V-A14B"}).latents, job.latents)

    shutil.rmtree(folder / "high_noise_model")
    stock.transformer = stock.transformer_2
    job = shoehorn.run(request)
    assert_equals(job, stock, request)
    assert said(job, "low_noise_model runs every step")


def test_a_wan_21_folder_as_its_own_model_and_in_place_of_a14b(shoehorn, ask, stock, tmp_path):
    stock.register_modules(transformer_2=None)
    stock.register_to_config(boundary_ratio=None)
    stock.save_pretrained(tmp_path / "one")
    request = ask(T2V, **SMALLER, checkpoint=str(tmp_path / "one"))
    expected = run_reference(stock, request)
    for model in (T2V, WAN_21):
        assert error(shoehorn.run(request | {"model": model}).latents, expected) < 1e-4
    assert any("one of A14B's two experts" in each for each in shoehorn.plan(ask(T2V) | {"model": WAN_21}).notices)
    assert any("holds one transformer" in each for each in shoehorn.plan(request | {"boundary": 1}).notices)
    with pytest.raises(BadInput, match='takes no "image"'):
        shoehorn.plan(request | {"model": WAN_21, "image": "a.png"})


def test_a_merge_named_for_both_experts_and_a_file_that_is_not(shoehorn, ask, stock, tmp_path):
    def planned(name):
        path = files.save(tmp_path / name, stock.transformer.state_dict())
        job = shoehorn.plan(ask(T2V, files={"transformer": path}))
        return [expert.file.path.name for expert in job.task.components.experts.values()], " ".join(job.notices)

    names, notices = planned("high_low_merge.safetensors")
    assert (names, "taken for a merge" in notices) == (["high_low_merge.safetensors"] * 2, True)
    names, notices = planned("high_quality.safetensors")
    assert (names, '"files.transformer_2"' in notices) == (["high_quality.safetensors", "transformer_2"], True)


@pytest.mark.parametrize(("boundary", "kept", "absent"), [(1, "low", "high"), (0, "high", "low")])
def test_an_expert_that_runs_no_step_is_not_downloaded(shoehorn, boundary, kept, absent):
    request = {"model": T2V, "prompt": "a fox", "recipe": "lightning", "boundary": boundary}
    names = [download.name.lower() for download in shoehorn.plan(request).task.downloads]
    assert [sum(level in name for name in names) for level in (kept, absent)] == [2, 0]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("vace_blocks.0.after_proj.weight", "VACE"),
        ("face_adapter.fuser_blocks.0.linear2.weight", "Animate"),
        ("casual_audio_encoder.encoder.final_linear.weight", "S2V"),
        ("control_adapter.conv.weight", "Fun Camera"),
        ("blocks.0.ip_adapter.to_k.weight", "layers that Shoehorn cannot run, such as blocks.0.ip_adapter"),
    ],
)
def test_a_relative_is_named_and_never_run_without_its_parts(shoehorn, ask, tmp_path, checkpoints, extra, words):
    config = shoehorn.plan(ask(T2V)).task.components.experts["transformer"].config
    path = files.write_header_only(tmp_path / "a.safetensors", config.shapes() | {extra: (8, 8)})
    with pytest.raises(BadInput, match=words) as refusal:
        shoehorn.plan(ask(T2V, files={"transformer": str(path)}))
    assert "incomplete" not in str(refusal.value)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"double_blocks.0.img_attn.qkv.weight": (8, 8)}, "It is FLUX"),
        ({"blocks.0.attn1.to_q.lora_A.weight": (4, 8), "blocks.0.attn1.to_q.lora_B.weight": (8, 4)}, "It is a LoRA"),
        ({"blocks.0.attn1.to_q.weight": (8, 8), "x_embedder.weight": (8, 8)}, "another model, or is in a layout"),
    ],
)
def test_a_whole_file_of_another_kind_is_never_called_incomplete(shoehorn, ask, tmp_path, shapes, words):
    path = files.write_header_only(tmp_path / "a.safetensors", shapes)
    for fields in ({"files": {"transformer": str(path)}}, {"checkpoint": str(path)}):
        with pytest.raises(BadInput, match=words) as refusal:
            shoehorn.plan(ask(I2V, **fields))
        assert "Download" not in str(refusal.value)
