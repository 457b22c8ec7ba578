"""A LoRA in any dialect equals the stock pipeline on merged weights."""

import pytest
import torch

from backends.engine.streaming.block import Linear
from backends.errors import BadInput
from tests.support import files, spellings
from tests.support.checkpoints import reference_pipeline, run_reference
from tests.support.jobs import I2V, T2V, error

original = lambda layer: spellings.original_transformer(f"{layer}.weight").removesuffix(".weight")  # noqa: E731
flat = lambda layer: original(layer).replace(".", "_")  # noqa: E731
PEFT, KOHYA = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
DIALECTS = {
    "diffusion-pipe": (lambda layer: f"diffusion_model.{original(layer)}", PEFT, None),
    "lightning": (lambda layer: f"diffusion_model.{original(layer)}", KOHYA, torch.tensor(8)),
    "diffusers": (lambda layer: f"transformer.{layer}", PEFT, None),
    "kohya": (lambda layer: f"lora_unet_{flat(layer)}", KOHYA, torch.tensor(2.0).bfloat16()),
    "wan-fun": (lambda layer: f"lora_unet__{flat(layer)}", KOHYA, torch.tensor([1.5]).half()),
    "diffsynth": (original, ("lora_A.default.weight", "lora_B.default.weight"), None),
    "no prefix": (original, KOHYA, torch.tensor(3.0)),
}


def make_lora(model, dialect="lightning", rank=4, seed=0):
    """The file's tensors, and what they add to each parameter at a strength of one."""
    module_name, (down_key, up_key), alpha = DIALECTS[dialect]
    generator, tensors, updates = torch.Generator().manual_seed(seed), {}, {}
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            key = module_name(name.removesuffix(".weight"))
            down = (torch.randn(rank, weight.shape[1], generator=generator) * 0.05).half()
            up = (torch.randn(weight.shape[0], rank, generator=generator) * 0.05).half()
            tensors |= {f"{key}.{down_key}": down, f"{key}.{up_key}": up} | (
                {} if alpha is None else {f"{key}.alpha": alpha}
            )
            updates[name] = up.float() @ down.float() * (1 if alpha is None else float(alpha) / rank)
    return tensors, updates


def merge(model, updates, strength=1.0):
    for name, update in updates.items():
        model.get_parameter(name).data += strength * update


def check(shoehorn, request, reference, unmerged, **memory):
    job, expected = shoehorn.run(request, **memory), run_reference(reference, request)
    assert error(expected, unmerged) > 0.01
    assert error(job.latents, expected) < 1e-4
    return job


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects(shoehorn, ask, tmp_path, dialect):
    request = ask(steps=2, frames=1)
    reference = reference_pipeline(request["checkpoint"])
    unmerged = run_reference(reference, request)
    tensors, updates = make_lora(reference.transformer, dialect)
    merge(reference.transformer, updates, 0.8)
    request["loras"] = [{"path": files.save(tmp_path / "style.safetensors", tensors), "strength": 0.8}]
    assert not any("keys" in warning for warning in check(shoehorn, request, reference, unmerged).result["warnings"])


@pytest.mark.parametrize("kind", ["diff", "diff_b", "diff_m"])
def test_differences_on_gguf_weights(shoehorn, ask, tmp_path, kind):
    request, spell = ask(steps=2, frames=1), spellings.original_transformer
    reference = reference_pipeline(request["checkpoint"])
    tensors = {spell(name): tensor for name, tensor in reference.transformer.state_dict().items()}
    files.load_into(
        reference.transformer, files.write_quantized_gguf(tmp_path / "a.gguf", tensors, ["Q4_K", "Q6_K"]), spell
    )
    unmerged = run_reference(reference, request)

    ending, generator = {"diff": "weight", "diff_b": "bias", "diff_m": "table"}[kind], torch.Generator().manual_seed(0)
    updates = {
        name: torch.randn(weight.shape, generator=generator) * (0.01 if weight.ndim == 2 else 0.1)
        for name, weight in reference.transformer.named_parameters()
        if name.endswith(ending)
    }
    differences = {f"diffusion_model.{spell(name).rpartition('.')[0]}.{kind}": updates[name] for name in updates}
    merge(reference.transformer, updates, -0.5)
    request |= {"files": {"transformer": "a.gguf"}}
    request |= {"loras": [{"path": files.save(tmp_path / "extracted.safetensors", differences), "strength": -0.5}]}
    check(shoehorn, request, reference, unmerged)


