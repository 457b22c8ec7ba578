"""`vary`, planning a whole batch, and the scores of what it made."""

import itertools
import json
import random
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from backends.adapters.paths import PathAllowlist, restricted_to
from backends.errors import BadInput
from backends.jobs.batch import contact_sheet, forecast
from backends.jobs.batch.items import folder_items, read_items
from backends.media.video import write_frames
from tests.support.batches import lines_of, run_batch, write_lines
from tests.support.checkpoints import random_picture
from tests.support.jobs import FIVE_B
from tests.support.transfer import TRANSFER, moving_blocks, save_frames, transfer_request
from ui.cli.arguments import parse_arguments
from ui.cli.commands import main

WAN = {"model": FIVE_B, "prompt": "a fox"}


def items_of(folder, *lines, template=None):
    if template:
        (folder / "template.json").write_text(json.dumps(template))
    return read_items(write_lines(folder / "a.jsonl", lines), template and folder / "template.json")


def test_vary_makes_each_combination_once_with_the_key_of_that_line(tmp_path):
    values = {"seed": [1, 2, 3], "prompt": ["rain", "雪 at night"], "steps": [4, 8], "speed": ["exact", "fast"]}
    for seed in range(20):
        chance = random.Random(seed)
        vary = {
            name: values[name][: chance.randint(1, 3)] for name in chance.sample(list(values), chance.randint(0, 4))
        }
        varied = items_of(tmp_path, WAN | {"Vary": vary})
        lines = [WAN | dict(zip(vary, each, strict=True)) for each in itertools.product(*vary.values())]
        assert sorted(item.key for item in varied) == sorted(item.key for item in items_of(tmp_path, *lines))
        assert len({item.name for item in varied}) == len(lines)
        assert all(item.varied == {name: item.request[name] for name in vary} for item in varied)


def test_a_clips_items_follow_one_another_under_telling_names(tmp_path):
    vary = {"seed": [7, 8], "prompt": ["{prompt}, in rain", "snow"], "video": ["clips\\a.mp4", "b.mp4"]}
    items = items_of(tmp_path, {"model": TRANSFER, "name": "x", "prompt": "a road", "vary": vary})
    takes = ["prompt1_seed7", "prompt1_seed8", "prompt-snow_seed7", "prompt-snow_seed8"]
    assert [item.name for item in items] == [f"x_{clip}_{take}" for clip in "ab" for take in takes]
    assert [item.request["prompt"] for item in items[1:3]] == ["a road, in rain", "snow"]
    assert items[0].notices == ()
    long_names = [item.name for item in items_of(tmp_path, WAN | {"name": "n" * 99, "vary": {"seed": [7, 8]}})]
    assert [(len(name), name[-6:]) for name in long_names] == [(60, "_seed7"), (60, "_seed8")]


def test_vary_reaches_into_objects_and_lists_and_replaces_whole_values(tmp_path):
    request = {"model": TRANSFER, "video": "a.mp4", "Controls": {"edge": {"threshold": "low"}}}
    for vary in ({"controls.Edge.weight": [0.5, 1]}, {"controls": {"edge": {"weight": [0.5, 1]}}}):
        edges = [item.request["controls"]["edge"] for item in items_of(tmp_path, request | {"vary": vary})]
        assert [(edge["weight"], edge["threshold"]) for edge in edges] == [(0.5, "low"), (1, "low")]
    [item] = items_of(tmp_path, request | {"vary": {"controls": [{"depth": {}}]}})
    assert [name for name, control in item.request["controls"].items() if control] == ["depth"]
    items = items_of(tmp_path, WAN | {"loras": [{"path": "a"}, {"path": "b"}], "vary": {"loras.1.strength": [0.5, 2]}})
    assert [[lora["strength"] for lora in item.request["loras"]] for item in items] == [[1, 0.5], [1, 2]]


