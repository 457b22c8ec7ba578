"""LoRAs in both layouts against merged weights, and ComfyUI's one file against the folder that it was made from."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from backends.adapters.yue2.components import ONE_FILE_INT8
from backends.adapters.yue2.protocol import TEXT_TOKENS
from backends.adapters.yue2.take import load_take
from backends.engine.kernels.dequant.scaled import rotate
from backends.errors import BadInput
from backends.store import hub_cache
from backends.store.catalogue import Catalogue
from backends.store.examination import examine
from tests.support import files
from tests.support.jobs import error

GREEDY = {"temperature": 0, "max_tokens": 10}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@pytest.fixture(scope="module")
def state(yue2):
    return load_file(yue2.folder / "model.safetensors")


@pytest.fixture
def sing(shoehorn, ask):
    """A greedy song's tokens and latents."""

    def run(memory=None, **fields):
        request = ask(cot="off", cfg_scale=1.5, semantic_sampling=GREEDY, **fields)
        job = shoehorn.run(request, **memory or {})
        return load_take(job.out).codes.ids, job.latents, job

    return run


def as_comfyui(state):
    """Each name in ComfyUI's layout, and the published names whose rows it stacks."""
    names = {}
    for name in state:
        if "nar_" in name:
            renamed = "model.diffusion_model." + name.replace("nar_pre_mlp", "post_attention").replace("nar_", "")
        elif name.startswith(("model.", "lm_head")):
            renamed = "text_encoders.model." + name.removeprefix("model.")
        else:
            renamed = "model.diffusion_model." + name
        names[renamed] = [name]
    for fused, parts in FUSED.items():
        for name in [name for name in names if f".{parts[0]}." in name]:
            names[name.replace(parts[0], fused)] = [names.pop(name.replace(parts[0], part))[0] for part in parts]
    return names


