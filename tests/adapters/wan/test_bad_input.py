"""Bad input is refused, with its cause and fix, before a weight is read."""

import pickle
import shutil

import pytest
import torch
from PIL import Image

from backends.engine.streaming.uploader import Uploader
from backends.errors import BadInput
from tests.support import files
from tests.support.checkpoints import tiny_transformer, tiny_vae
from tests.support.jobs import FIVE_B, I2V, T2V


@pytest.fixture
def refused(shoehorn, monkeypatch):
    monkeypatch.setattr(Uploader, "start", lambda *_: pytest.fail("a weight was loaded"))

    def check(request, *words, **memory):
        with pytest.raises(BadInput) as refusal:
            shoehorn.run(request, out=shoehorn.folder / "out", **memory)
        assert all(word in str(refusal.value) for word in words), refusal.value
        assert not (shoehorn.folder / "out").exists()

    return check


@pytest.fixture
def copy(checkpoints, tmp_path):
    return shutil.copytree(checkpoints[T2V], tmp_path / "copy")


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        (FIVE_B, {"promt": "a"}, ['"promt"', 'Did you mean "prompt"']),
        (FIVE_B, {"files": {"vea": "a"}}, ['"files"', '"vea"', '"vae"']),
        (FIVE_B, {"loras": [{"path": "a", "strenght": 1}]}, ['"loras.0"', '"strength"']),
        (FIVE_B, {"Prompt": "twice"}, ['"prompt" twice']),
        (FIVE_B, {"prompt": None}, ['"prompt" is missing']),
        (FIVE_B, {"prompt": " "}, ['"prompt" is empty']),
        (FIVE_B, {"prompt": "a" * 20001}, ['"prompt"', "20000"]),
        (FIVE_B, {"prompt": "a \ud83d"}, ['"prompt"']),
        (FIVE_B, {"steps": 2.5}, ['"steps"', "whole number"]),
        (FIVE_B, {"steps": True}, ['"steps"', "number"]),
        (FIVE_B, {"finish": True}, ['"finish" is true', "an object", "fps, interpolator"]),
        (FIVE_B, {"loras": ["a"]}, ['"loras.0"', "an object", "path"]),
        (FIVE_B, {"loras": {"path": "a"}}, ['"loras" is an object', "a list"]),
        (FIVE_B, {"join": "perhaps"}, ['"join"', "true or false"]),
        (FIVE_B, {"image": 3}, ['"image"', "must be a path"]),
        (FIVE_B, {"image": "https://example.com/a.png"}, ['"image" is an address, https://example.com/a.png']),
        (FIVE_B, {"frames": 0}, ['"frames"', "1"]),
        (FIVE_B, {"guidance": float("nan")}, ['"guidance"']),
        (FIVE_B, {"seed": -1}, ['"seed"']),
        (FIVE_B, {"recipe": "turbo"}, ['"recipe"', "lightning"]),
        (FIVE_B, {"guidance_2": 3}, ['"guidance_2"', "one expert"]),
        (FIVE_B, {"image": "nowhere.png"}, ["nowhere.png", '"image"']),
        (FIVE_B, {"image": "a.png", "last_image": "b.png"}, ['"last_image"', I2V]),
        (FIVE_B, {"image": "a.png", "frames": 1}, ['"frames"', "at least 5"]),
        (FIVE_B, {"checkpoint": "./nowhere"}, ["nowhere", '"checkpoint"']),
        (FIVE_B, {"files": {"vae": "nowhere"}}, ["nowhere", '"files.vae"']),
        (FIVE_B, {"loras": [{"path": "nowhere"}]}, ["nowhere", '"loras.0.path"']),
        (T2V, {"image": "a.png"}, ['"image"', I2V]),
        (I2V, {"image": None}, ['"image"', T2V]),
    ],
)
def test_fields(refused, ask, model, fields, words):
    refused(ask(model, **fields), *words)


def test_an_unknown_model(refused, ask):
    refused(ask() | {"model": "wan22-t2v-14b"}, '"model"', f'"{T2V}"')


def test_a_size_that_cannot_fit(refused, ask):
    refused(ask(width=8192, height=8192, frames=401), "does not fit", '"width"', "--budget", budget_gib=7)
    refused(ask(), "system RAM", "--ram-budget", ram_budget_gib=0.1)


def test_a_mode_that_cannot_fit_names_one_that_can(refused, shoehorn, ask):
    budget = shoehorn.smallest_budget(ask(), "", offload="disk", quantization="none")
    refused(ask(), "offload none", "set offload to auto", offload="none", quantization="none", budget_gib=budget)


@pytest.mark.parametrize(("model", "other", "needed"), [(FIVE_B, T2V, "Wan 2.2 VAE"), (T2V, FIVE_B, "Wan 2.1 VAE")])
def test_the_other_models_vae(refused, ask, tmp_path, model, other, needed):
    path = files.save(tmp_path / "other.safetensors", tiny_vae(other).state_dict())
    refused(ask(model, files={"vae": path}), "other.safetensors", f"needs the {needed}", '"files.vae"')


