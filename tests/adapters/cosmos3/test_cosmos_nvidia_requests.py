"""Requests in the shape of NVIDIA's files, with our own words and footage."""

import json

import pytest
from PIL import Image

from backends.errors import BadInput
from backends.media.video import write_frames
from tests.support.cosmos import EDGE
from tests.support.transfer import moving_blocks

ROBOT = {"domain_name": "bridge_orig_lerobot", "image_size": 480, "fps": 5, "view_point": "ego_view"}
ROBOT |= {"action_chunk_size": 4, "vision_path": "in/video.mp4", "action_path": "moves.json", "extra": {"a": 1}}
SPEC = {
    "name": "transfer_edge", "model_mode": "video2video", "resolution": "720", "aspect_ratio": "16,9",
    "num_frames": 121, "fps": 30, "shift": 10.0, "num_steps": 50, "seed": 2026, "num_video_frames_per_chunk": 121,
    "num_conditional_frames": 1, "num_first_chunk_conditional_frames": 0, "share_vision_temporal_positions": True,
    "negative_metadata_mode": "none", "negative_prompt_keep_metadata": False, "guidance": 3.0, "control_guidance": 1.5,
    "negative_prompt_file": "negative.json", "prompt_path": "prompt.json", "prompt": None,
    "blur": {"control_path": "in/video.mp4", "preset_blur_strength": "low"},
}  # fmt: skip


@pytest.fixture
def plan(shoehorn, tmp_path):
    write_frames(moving_blocks(6, (64, 48)), tmp_path / "in", "h264", 30)
    Image.new("RGB", (64, 48)).save(tmp_path / "First.PNG")
    (tmp_path / "moves.json").write_text(json.dumps([[0.5] * 10] * 4))
    (tmp_path / "prompt.json").write_text('{\n  "context": "a kite"\n}')
    (tmp_path / "negative.json").write_text('{\n  "lighting": "flat"\n}')
    return lambda request: shoehorn.plan({"prompt": "a kite"} | request)


def test_each_mode_takes_nvidias_defaults(plan):
    cases = [
        ({"model_mode": "text2video"}, {"width": 1280, "height": 720, "frames": 189, "steps": 35, "sound": False}),
        ({"model_mode": "text2image"}, {"width": 960, "height": 960, "frames": 1, "steps": 50, "guidance": 4}),
        (
            {"model_mode": "image2video", "vision_path": "First.PNG", "enable_sound": True},
            {"width": 1280, "sound": True},
        ),
        ({"model_mode": "video2video", "vision_path": "in/video.mp4"}, {"video_keep": "first", "height": 720}),
        (
            {"model_mode": "text2video", "resolution": "480", "aspect_ratio": "9,16", "num_frames": 58},
            {"width": 480, "height": 832, "frames": 61},
        ),
        ({"model_mode": "text2video", "num_frames": 58.0}, {"frames": 61}),
        (ROBOT | {"model_mode": "forward_dynamics", "action_chunk_size": "4"}, {"frames": 5}),
        ({"model_mode": "text2video", "model": EDGE}, {"width": 832, "frames": 121, "steps": 20, "shift": 8}),
        (ROBOT | {"model_mode": "forward_dynamics"}, {"frames": 5, "fps": 5, "steps": 30, "guidance": 1, "width": 64}),
        ({"model_mode": "wam", "domain_name": "av", "vision_path": "First.PNG"}, {"frames": 17, "fps": 24}),
        (
            SPEC,
            {"chunk_frames": 121, "steps": 50, "negative_metadata": False, "negative_prompt": '{"lighting": "flat"}'}
            | {"prompt": '{"context": "a kite"}', "width": 1280, "max_frames": 5000},
        ),
    ]
    for request, expected in cases:
        filled = plan(request).task.request
        assert {name: getattr(filled, name) for name in expected} == expected
    assert filled.controls.vis.strength == "low"


def test_what_has_no_effect_is_said(plan):
    job = plan(ROBOT | {"model_mode": "inverse_dynamics"})
    assert job.task.request.actions.mode == "inverse_dynamics"
    assert 'These fields have no effect here: "action_path", "extra".' in job.notices


def test_what_cannot_be_followed_is_refused_by_name(plan):
    address = "https://example.com/a.mp4"
    cases = [
        ({"model_mode": "video2video", "vision_path": address}, '"vision_path" is an address, https://example'),
        (ROBOT | {"model_mode": "forward_dynamics", "action_path": address}, '"action_path" is an address'),
        (SPEC | {"blur": {"control_path": address}}, r'"blur\.control_path" is an address'),
        (SPEC | {"guidance_interval": [0, 500]}, '"guidance_interval" is'),
        ({"model_mode": "reasoner"}, "language model"),
        ({"model_mode": "text2vid"}, 'Did you mean "text2video"'),
        ({"model_mode": "image2video"}, 'Add "vision_path"'),
        ({"model_mode": "text2video", "aspect_ratio": "21,9"}, '"aspect_ratio"'),
        ({"model_mode": "wam", "vision_path": "First.PNG"}, 'Add "domain_name"'),
        (ROBOT | {"model_mode": "forward_dynamics", "action_chunk_size": 8}, "has 4 actions"),
    ]
    for request, words in cases:
        with pytest.raises(BadInput, match=words):
            plan(request)
