"""Added folders are sorted by their files' tensors, and what is already there is used."""

import json
import shutil
from pathlib import Path

import pytest

from backends.adapters.wan import catalogue
from backends.adapters.wan.variants import VARIANTS
from backends.errors import BadInput
from backends.store import examination, hub_cache
from backends.store.catalogue import Catalogue
from backends.store.home import Home
from backends.store.inventory import inventory_of
from backends.store.model_store import ModelStore
from tests.support import files, finishing
from tests.support.jobs import FIVE_B, I2V, T2V
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main


def pair(module, width):
    return {f"{module}.lora_A.weight": (8, width), f"{module}.lora_B.weight": (width, 8)}


def lora_shapes(width, *prefixes):
    shapes = pair("blocks.0.self_attn.q", width)
    return {prefix + key: shape for prefix in prefixes or [""] for key, shape in shapes.items()}


@pytest.fixture(scope="module")
def comfy(tmp_path_factory):
    """A ComfyUI folder in which nothing lies where its kind belongs."""
    root = tmp_path_factory.mktemp("Comfy 我的")
    expert = VARIANTS[I2V].transformer.shapes()
    tags = {"ss_tag_frequency": json.dumps({"clips": {"0rb1t": 40, " camera": 25, "tree": 3}})}
    for name, shapes, metadata in (
        ("loras/remix_H", expert, None),
        ("loras/remix_L", expert, None),
        ("loras/vae", VARIANTS[FIVE_B].vae.decoder_shapes(), None),
        ("vae/orbit_high_e50", lora_shapes(5120), tags),
        ("vae/orbit_low_e80", lora_shapes(5120), None),
        ("vae/zoom_high_noise", lora_shapes(5120), {"modelspec.trigger_phrase": "cr4sh zoom, <b>"}),
        ("vae/Éléphant", lora_shapes(3072), None),
        ("vae/both", lora_shapes(5120, "diffusion_model.transformer_1.", "diffusion_model.transformer_2."), None),
        ("vae/song", pair("model.layers.0.nar_self_attn.q_proj", 64), None),
        ("unet/vace", expert | {"vace_patch_embedding.weight": (8, 8)}, None),
        ("unet/flux", {"double_blocks.0.img_attn.qkv.weight": (8, 8)}, None),
        ("unet/ink", pair("lora_unet_input_blocks_4", 64), None),
        ("unet/llama", pair("model.layers.0.self_attn.q_proj", 64), None),
        ("unet/mystery", {"head.weight": (8, 8)}, None),
    ):
        files.write_header_only(root / f"models/{name}.safetensors", shapes, metadata=metadata)
    (root / "models/unet/cut.safetensors").write_bytes((root / "models/unet/flux.safetensors").read_bytes()[:-1])
    (root / "models/vae/ORBIT_low_e80.Preview.PNG").touch()
    (root / "models/vae/Éléphant.civitai.info").write_text(json.dumps({"trainedWords": ["tr0mpe, grey"]}))
    (root / "models/vae/both.json").write_text("{")
    (root / "venv/site-packages").mkdir(parents=True)
    (root / "venv/site-packages/setuptools.pth").write_text("import os")
    return root


@pytest.fixture(scope="module")
def home(comfy, tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("home"))
    ModelStore(home.models).add(comfy)
    return home


def test_files_are_sorted_by_their_tensors_and_experts_are_paired(home):
    inventory = inventory_of(home)
    high, low = inventory.of_kind("transformer", I2V)
    assert (high.name, high.expert, high.encoding) == ("remix_H.safetensors", "high", "FP16")
    assert (inventory.other_half(high.path), inventory.other_half(low.path)) == (low.path, high.path)
    assert inventory.of_kind("transformer", T2V) == inventory.of_kind("vae", T2V) == []
    assert [file.title for file in inventory.of_kind("vae", FIVE_B)] == ["Wan 2.2 VAE"]


def test_whatever_cannot_be_used_has_its_reason(home):
    reasons = {file.path.stem: file.reason for file in inventory_of(home).unusable()}
    expected = {
        "vace": "a Wan VACE model",
        "flux": "FLUX",
        "ink": "a LoRA for Stable Diffusion",
        "llama": "a LoRA for a model that Shoehorn does not run",
        "mystery": "head.weight",
        "cut": "cut off",
    }
    assert reasons.keys() == expected.keys()
    assert [name for name, words in expected.items() if words not in reasons[name]] == []
    assert [name for name, reason in reasons.items() if "Download" in reason] == ["cut"]


def test_the_lora_library(home):
    both, orbit, song, zoom, elephant = inventory_of(home).loras()
    assert [[file.expert for file in each.files] for each in (both, orbit)] == [["both"], ["high", "low"]]
    assert (orbit.name, orbit.encoding, orbit.note) == ("orbit_e50", "LoRA, rank 8", "")
    assert (orbit.trigger_words, orbit.picture.name) == (("0rb1t", "camera"), "ORBIT_low_e80.Preview.PNG")
    assert (zoom.trigger_words, zoom.picture, "No low-noise half" in zoom.note) == (("cr4sh zoom", "<b>"), None, True)
    assert (elephant.trigger_words, both.trigger_words) == (("tr0mpe, grey",), ())
    assert [each.models for each in (orbit, elephant, song)] == [(T2V, I2V, "wan21-t2v-14b"), (FIVE_B,), ("yue2-3b",)]


