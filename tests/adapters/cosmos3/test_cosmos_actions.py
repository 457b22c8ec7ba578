"""Forward dynamics, inverse dynamics and policy: against the stock pipeline, and with bad input."""

import json

import numpy as np
import pytest
import torch
from diffusers import CosmosActionCondition
from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as stock
from PIL import Image

from backends.adapters.cosmos3 import reference, sizes
from backends.adapters.cosmos3.actions.domains import ALIASES, DOMAINS
from backends.adapters.cosmos3.components import ACTION_HEADS, NF4
from backends.errors import BadInput, Cancelled
from backends.store import hub_cache
from tests.support.cosmos import (
    EDGE,
    as_nvidia_samples,
    as_published_nf4,
    in_every_offload_mode,
    reference_cosmos,
    run_reference_cosmos,
)
from tests.support.hub import using_hub
from tests.support.jobs import Recorder, error
from tests.support.transfer import moving_blocks, save_frames

FOOTAGE = moving_blocks(9, (100, 52))
ROWS = np.random.default_rng(0).normal(size=(8, 10)).round(3).tolist()


@pytest.fixture(autouse=True)
def _small_canvases(monkeypatch):
    """A quarter of the smallest class's sides, here and in diffusers, since the whole canvas is encoded."""
    monkeypatch.setitem(sizes.SIZES, "256", ((80, 48), (80, 64), (64, 64)))
    bins = {str(height / width): (height, width) for width, height in sizes.sizes_by_ratio("256").values()}
    monkeypatch.setitem(stock._ACTION_RESOLUTION_BINS, "256", bins)


@pytest.fixture
def act(ask, edge, tmp_path):
    video = save_frames(tmp_path / "footage", FOOTAGE)
    (tmp_path / "moves.json").write_text(json.dumps(ROWS))

    def make(mode="forward_dynamics", actions=None, **fields):
        own = {"mode": mode, "domain": "umi", "resolution": 256}
        own |= {"file": "moves.json"} if mode == "forward_dynamics" else {}
        usual = {"model": EDGE, "checkpoint": edge, "video": video, "width": None, "height": None, "fps": 5, "steps": 3}
        return ask(**usual | fields, actions=own | (actions or {}))

    return make


def from_stock(pipeline, request, frames=FOOTAGE, rows=None):
    actions = request["actions"]
    condition = CosmosActionCondition(
        actions["mode"],
        request["frames"] - 1,
        actions["domain"],
        256,
        torch.tensor(rows) if rows else None,
        video=[Image.fromarray(frame) for frame in frames],
        view_point=actions.get("view_point", "ego_view"),
    )
    fields = {name: value for name, value in request.items() if name not in ("frames", "image")}
    return run_reference_cosmos(pipeline, fields, action=condition)


def actions_of(job):
    return torch.tensor(json.loads((job.out / "actions.json").read_text())["actions"])


@pytest.mark.parametrize("mode", ["forward_dynamics", "inverse_dynamics", "policy"])
def test_each_mode_in_every_offload_mode(shoehorn, act, edge, mode):
    request = act(mode, {"view_point": "wrist_view"}, guidance=2)
    expected = from_stock(reference_cosmos(edge), request, rows=ROWS if mode == "forward_dynamics" else None)
    for job in in_every_offload_mode(shoehorn, request):
        assert job.latents.shape == expected.video.shape == (1, 48, 3, 2, 5)
        assert error(job.latents, expected.video) < 1e-4
        assert error(actions_of(job), expected.action[0] if expected.action else torch.tensor(ROWS)) < 1e-4
    assert job.result["outputs"][:3] == ["frames", "actions.json", "actions.csv"]
    assert job.result["actions"] == {"file": "actions.json", "mode": mode, "domain": "umi", "fps": 5, "count": 8}


def test_nano_with_sound_from_a_small_picture_under_nvidias_recipe(shoehorn, act, cosmos, tmp_path):
    picture = FOOTAGE[0, :32, :32]
    Image.fromarray(picture).save(tmp_path / "small.png")
    fields = {"model": "cosmos3-nano", "checkpoint": str(cosmos), "recipe": "official", "sound": True}
    request = act("policy", {"domain": "pusht"}, video=None, image="small.png", **fields)
    job = shoehorn.run(request)
    assert (job.result["request"]["guidance"], job.result["request"]["shift"]) == (1, 10)
    expected = from_stock(as_nvidia_samples(reference_cosmos(cosmos), 10.0), request | {"guidance": 1}, [picture])
    assert error(job.latents, expected.video) < 1e-4
    assert error(actions_of(job), expected.action[0]) < 1e-4


def test_compare_gives_stock_the_same_actions(shoehorn, act):
    task = shoehorn.plan(act(steps=1)).task
    made = reference.generate(task, reference.load(task, torch.float32))
    assert error(shoehorn.run(act(steps=1)).latents, made.latents) < 1e-4


def test_every_domain_of_diffusers_has_its_head_and_width():
    for name, width in stock._EMBODIMENT_TO_RAW_ACTION_DIM.items():
        domain = DOMAINS[ALIASES.get(name, name)]
        assert (domain.number, domain.widths) == (stock._EMBODIMENT_TO_DOMAIN_ID[name], (width,))