def write_lora(path, state, layout, kind, strengths):
    """Returns the weights with it merged in, in float32."""
    generator = torch.Generator().manual_seed(0)
    modules = as_comfyui(state) if layout == "comfyui" else {name: [name] for name in state}
    tensors = {}
    merged = dict(state)

    def random(*shape):
        return 0.1 * torch.randn(shape, generator=generator)

    for module, names in modules.items():
        if not module.endswith(("_proj.weight", "vae2llm.weight")):
            continue
        weight = torch.cat([state[name] for name in names]).float()
        rows, columns = weight.shape
        if kind == "lokr":
            parts = {
                "lokr_w1": 3 * random(4, 2),
                "lokr_w2_a": random(rows // 4, 4),
                "lokr_w2_b": random(4, columns // 2),
            }
            update = torch.kron(parts["lokr_w1"], parts["lokr_w2_a"] @ parts["lokr_w2_b"]) * 2
        elif kind == "loha":
            parts = {f"hada_w{n}_a": 3 * random(rows, 4) for n in "12"}
            parts |= {f"hada_w{n}_b": random(4, columns) for n in "12"}
            update = (parts["hada_w1_a"] @ parts["hada_w1_b"]) * (parts["hada_w2_a"] @ parts["hada_w2_b"]) * 2
        else:
            down, up = random(4, columns), random(rows, 4)
            parts = (
                {"lora_A.weight": down, "lora_B.weight": up} if layout == "comfyui" else {"lora_A": down, "lora_B": up}
            )
            update = up @ down * 2
        if kind == "dora":
            parts["lora_magnitude_vector"] = 1 + random(rows)
            update = parts["lora_magnitude_vector"][:, None] * torch.nn.functional.normalize(weight + update) - weight
        spelled = module.removesuffix(".weight").removeprefix("model.")
        tensors |= {f"{spelled}.{part}": each for part, each in (parts | {"alpha": torch.tensor(8.0)}).items()}
        strength = strengths["nar_" in names[0] or "vae2llm" in module]
        merged |= zip(names, (weight + strength * update).split([len(state[name]) for name in names]), strict=True)
    if layout == "m-a-p":  # Trainers of the acoustic half save its last layer whole.
        tensors["llm2vae.bias"] = random(64)
        merged["llm2vae.bias"] = torch.lerp(state["llm2vae.bias"].float(), tensors["llm2vae.bias"], strengths[1])
    files.save(path, tensors)
    return merged


@pytest.mark.parametrize(
    ("layout", "kind", "offload"),
    [
        ("comfyui", "lora", "none"),
        ("m-a-p", "lora", "disk"),
        ("comfyui", "lokr", "stream"),
        ("comfyui", "loha", "disk"),
        ("m-a-p", "dora", "phase"),
    ],
)
def test_a_lora_equals_merged_weights(sing, state, tmp_path, layout, kind, offload):
    merged = write_lora(tmp_path / "lora.safetensors", state, layout, kind, strengths=(0.8, -0.5))
    codes, latents, _ = sing(files={"transformer": files.save(tmp_path / "merged.safetensors", merged)})
    memory = {"offload": offload, "tight_phase": "*" if offload in ("stream", "disk") else None}
    *found, job = sing(memory, loras=[{"path": "lora.safetensors", "strength": 0.8, "strength_2": -0.5}])
    assert found[0] == codes
    assert error(found[1], latents) < 1e-4
    warnings = " ".join(job.result["warnings"])
    assert ("match nothing" in warnings, "rebuilt for every token" in warnings) == (False, kind in ("loha", "dora"))


def test_only_the_half_that_a_lora_changes_runs_again(shoehorn, sing, state, tmp_path):
    def phases(**strengths):
        codes, _, job = sing({"offload": "none"}, loras=[{"path": "lora.safetensors"} | strengths])
        return next(iter(job.result["seconds"])), codes == plain

    path = tmp_path / "lora.safetensors"
    write_lora(path, state, "comfyui", "lora", (1, 1))
    plain, _, _ = sing()
    assert phases(strength=0, strength_2=1) == ("condition", True)
    assert phases(strength=0, strength_2=2) == ("condition", True)
    assert phases(strength=1) == ("tokens", False)
    write_lora(path, state, "comfyui", "lokr", (1, 1))
    assert phases(strength=1) == ("tokens", False)


def test_a_loras_scale_beside_it_counts_and_its_stray_keys_are_named(shoehorn, ask, tmp_path):
    pair = {"lora_A.weight": torch.ones(4, 64), "lora_B.weight": torch.ones(128, 4)}
    modules = ("base_model.model.model.layers.0.mlp.up_proj", "base_model.model.model.layers.9.mlp.up_proj")
    files.save(
        tmp_path / "peft/adapter_model.safetensors", {f"{name}.{key}": pair[key] for name in modules for key in pair}
    )
    (tmp_path / "peft/adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 6}))
    job = shoehorn.plan(ask(loras=[{"path": "peft/adapter_model.safetensors"}]))
    assert [update.scale for update in job.task.model.weights["model.layers.0.mlp.up_proj.weight"].low_ranks] == [1.5]
    assert any("2 keys match nothing" in notice and "layers.9" in notice for notice in job.notices)
    files.save(tmp_path / "wan.safetensors", {f"diffusion_model.blocks.0.ffn.0.{key}": pair[key] for key in pair})
    with pytest.raises(BadInput, match="is not a LoRA for YuE2"):
        shoehorn.plan(ask(loras=[{"path": "wan.safetensors"}]))


@pytest.fixture(scope="module")
def one_file(state, yue2):
    tensors = {name: torch.cat([state[part] for part in parts]) for name, parts in as_comfyui(state).items()}
    tensors["model.diffusion_model.model.norm.weight"] = state["model.norm.weight"]
    vae = load_file(yue2.folder.parent / "YuE2-Vae/model.safetensors")
    letters = bytes_to_unicode()
    pieces = [letters[byte] for byte in range(256)] + [f"~{rank:x}" for rank in range(256, TEXT_TOKENS)]
    vocabulary = json.dumps({"model": {"vocab": dict(zip(pieces, range(TEXT_TOKENS), strict=True))}})
    tensors["text_encoders.yue2_tokenizer_json"] = torch.frombuffer(bytearray(vocabulary.encode()), dtype=torch.uint8)
    return tensors | {f"vae.{name}": tensor for name, tensor in vae.items()}


def test_comfyuis_one_file_needs_nothing_else(shoehorn, ask, sing, one_file, yue2, tmp_path):
    folder = shutil.copytree(yue2.folder.parent, tmp_path / "published") / "YuE2-3B"
    config = json.loads((folder / "config.json").read_text()) | {"timestep_shift": 1}  # No tensor shows this.
    (folder / "config.json").write_text(json.dumps(config))
    path = files.save(tmp_path / "yue2_3b_bf16.safetensors", one_file)
    *_, expected = sing(checkpoint=str(folder))
    *_, job = sing(checkpoint=path)
    assert torch.equal(job.latents, expected.latents)
    assert (job.out / "take.safetensors").read_bytes() == (expected.out / "take.safetensors").read_bytes()
    assert not shoehorn.plan(ask(checkpoint=None, files={"transformer": path})).task.downloads
    vae = shoehorn.plan(ask(checkpoint=path)).task.components.vae
    assert vae.config == shoehorn.plan(ask()).task.components.vae.config
    assert {weight.data.path.name for weight in vae.weights.values()} == {"yue2_3b_bf16.safetensors"}
    with pytest.raises(BadInput, match="holds another model than YuE2"):
        shoehorn.plan(ask(files={"transformer": str(folder.parent / "YuE2-Vae/model.safetensors")}))


def test_the_one_file_is_recognised_and_replaces_both_downloads(shoehorn, ask, one_file, tmp_path, monkeypatch):
    path = Path(files.save(tmp_path / "yue2_3b_int8_convrot.safetensors", one_file))
    assert examine(path).kinds == ("checkpoint", "transformer", "vae")
    monkeypatch.setattr(hub_cache, "find", {ONE_FILE_INT8: path}.get)
    job = shoehorn.plan(ask(checkpoint=None))
    assert (job.task.downloads, job.task.components.vae.file.path) == ((), path)
    assert any(f"{path.name} is on this machine" in notice for notice in job.notices)
    assert Catalogue(shoehorn.home, "auto").entry(job.task.request.model).downloads == (ONE_FILE_INT8,)
    assert len(shoehorn.plan(ask(checkpoint=None), quantization="none").task.downloads) == 2


def test_its_int8_convrot_edition_equals_its_dequantized_weights(sing, one_file, state, tmp_path):
    stored = dict(one_file)
    values = dict(state)
    for name, parts in as_comfyui(state).items():
        if name.endswith(("_proj.weight", "lm_head.weight")):
            rotated = rotate(one_file[name].float(), 64)
            scale = rotated.abs().amax(dim=1, keepdim=True) / 127
            stored[name] = (rotated / scale).round().to(torch.int8)
            stored[f"{name}_scale"] = scale
            marker = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}
            stored[name.removesuffix("weight") + "comfy_quant"] = files.json_tensor(marker)
            values |= zip(
                parts, rotate(stored[name] * scale, 64).split([len(state[part]) for part in parts]), strict=True
            )
    merged = write_lora(tmp_path / "lora.safetensors", values, "comfyui", "lora", (1, 1))
    codes, latents, _ = sing(files={"transformer": files.save(tmp_path / "merged.safetensors", merged)})
    path = files.save(tmp_path / "yue2_3b_int8_convrot.safetensors", stored)
    *found, job = sing(files={"transformer": path}, loras=[{"path": "lora.safetensors"}])
    assert found[0] == codes
    assert error(found[1], latents) < 1e-4
    assert job.result["lossy"] == ["token half weights in int8", "acoustic half weights in int8"]
