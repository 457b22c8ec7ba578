"""The card classes' presets, the user's own, and the nearest job that fits."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from PIL import Image

import presets
from backends.adapters import MODELS, adapter_for, parse_request
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import Plan
from backends.errors import BadInput
from backends.jobs.planning import plan_task, prepare
from backends.jobs.queue.studio import Studio
from backends.store.home import Home
from backends.store.user_presets import Presets
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main

TIGHT_BUDGETS_GIB = {"8gb": 4.9}
"""What is left to torch when a desktop leaves 5.5 GiB free."""


@pytest.fixture(scope="module")
def footage(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """One whole chunk of a wide video."""
    folder = tmp_path_factory.mktemp("footage")
    for number in range(93):
        Image.new("RGB", (64, 36)).save(folder / f"{number:02d}.png")
    return folder


def plan(fields: dict[str, Any], options: MemoryOptions, footage: Path, home: Path) -> Plan:
    plainest = adapter_for(fields["model"]).plainest_request(fields["model"], footage / "00.png")
    request = parse_request(plainest | ({"video": str(footage)} if "video" in plainest else {}) | fields, home)
    return plan_task(prepare(request, options, Home(home)), options, nominal_machine(options)).plan


@pytest.mark.parametrize("name", presets.card_classes())
def test_a_preset_plans_every_model_and_its_defaults_take_minutes(name: str, footage: Path, tmp_path: Path) -> None:
    card = presets.card_classes()[name]
    for model in MODELS:
        planned = plan({"model": model}, MemoryOptions(name), footage, tmp_path)
        assert planned.fits, model
    assert list(card.defaults) == ["video", "transfer", "music"]
    for tab, fields in card.defaults.items():
        planned = plan(dict(fields), MemoryOptions(name, budget_gib=TIGHT_BUDGETS_GIB.get(name)), footage, tmp_path)
        assert (planned.fits, planned.quantization) == (True, "none"), tab
        assert planned.seconds < 45 * 60, tab


def test_a_saved_preset_reads_alike_however_it_is_spelt_and_serves_the_command_line(tmp_path, capsys):
    store, options = Presets(tmp_path), MemoryOptions("8gb", "disk", "int8", 5.5)
    video = {"model": "wan22-ti2v-5b", "width": "640", "prompt": "private"}
    saved = store.save(" 我的  Laptop ", options, {"video": video}, "fast")
    assert (saved.options, saved.speed) == (options, "fast")
    assert saved.defaults == dict(presets.card_classes()["8gb"].defaults, video={"model": video["model"], "width": 640})
    text = saved.path.read_text("utf-8")
    saved.path.unlink()
    for encoding, spelling in (("utf-8-sig", text.replace("\n", "\r\n")), ("utf-16", text.upper())):
        saved.path.with_suffix(".TOML").write_bytes(spelling.encode(encoding))
        assert replace(store.get("我的 LAPTOP"), path=saved.path) == saved

    (tmp_path / "fox.json").write_text('{"model": "wan22-ti2v-5b", "prompt": "a fox"}')
    words = ["plan", str(tmp_path / "fox.json"), "--json", "--home", str(tmp_path), "--offload", "stream", "--preset"]
    assert main(parse_arguments([*words, "我的 Laptop"])) == 0
    planned = json.loads(capsys.readouterr().out)
    assert [planned[key] for key in ("budget_gib", "offload", "quantization")] == [5.5, "stream", "int8"]
    store.delete("我的 laptop")
    assert main(parse_arguments([*words, "我的 Laptop"])) == 2
    for name in ("", "../up", "NUL", "8 GB", "x" * 41):
        with pytest.raises(BadInput, match=r"(?i)name"):
            store.save(name, options, {})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = ", "Invalid value"),
        ("card = '8gb'", '"version" is missing'),
        ("version = 2\nnew = 1", "newer Shoehorn"),
        ("version = 1\nofload = 'disk'", 'Did you mean "offload"'),
        ("version = 1\nspeed = 'quick'", '"speed"'),
        ("version = 1\nbudget_gib = -1", "above 0"),
        ("version = 1\ndefaults.video = {checkpoint = 'x'}", 'cannot set "checkpoint"'),
        ("version = 1\ndefaults.video = {model = 'yue2-3b'}", "not a model for video"),
        ("version = 1\ndefaults.transfer = {resolution = 9}", '"resolution"'),
    ],
)
def test_a_damaged_preset_is_named_and_the_others_still_work(tmp_path, text, words):
    store = Presets(tmp_path)
    store.save("good", MemoryOptions(), {}).path.with_stem("bad").write_text(text)
    sound, [problem] = store.all()
    assert (sound[-1].name, "bad.toml is damaged" in problem, words in problem) == ("good", True, True)
    with pytest.raises(BadInput, match="Correct or delete it"):
        store.save("Bad", MemoryOptions(), {})


@pytest.mark.parametrize(
    ("fields", "larger"),
    [
        ({"model": "wan22-t2v-a14b", "prompt": "a", "frames": 241}, {"frames": 4, "width": 32, "height": 32}),
        ({"model": "cosmos-transfer25", "prompt": "a", "video": "."}, {"chunk_frames": 4}),
        ({"model": "yue2-3b", "style": "a", "lyrics": "", "max_minutes": 12}, {"max_minutes": 0.25}),
    ],
)
def test_the_fix_is_the_nearest_size_or_length_that_fits(tmp_path, footage, monkeypatch, fields, larger):
    monkeypatch.chdir(footage)
    monkeypatch.setattr(
        "backends.jobs.queue.studio.survey", lambda _: None
    )  # So that the preset's machine is planned for.
    studio = Studio(Home(tmp_path), MemoryOptions())
    least = studio.plan(fields, MemoryOptions("8gb", budget_gib=0.01)).plan.vram_bytes / 2**30
    options = MemoryOptions("8gb", "none", budget_gib=0.85 * least)
    fix = studio.nearest_fit(fields, options)
    options, mended = replace(options, **fix.memory), fields | fix.fields
    assert (fix.memory, studio.plan(mended, options).plan.fits) == ({"offload": "auto"}, True)
    step_up = {name: mended[name] + step for name, step in larger.items() if name in fix.fields}
    if resolution := fix.fields.get("resolution"):
        step_up["resolution"] = {"256": "512", "512": "480", "480": "720"}[resolution]
    assert not studio.plan(mended | step_up, options).plan.fits
    assert studio.nearest_fit(mended, options) is None
    if "max_minutes" in fields:
        assert studio.nearest_fit(fields, replace(options, budget_gib=0.01)) is None