def test_found_actions_survive_an_interruption_and_can_be_followed(shoehorn, act, tmp_path):
    def stop(progress):
        if progress.phase == "decode":
            raise Cancelled

    request = act("policy", {"domain": "hand_pose"})
    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(stop), tmp_path / "job")
    resumed = shoehorn.run(request, out=tmp_path / "job")
    assert "denoise" not in resumed.result["seconds"]
    assert actions_of(resumed).equal(actions_of(shoehorn.run(request)))
    following = act(actions={"domain": "hand_pose", "file": "job/actions.csv"}, frames=None)
    assert torch.tensor(shoehorn.plan(following).task.actions.rows).equal(actions_of(resumed))


def test_a_filled_in_request_is_the_same_job(shoehorn, act):
    request = act(actions={"domain": "av", "file": None, "camera_path": "turn_left"}, frames=None, fps=None)
    first = shoehorn.plan(request)
    assert (first.task.request.frames, first.task.request.fps) == (61, 10)
    again = shoehorn.plan(first.task.request.model_dump(mode="json"))
    assert (again.task.request, again.notices) == (first.task.request, first.notices)
    step = first.task.actions.rows[0]
    assert step[2] > 0 < step[5]  # Ahead, and with the signs of NVIDIA's own example of a left turn.


def test_missing_heads_are_fetched_or_named_but_never_made_up(shoehorn, act, cosmos, tmp_path):
    pipeline = as_published_nf4(cosmos, tmp_path / "nf4")
    request = act("policy", {"domain": "pusht"}, model="cosmos3-nano", checkpoint=str(tmp_path / "nf4"))
    with pytest.raises(BadInput, match="has no action heads"):
        shoehorn.plan(request)
    assert ACTION_HEADS in shoehorn.plan(request | {"checkpoint": None}).task.downloads
    assert ACTION_HEADS not in shoehorn.plan(request | {"checkpoint": None}, quantization="none").task.downloads
    job = shoehorn.run(request | {"actions": request["actions"] | {"heads": str(cosmos / "transformer")}})
    assert error(actions_of(job), from_stock(pipeline, request).action[0]) < 1e-4


def test_the_nf4_edition_gets_only_its_heads_from_nvidias_shards(shoehorn, act, cosmos, tmp_path, monkeypatch):
    reference = as_published_nf4(cosmos, tmp_path / "nf4")
    reference_cosmos(cosmos).transformer.save_pretrained(tmp_path / "official/transformer", max_shard_size="200KB")
    request = act("policy", {"domain": "pusht"}, model="cosmos3-nano", checkpoint=None)
    with using_hub(tmp_path, monkeypatch) as hub:
        hub.serve_folder(NF4, tmp_path / "nf4")
        hub.serve_folder(ACTION_HEADS.repo, tmp_path / "official")
        job = shoehorn.run(request)
        kept = {path.name for path in hub_cache.storage(ACTION_HEADS).glob("snapshots/**/*.safetensors")}
    assert kept == {"cosmos3_nano_action_heads.safetensors"}
    assert error(actions_of(job), from_stock(reference, request).action[0]) < 1e-4


@pytest.mark.parametrize(
    ("mode", "actions", "fields", "words"),
    [
        ("forward_dynamics", {"domain": "av"}, {}, "has 10 numbers in each action, and av has 9"),
        ("forward_dynamics", {}, {"frames": 17}, 'has 8 actions, which span 9 frames, but "frames" is 17'),
        ("forward_dynamics", {"domain": "droid"}, {}, 'unknown. Did you mean "droid_lerobot"'),
        ("forward_dynamics", {"file": None}, {}, "needs actions to follow"),
        ("forward_dynamics", {"file": "none.csv"}, {}, r"none\.csv"),
        ("forward_dynamics", {"file": None, "camera_path": "left"}, {}, "moves a camera or a car, not umi"),
        ("policy", {"file": "moves.json"}, {}, "finds the actions itself"),
        ("policy", {}, {"frames": 11}, "10 actions, and the model takes a multiple of 4"),
        ("policy", {}, {"video": None}, "starts from a picture"),
        ("policy", {"domain": "libero"}, {}, "only as forward_dynamics"),
        ("policy", {}, {"sound": True}, 'Edge makes no "sound"'),
        ("policy", {}, {"shots": [{}]}, 'one clip. Leave out "shots"'),
        ("policy", {}, {"model": "cosmos3-nano"}, 'is Cosmos 3 Edge.*"cosmos3-edge"'),
        ("inverse_dynamics", {}, {"frames": 13}, "has 9 frames, and 12 actions span 13"),
        ("inverse_dynamics", {}, {"video": None, "image": "a.png"}, "reads a clip"),
    ],
)
def test_bad_input(shoehorn, act, mode, actions, fields, words):
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(act(mode, actions, **fields))


def test_a_domain_that_is_wider_than_the_heads(shoehorn, act, cosmos):
    with pytest.raises(BadInput, match="no action head for umi"):
        shoehorn.plan(act(model="cosmos3-nano", checkpoint=str(cosmos)))
