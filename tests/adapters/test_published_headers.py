"""Full-size files without weights, whose names and shapes are provably those of the published checkpoints."""

import hashlib
import itertools
from functools import partial

import pytest

from backends.adapters.components.wan_vae import VAE_21, VAE_22
from backends.adapters.wan.config import TextConfig
from backends.adapters.wan.variants import VARIANTS
from backends.adapters.yue2.config import OobleckConfig, stored_vae_name
from backends.adapters.yue2.config import TransformerConfig as SongConfig
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.jobs.planning import plan_task
from backends.store.examination import examine
from tests.support import files, spellings
from tests.support.jobs import FIVE_B, I2V, T2V

WAN_21 = ("wan21-t2v-14b", "wan21-t2v-1.3b")


def transformer(model):
    return VARIANTS[model].transformer.shapes(), spellings.original_transformer


def vae(config):
    return config.encoder_shapes() | config.decoder_shapes(), partial(spellings.original_vae, is_22=config is VAE_22)


def song_vae():
    """The file also holds the encoder, which no job reads. It mirrors the decoder, and puts out means and scales."""
    decoder = OobleckConfig().decoder()
    shapes = {stored_vae_name(name): shape for name, shape in decoder.shapes().items()}
    shapes |= {name: shape[1:2] for name, shape in shapes.items() if name.endswith(("alpha", "beta"))}

    def conv(layer, *shape):
        parts = {"weight_v": shape, "weight_g": (shape[0], 1, 1), "bias": shape[:1]}
        shapes.update({f"encoder.layers.{layer}.{part}": each for part, each in parts.items()})

    def snake(layer, channels):
        shapes.update({f"encoder.layers.{layer}.{part}": (channels,) for part in ("alpha", "beta")})

    conv(0, decoder.width, decoder.speakers, 7)
    for block, (outputs, inputs, stride) in enumerate(reversed(decoder.stages()), 1):
        for unit, (place, kernel) in itertools.product(range(3), ((0, 7), (2, 1))):
            snake(f"{block}.layers.{unit}.layers.{place}", inputs)
            conv(f"{block}.layers.{unit}.layers.{place + 1}", inputs, inputs, kernel)
        snake(f"{block}.layers.3", inputs)
        conv(f"{block}.layers.4", outputs, inputs, 2 * stride)
    snake(7, outputs)
    conv(8, 2 * decoder.latent_channels, outputs, 3)
    return shapes, str


# The checksums are those in configs/model_configs.py of diffsynth 2.1.12, which made them from the real files.
PUBLISHED = {
    "5b": ("1f5ab7703c6fc803fdded85ff040c316", transformer(FIVE_B), "transformer", {FIVE_B}),
    "t2v": ("aafcfd9672c3a2456dc46e1cb6e52c70", transformer(T2V), "transformer", {T2V, WAN_21[0]}),
    "i2v": ("5b013604280dd715f8457c6ed6d6a626", transformer(I2V), "transformer", {I2V}),
    "1.3b": ("9269f8db9040a9d860eaca435be61814", transformer(WAN_21[1]), "transformer", {WAN_21[1]}),
    "vae 2.1": ("ccc42284ea13e1ad04693284c7a09be6", vae(VAE_21), "vae", {T2V, I2V, *WAN_21}),
    "vae 2.2": ("e1de6c02cdac79f8b739f4d3698cd216", vae(VAE_22), "vae", {FIVE_B}),
    "umt5": (
        "9c8818c2cbea55eca56c7b447df170da",
        (TextConfig().shapes(), spellings.original_text),
        "text_encoder",
        {FIVE_B, T2V, I2V, *WAN_21},
    ),
    "yue2": ("bbf2429c299689138aaea6cd6a9b80ab", (SongConfig().shapes(), str), "transformer", {"yue2-3b"}),
    "yue2 vae": ("2c8808833766c8bb497b44aaa90bfb45", song_vae(), "vae", {"yue2-3b"}),
}


def shapes_of(name):
    shapes, spell = PUBLISHED[name][1]
    return {spell(key): shape for key, shape in shapes.items()}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    return {name: files.write_header_only(folder / f"{name}.safetensors", shapes_of(name)) for name in PUBLISHED}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_layout_is_recognised(paths, name):
    checksum, _, kind, models = PUBLISHED[name]
    keys = [each for key, shape in shapes_of(name).items() for each in (key, f"{key}:{'_'.join(map(str, shape))}")]
    assert hashlib.md5(",".join(sorted(keys)).encode()).hexdigest() == checksum
    listed = examine(paths[name])
    assert (listed.reason, listed.kinds, set(listed.models)) == ("", (kind,), models)


@pytest.mark.parametrize(
    ("model", "name"), [(FIVE_B, "5b"), (T2V, "t2v"), (I2V, "i2v"), (WAN_21[0], "t2v"), (WAN_21[1], "1.3b")]
)
def test_wans_files_are_planned_for_an_8_gb_card(shoehorn, paths, pictures, model, name):
    own = dict.fromkeys(VARIANTS[model].experts, paths[name])
    own |= {"text_encoder": paths["umt5"], "vae": paths["vae 2.2" if model == FIVE_B else "vae 2.1"]}
    request = {"model": model, "prompt": "a fox", "files": {field: str(path) for field, path in own.items()}}
    task = shoehorn.plan(request | ({"image": pictures["image"]} if model == I2V else {})).task
    options = MemoryOptions("8gb")
    assert plan_task(task, options, nominal_machine(options)).plan.fits
    assert [download.name for download in task.downloads] == ["tokenizer/tokenizer.json"]
    assert {expert.config for expert in task.components.experts.values()} == {VARIANTS[model].transformer}


def test_yue2s_files_are_planned_for_an_8_gb_card(shoehorn, paths, yue2, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "qwen.tiktoken").write_bytes((yue2.folder / "qwen.tiktoken").read_bytes())
    request = {"style": "folk", "lyrics": "la", "checkpoint": str(tmp_path)}
    task = shoehorn.plan(request | {"files": {"transformer": str(paths["yue2"]), "vae": str(paths["yue2 vae"])}}).task
    options = MemoryOptions("8gb")
    assert plan_task(task, options, nominal_machine(options)).plan.fits
    assert task.components.model.file.path == paths["yue2"]
    assert (task.components.vae.config, task.downloads) == (OobleckConfig().decoder(), ())