def test_with_8_bit_products_on_gguf_weights(shoehorn, ask, tmp_path, monkeypatch):
    request = ask(steps=1, frames=1, guidance=1, files={"transformer": "a.gguf"})
    model = reference_pipeline(request["checkpoint"]).transformer
    tensors = {spellings.original_transformer(name): tensor for name, tensor in model.state_dict().items()}
    files.write_quantized_gguf(tmp_path / "a.gguf", tensors, ["Q4_K", "Q6_K"])
    lora = {key: tensor for key, tensor in make_lora(model)[0].items() if ".blocks." in key}
    with_lora = request | {"loras": [{"path": files.save(tmp_path / "style.safetensors", lora)}]}
    monkeypatch.setenv("SHOEHORN_PRODUCTS", "int8")
    bare, exact, fast = (shoehorn.run(each).latents for each in (request, with_lora, with_lora | {"speed": "fast"}))
    assert 0 < error(fast, exact) < error(bare, exact) / 5


def test_several_at_once_per_expert_while_streaming_quantized_weights(shoehorn, ask, tmp_path):
    request = ask(T2V, frames=1)
    reference = reference_pipeline(request["checkpoint"])
    experts = {"high": reference.transformer, "low": reference.transformer_2}
    for name, expert in zip(("transformer", "transformer_2"), experts.values(), strict=True):
        stored, values = files.as_fp8(files.state_of(expert))
        files.load_into(expert, values, str)
        request.setdefault("files", {})[name] = files.save(tmp_path / f"{name}.safetensors", stored)
    unmerged = run_reference(reference, request)
    request["loras"] = []
    for seed, (name, field, applies) in enumerate(
        [("a_HIGH", None, ["high"]), ("LowNoise-a", None, ["low"]), ("slow_flow", None, experts), ("b", "low", ["low"])]
    ):
        tensors, updates = make_lora(reference.transformer, list(DIALECTS)[seed], rank=2 + seed, seed=seed)
        request["loras"].append({"path": files.save(tmp_path / f"{name}.safetensors", tensors), "expert": field})
        for expert in applies:
            merge(experts[expert], updates)
    job = check(
        shoehorn,
        request,
        reference,
        unmerged,
        offload="disk",
        budget_gib=shoehorn.smallest_budget(request, "", offload="disk"),
    )
    assert [lora["expert"] for lora in job.result["request"]["loras"]] == ["high", "low", "both", "low"]


def test_updates_survive_the_engines_own_quantizing(shoehorn, ask, tmp_path):
    request = ask(steps=2, frames=1)
    reference = reference_pipeline(request["checkpoint"])
    tensors, updates = make_lora(reference.transformer)
    merge(reference.transformer, updates)
    without = shoehorn.run(request, quantization="int8").latents
    job = shoehorn.run(
        request | {"loras": [{"path": files.save(tmp_path / "a.safetensors", tensors)}]}, quantization="int8"
    )
    expected = run_reference(reference, request)
    assert "quantize" not in job.result["seconds"]
    assert error(job.latents, expected) < 0.05 * error(without, expected)


def test_an_update_finer_than_bfloat16_is_not_rounded_away():
    generator = torch.Generator().manual_seed(0)
    x, weight, down, up = (
        torch.randn(shape, generator=generator).bfloat16() for shape in ((512, 64), (512, 64), (4, 64), (512, 4))
    )
    up *= 1e-4
    change = Linear(weight, None, (down, up))(x).double() - Linear(weight, None)(x).double()
    wanted = x.double() @ down.double().T @ up.double().T
    assert (change * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.1)


def test_keys_that_match_nothing_are_reported(shoehorn, ask, tmp_path, checkpoints):
    tensors, _ = make_lora(reference_pipeline(checkpoints[T2V]).transformer)
    strays = {
        "diffusion_model.blocks.0.cross_attn.k_img.lora_down.weight": torch.zeros(4, 256),
        "diffusion_model.blocks.99.ffn.0.diff_b": torch.zeros(512),
        "diffusion_model.patch_embedding.diff": torch.zeros(256, 16, 1, 2, 2),  # Text-to-video's 16 channels.
        "diffusion_model.blocks.0.self_attn.q.running_mean": torch.zeros(256),
    }
    job = shoehorn.plan(ask(I2V, loras=[{"path": files.save(tmp_path / "a.safetensors", tensors | strays)}]))
    [notice] = [notice for notice in job.notices if "match nothing" in notice]
    assert "a.safetensors: 4 keys" in notice
    assert all(key in notice for key in strays)


@pytest.mark.parametrize(
    ("key", "width", "reason"),
    [("blocks.0.self_attn.q", 128, "another size"), ("double_blocks.0.qkv", 256, "none of its keys")],
)
def test_another_models_lora_is_refused(shoehorn, ask, tmp_path, key, width, reason):
    tensors = {f"{key}.lora_A.weight": torch.zeros(4, width), f"{key}.lora_B.weight": torch.zeros(width, 4)}
    with pytest.raises(BadInput, match=rf"other\.safetensors.*{reason}"):
        shoehorn.plan(ask(loras=[{"path": files.save(tmp_path / "other.safetensors", tensors)}]))