def test_a_line_and_its_template_share_vary_and_each_has_its_own_folder(tmp_path):
    (tmp_path / "lines").mkdir()
    random_picture(tmp_path / "a.png")
    (tmp_path / "template.json").write_text(json.dumps(WAN | {"vary": {"seed": [1, 2], "image": ["a.png"]}}))
    lines = [{"vary": {"steps": [3, 4]}}, {"vary": {"seed": [9]}}, {"vary": None}, {"seed": 5}]
    items = read_items(write_lines(tmp_path / "lines/a.jsonl", lines), tmp_path / "template.json")
    assert [item.request["seed"] for item in items] == [1, 2, 1, 2, 9, None, 1, 2]
    assert items[0].request["image"] == str(tmp_path / "a.png")
    assert items[-1].notices == ('The "seed" of line 4 of a.jsonl is not used, since "vary" sets it.',)


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ([1, 2], "must hold a list for each field"),
        ({"seed": 1}, '"vary.seed" must be a list'),
        ({"seed": []}, "at least one value"),
        ({"seed": [1], "Seed": [2]}, "twice"),
        ({"sead": [1]}, 'Did you mean "seed"'),
        ({"loras.0.strength": [1]}, 'has no "0" there'),
        ({"prompt.text": [1]}, 'has no "text" there'),
        ({"a." * 5000: [1]}, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_vary_refuses_its_own_line(tmp_path, vary, words):
    bad, good = items_of(tmp_path, WAN | {"vary": vary}, WAN)
    assert words in bad.problem
    assert good.problem is None


def test_too_many_combinations_are_refused_before_any_is_made(tmp_path):
    with pytest.raises(BadInput, match="over the limit of 100,000"):
        items_of(tmp_path, WAN | {"vary": {name: list(range(1000)) for name in ("seed", "steps", "fps", "frames")}})


def test_a_picture_is_the_clip_of_a_model_that_takes_no_first_frame(tmp_path):
    picture = random_picture(tmp_path / "a.png")
    for template, field in ((WAN, "image"), ({"model": TRANSFER}, "video"), ({"model": "finish"}, "video")):
        [item] = folder_items(tmp_path, template, tmp_path)
        assert (item.problem, item.request[field]) == (None, picture)


def test_a_visitors_folder_leads_nowhere_else(tmp_path):
    (tmp_path / "open").mkdir()
    random_picture(tmp_path / "open/a.png")
    template = WAN | {"vary": {"last_image": [random_picture(tmp_path / "private.png")]}}
    with restricted_to(PathAllowlist([tmp_path / "open"], ())):
        [item] = folder_items(tmp_path / "open", template, tmp_path)
    assert "not open to a shared page" in item.problem
    with pytest.raises(BadInput, match="Cannot read the folder"):
        folder_items(tmp_path / "missing", WAN, tmp_path)


@pytest.fixture
def dataset(transfer, tmp_path):
    """Two clips, and a template for two seeds of each."""
    write_frames(moving_blocks(5, (32, 16)), tmp_path / "clips", "h264", 10, name="a")
    save_frames(tmp_path / "clips/b", moving_blocks(5, (32, 16), seed=1))
    template = transfer_request(transfer, "", width=32, height=16, chunk_frames=5, steps=1, guidance=0)
    (tmp_path / "template.json").write_text(json.dumps(template | {"vary": {"seed": [1, 2]}}))
    return tmp_path / "clips", tmp_path / "out", tmp_path / "template.json"


@pytest.fixture
def plan_batch(tmp_path, capsys):
    def plan(*arguments):
        status = main(parse_arguments(["batch", *map(str, arguments), "--plan", "--home", str(tmp_path / "home")]))
        printed = capsys.readouterr().out
        return status, json.loads(printed) if "--json" in arguments else printed

    return plan


def test_a_dataset_is_planned_made_scored_and_shown(shoehorn, dataset, plan_batch):
    clips, out, template = dataset
    arguments = [clips, "--template", template, "--out", out, "--device", "cpu", "--json"]
    status, plan = plan_batch(*arguments)
    assert (status, plan["planned"], out.exists()) == (0, 4, False)

    assert run_batch(shoehorn, *dataset) == {"done": 4}
    lines = lines_of(out)
    assert [line["name"] for line in lines] == [item["name"] for item in plan["items"]]
    results = [json.loads((out / line["name"] / "result.json").read_text()) for line in lines]
    assert [line["structure"] for line in lines] == [result["structure"] for result in results]
    assert len([path for path in shoehorn.home.cache.glob("controls/edge-*") if path.is_dir()]) == 2
    assert not any("controls" in result["seconds"] for result in results[1::2])

    worst = min(lines, key=lambda line: line["structure"]["score"])
    with Image.open(out / "worst.png") as picture:
        assert json.loads(picture.info["Comment"])["items"][0] == worst["name"]
        sheet = picture.copy()
    frame = worst["structure"]["worst_frame"]
    source = moving_blocks(5, (32, 16), seed=int(worst["name"][0] == "b"))[frame]
    made = np.array(Image.open(out / worst["outputs"][0] / f"{frame:05d}.png"))
    width, height = contact_sheet.FRAME_SIZE
    top = contact_sheet.GAP + contact_sheet.CAPTION_HEIGHT + (height - width // 2) // 2
    for side, expected in enumerate((source, made)):
        left = contact_sheet.GAP + side * width
        shown = np.array(sheet.crop((left, top, left + width, top + width // 2)).resize((32, 16), Image.Resampling.BOX))
        assert np.corrcoef(shown.ravel(), expected.ravel())[0, 1] > 0.9

    assert plan_batch(*arguments)[1]["skipped"] == 4
    with Image.open(out / "worst.png") as picture:
        tag = picture.info["Comment"]
    contact_sheet.save_image(255 - np.array(sheet), out / "worst.png", tag)  # As an editor that keeps tags saves it.
    marked = (out / "worst.png").read_bytes()
    for _ in range(2):
        assert run_batch(shoehorn, *dataset) == {"skipped": 4}
    assert (out / "worst.png").read_bytes() == marked
    assert sorted(path.name for path in out.glob("*.png")) == ["worst-2.png", "worst.png"]


def test_a_plan_of_a_batch_is_its_items_plans_with_shared_work_once(tmp_path, plan_batch, capsys):
    request = WAN | {"format": "png", "width": 832, "height": 480, "frames": 33}
    (tmp_path / "one.json").write_text(json.dumps(request))
    main(parse_arguments(["plan", str(tmp_path / "one.json"), "--json", "--preset", "8gb", "--home", str(tmp_path)]))
    alone = json.loads(capsys.readouterr().out)
    text = next(phase["seconds"] for phase in alone["phases"] if phase["name"] == "text")
    source = write_lines(tmp_path / "a.jsonl", [request | {"vary": {"seed": list(range(500))}}])
    with mock.patch.object(forecast, "plan_task", wraps=forecast.plan_task) as planning:
        status, plan = plan_batch(source, "--preset", "8gb", "--json")
    assert (status, plan["planned"], planning.call_count) == (0, 500, 2)
    assert plan["seconds"] == pytest.approx(500 * alone["seconds"] - 499 * text, abs=1)
    assert (plan["download_gib"], plan["peak_vram_gib"]) == (alone["download_gib"], alone["peak_vram_gib"])
    assert 0.3 < plan["disk_gib"] * 2**30 / (500 * 33 * 832 * 480 * 3) < 1


def test_a_plan_of_a_batch_names_every_refusal_and_a_small_disk(tmp_path, plan_batch, monkeypatch):
    monkeypatch.setattr(forecast, "disk_free_bytes", lambda _: 10**6)
    lines = [WAN, "{broken", WAN | {"image": "gone.png", "vary": {"seed": [1, 2, 3]}}, WAN | {"frames": 2001}]
    status, text = plan_batch(write_lines(tmp_path / "a.jsonl", lines), "--preset", "6gb")
    assert status == 2
    assert text.startswith("1 to run, 0 done before, 5 refused.")
    assert text.count("gone.png") == 1
    for words in ("not fit on the disk", "not valid JSON", "line 3 of a.jsonl: 3 items", "does not fit", ": 0004"):
        assert words in text


def test_one_job_cannot_have_vary(tmp_path, capsys):
    (tmp_path / "a.json").write_text(json.dumps(WAN | {"vary": {"seed": [1]}}))
    assert main(parse_arguments(["plan", str(tmp_path / "a.json"), "--home", str(tmp_path)])) == 2
    assert "Give the file to `batch`" in capsys.readouterr().err