def test_only_a_changed_file_is_read_again_and_a_damaged_cache_is_made_anew(tmp_path, monkeypatch):
    paths = [files.write_header_only(tmp_path / f"{name}.safetensors", lora_shapes(5120)) for name in "ab"]
    first = examination.examine_all(paths, tmp_path / "cache.json")
    files.write_header_only(paths[1], lora_shapes(3072))
    with monkeypatch.context() as patch:
        patch.setattr(examination, "examine", examination.Listed)
        assert examination.examine_all(paths, tmp_path / "cache.json") == [first[0], examination.Listed(paths[1])]
    (tmp_path / "cache.json").write_text('{"version": 1, "records": [3]}')
    assert [file.title for file in examination.examine_all(paths, tmp_path / "cache.json")] == [
        "For Wan 14B",
        "For Wan 2.2 5B",
    ]


def test_every_familys_whole_folder_is_one_entry(checkpoints, cosmos, transfer, yue2, tmp_path):
    home = Home(tmp_path / "home")
    (tmp_path / "networks").mkdir()
    for case in ("rife 4.25.lite", "compact x3"):
        finishing.weight_file(case, tmp_path / "networks")
    for folder in (checkpoints[T2V], cosmos, Path(transfer).parent, yue2.folder.parent, tmp_path / "networks"):
        ModelStore(home.models).add(folder)
    inventory = inventory_of(home)
    assert inventory.unusable() == []
    models = (T2V, "cosmos3-nano", "cosmos-transfer25", "yue2-3b")
    found = [[file.path for file in inventory.of_kind("checkpoint", model)] for model in models]
    assert found == [[checkpoints[T2V]], [cosmos], [transfer], [yue2.folder]]
    assert [len(inventory.of_kind(kind)) for kind in ("interpolator", "upscaler")] == [1, 1]


def test_models_add_reads_comfyuis_list_of_folders(comfy, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("BIG_DISK", str(comfy))
    shutil.copy(comfy / "models/unet/flux.safetensors", files.save(tmp_path / "shared/more/a.safetensors", {}))
    config = tmp_path / "ComfyUI/extra_model_paths.yaml"
    (config.parent / "models").mkdir(parents=True)
    config.write_text(
        "comfyui:\r\n  base_path: $BIG_DISK\r\n  is_default: true\r\n  custom_nodes: .\r\n"
        "  loras: |\r\n    models\\vae\r\n    models/none\r\n"
        "relative:\r\n  base_path: ../shared\r\n  unet: MORE\r\n"
        "unplugged:\r\n  base_path: /no such disk\r\n  vae: vae\r\nempty:\r\n",
        "utf-8-sig",
    )
    for number, given in enumerate((config, config.parent, config.parent / "models")):
        home = Home(tmp_path / f"home{number}")
        assert ModelStore(home.models).add_with_notices(given).folders.keys() == {
            comfy / "models/vae",
            tmp_path / "shared/more",
        }
    assert main(parse_arguments(["models", "add", str(config), "--home", str(home.root)])) == 0
    printed = capsys.readouterr().out
    for words in (
        'under "unplugged" that are not',
        "For Wan 14B, a pair",
        "trigger words: 0rb1t",
        "a.safetensors is FLUX",
    ):
        assert words in printed


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a:\n\tb: c", "not valid YAML at line 2"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("[" * 5000, "200 brackets"),
        ("- " * 5000, "not valid YAML"),
        ('a:\n  vae: "D:\\tmp"', "backslash"),
        ("- models", "not laid out as"),
        ("#" * 70_000, "over the limit"),
        ("# all commented out", "names no folder"),
    ],
    ids=range(8),
)
def test_a_bad_list_of_folders(tmp_path, text, words):
    (tmp_path / "paths.yaml").write_text(text)
    with pytest.raises(BadInput, match=words):
        ModelStore(tmp_path / "models.json").add(tmp_path / "paths.yaml")
    assert not (tmp_path / "models.json").exists()


def test_auto_takes_an_edition_that_is_already_there(shoehorn, tmp_path):
    wanted = catalogue.default_edition(VARIANTS[T2V], "transformer", "none").file
    files.write_header_only(tmp_path / "models" / Path(wanted.name).name, VARIANTS[T2V].transformer.shapes())
    ModelStore(shoehorn.home.models).add(tmp_path / "models")
    job = shoehorn.plan({"model": T2V, "prompt": "a fox"})
    assert [download.name[:8] for download in job.task.downloads if "gguf" in download.name] == ["LowNoise"]
    assert any("wan2.2_t2v_high_noise_14B_fp16.safetensors is on this machine" in notice for notice in job.notices)
    entry = Catalogue(shoehorn.home, "auto").entry(T2V)
    assert set(entry.downloads) - set(entry.missing) == {wanted}
    assert wanted not in Catalogue(shoehorn.home, "fp8").entry(T2V).downloads


def test_removing_a_model_keeps_what_another_whole_edition_needs(tmp_path, monkeypatch):
    models = Catalogue(Home(tmp_path), "auto")
    small, fp8, _ = models.editions(T2V)
    held = {*models.editions(FIVE_B)[0].downloads, *fp8.downloads}
    monkeypatch.setattr(hub_cache, "find", lambda download: tmp_path if download in held else None)
    monkeypatch.setattr(hub_cache, "delete", lambda download: held.discard(download) or download.nbytes)
    assert models.remove(FIVE_B) >= 9_999_658_848 + 1_409_400_960
    assert (held, models.entry(T2V).missing) == (set(fp8.downloads), ())
    assert (small.edition, fp8.edition) == ("Smallest download", "FP8")
    models.remove_edition(T2V)  # The smallest one, which is not there.
    assert held == set(fp8.downloads)
    models.remove(T2V)
    assert held == set()
    assert [each.edition for each in models.editions("cosmos3-nano")] == ["Smallest download", "16-bit"]