def test_the_wrong_kind_of_file(refused, ask, checkpoints):
    refused(ask(files={"transformer": str(checkpoints[FIVE_B] / "vae")}), "not a Wan transformer")
    refused(ask(files={"text_encoder": str(checkpoints[FIVE_B] / "transformer")}), "not a UMT5 encoder")
    refused(ask(files={"vae": str(checkpoints[FIVE_B] / "text_encoder")}), "not a Wan VAE")
    refused(ask(T2V, checkpoint=str(checkpoints[I2V])), f"transformer of {I2V}", "36 input channels")


@pytest.mark.parametrize(
    ("names", "seeds", "words"),
    [
        (("a_high_noise", "b_HighNoise"), (1, 2), ["b_HighNoise", "is a high-noise expert", '"files.transformer_2"']),
        (("a_low_noise", "b_low_noise"), (1, 2), ["a_low_noise", "is a low-noise expert", '"files.transformer"']),
        (("a_low_noise", "b_high_noise"), (1, 2), ["swapped"]),
        (("a_high_noise", "renamed_low_noise"), (1, 1), ["renamed_low_noise", "the same expert"]),
    ],
)
def test_two_experts_that_are_no_pair(refused, ask, tmp_path, names, seeds, words):
    paths = [
        files.save(tmp_path / f"{name}.safetensors", tiny_transformer(T2V, seed).state_dict())
        for name, seed in zip(names, seeds, strict=True)
    ]
    refused(ask(T2V, files=dict(zip(("transformer", "transformer_2"), paths, strict=True))), *words)


@pytest.mark.parametrize("component", ["transformer_2", "text_encoder", "vae"])
def test_a_cut_off_or_missing_file(refused, ask, copy, component):
    shard = sorted((copy / component).glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(ask(T2V, checkpoint=str(copy)), str(shard), "cut off", "Download it again")
    shard.unlink()
    refused(ask(T2V, checkpoint=str(copy)), str(shard if "-of-" in shard.name else shard.parent), "Download")
    shutil.rmtree(copy / component)
    refused(ask(T2V, checkpoint=str(copy)), f"no {component} folder")


@pytest.mark.parametrize("missing", ["tokenizer/tokenizer.json", "scheduler/scheduler_config.json"])
def test_a_missing_companion(refused, ask, copy, missing):
    (copy / missing).unlink()
    refused(ask(T2V, checkpoint=str(copy)), missing)


@pytest.mark.parametrize("prefix", ["blocks.2.ffn.net.2.bias", "blocks.3.", "patch_embedding.weight"])
def test_missing_tensors(refused, ask, tmp_path, prefix):
    state = {
        name: tensor for name, tensor in tiny_transformer(FIVE_B, 1).state_dict().items() if not name.startswith(prefix)
    }
    refused(
        ask(files={"transformer": files.save(tmp_path / "a.safetensors", state)}), "a.safetensors is incomplete", prefix
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"blocks.0.attn1.to_q.weight_scale": None}, ["incomplete", "scale of blocks.0.attn1.to_q.weight"]),
        ({"blocks.0.attn1.to_q.comfy_quant": files.json_tensor({"format": "nvfp4"})}, ["nvfp4", "GGUF"]),
        (
            {"blocks.0.attn1.to_q.comfy_quant": files.json_tensor({"format": "convrot_w4a4"})},
            ["convrot_w4a4"],
        ),
        ({"blocks.0.attn1.to_q.weight_scale": torch.ones(3, 3)}, ["block scales"]),
        ({"blocks.0.attn1.to_q.bias": torch.zeros(256, dtype=torch.int32)}, ["I32"]),
        ({"blocks.0.attn1.to_q.bias": torch.zeros(255)}, ["to_q.bias is [255] where [256]"]),
        ({"img_emb.proj.0.weight": torch.zeros(4)}, ["Wan 2.1"]),
    ],
)
def test_files_that_would_compute_garbage(refused, ask, tmp_path, change, words):
    stored = files.as_fp8(tiny_transformer(FIVE_B, 1).state_dict(), "weight_scale")[0] | change
    path = files.save(
        tmp_path / "a.safetensors", {name: tensor for name, tensor in stored.items() if tensor is not None}
    )
    refused(ask(files={"transformer": path}), "a.safetensors", *words)


def test_files_that_are_not_weights(refused, ask, tmp_path):
    (tmp_path / "vae.pth").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "page.gguf").write_text("<!doctype html><title>Sign in</title>")
    for name, words in (("vae.pth", "pickle"), ("lfs.safetensors", "git lfs pull"), ("page.gguf", "Download it again")):
        refused(ask(files={"vae": name}), name, words)


def test_a_damaged_picture(refused, ask, tmp_path):
    Image.effect_noise((200, 200), 50).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:2000])
    refused(ask(image="a.jpg"), "a.jpg", "Save it again")
