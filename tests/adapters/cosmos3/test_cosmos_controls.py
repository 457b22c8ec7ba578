"""Video to video: against diffusers' modular pipeline, and with NVIDIA's text and its weights for several controls."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_cosmos3
from PIL import Image

from backends.adapters.cosmos3 import reference
from backends.engine import video_attention
from backends.errors import BadInput, Cancelled
from tests.support.cosmos import EDGE, in_every_offload_mode, nvidias_scheduler, reference_cosmos
from tests.support.guardrail import GuardrailDouble
from tests.support.jobs import Recorder, Shoehorn, error
from tests.support.transfer import moving_blocks, save_frames


@pytest.fixture
def restyle(ask, tmp_path):
    """For a source of 11 frames, which makes two whole chunks and a short one."""
    usual = {"video": save_frames(tmp_path / "source", moving_blocks(11, (80, 48))), "controls": {"edge": {}}}
    usual |= {"frames": None, "chunk_frames": 5, "steps": 2, "guidance": 3, "negative_prompt": "flat", "fps": 16}
    return lambda **fields: ask(**usual | fields)


def supplied(tmp_path, name, seed, count=11, size=(80, 48)):
    frames = moving_blocks(count, size, seed)
    return {"video": save_frames(tmp_path / name, frames)}, [Image.fromarray(frame) for frame in frames]


def exported(job, name):
    return [Image.open(path) for path in sorted((job.out / f"control_{name}").iterdir())]


def from_stock(pipeline, request, controls, output="videos"):
    modular = reference.modular_pipeline(pipeline)
    modular.set_progress_bar_config(disable=True)
    return modular(
        prompt=request["prompt"],
        negative_prompt=request["negative_prompt"],
        control_videos=controls,
        width=request["width"],
        height=request["height"],
        fps=request["fps"],
        num_inference_steps=request["steps"],
        guidance_scale=request["guidance"],
        control_guidance=request.get("control_guidance", 1.0),
        num_video_frames_per_chunk=request["chunk_frames"],
        num_conditional_frames=request.get("overlap", 1),
        generator=torch.Generator("cpu").manual_seed(request["seed"]),
        output_type="np",
        output=output,
    )


def test_one_chunk_in_every_offload_mode(shoehorn, restyle, cosmos, tmp_path):
    control, frames = supplied(tmp_path, "map", 1, count=7, size=(120, 72))
    request = restyle(video=None, controls={"wsm": control}, chunk_frames=9, control_guidance=1.5)
    expected = from_stock(reference_cosmos(cosmos), request, {"wsm": frames}, "latents")
    for job in in_every_offload_mode(shoehorn, request):
        assert error(job.latents, expected[:, :, :2]) < 1e-4
    assert job.result["passes"] == {"run": 6, "skipped": 0}
    assert job.result["structure"]["against"] == "control_wsm"


@pytest.mark.parametrize(
    "fields", [{"control_guidance": 2}, {"model": EDGE, "chunk_frames": 9, "overlap": 5, "guidance": 1}]
)
def test_several_controls_over_several_chunks(shoehorn, restyle, edge, tmp_path, fields):
    depth, frames = supplied(tmp_path, "depth", 2)
    request = restyle(controls={"depth": depth, "vis": {}, "edge": {}}, **fields)
    request |= {"checkpoint": edge} if request["model"] == EDGE else {}
    job = shoehorn.run(request, offload="disk", quantization="none", tight_phase="denoise")
    controls = {"edge": exported(job, "edge"), "blur": exported(job, "vis"), "depth": frames}
    expected = from_stock(reference_cosmos(request["checkpoint"]), request, controls) * 255
    assert job.result["chunks"] > 1
    assert expected.std() > 10
    assert np.abs(job.frames - expected).max() < 0.6


def test_compare_runs_the_same_chunks_through_stock(shoehorn, restyle):
    request = restyle(max_frames=7, steps=1, control_guidance=1.5)
    job = shoehorn.run(request)
    task = shoehorn.plan(request).task
    reference.check(task)
    assert error(job.latents, reference.generate(task, reference.load(task, torch.float32)).latents) < 1e-4
    with pytest.raises(BadInput, match='nothing like "crossfade"'):
        reference.check(shoehorn.plan(request | {"crossfade": True}).task)


def test_nvidias_recipe_weighs_the_controls_and_tells_the_model_of_them(shoehorn, restyle, cosmos, monkeypatch):
    """The stock pipeline, with NVIDIA's sigmas and with a mask for each control in place of its one attention."""
    request = restyle(recipe="official", controls={"edge": {"weight": 0.9}, "vis": {"weight": 0.3}}, max_frames=5)
    request |= {"control_guidance": 1.5}
    job = shoehorn.run(request)
    size = 2 * 2 * 3

    def attend(query, key, value, is_causal, **_):
        def masked(mask):
            heads = (each.transpose(1, 2) for each in (query, key, value))
            return F.scaled_dot_product_attention(*heads, mask, is_causal=is_causal, enable_gqa=True).transpose(1, 2)

        if is_causal or query.shape[1] == size:
            return masked(None)
        owner = torch.cat([torch.full((key.shape[1] - 3 * size,), 2), torch.arange(3).repeat_interleave(size)])
        edges, blur = (masked((owner != other)[None]).split(size, dim=1) for other in (1, 0))
        return torch.cat([edges[0], blur[1], 0.75 * edges[2] + 0.25 * blur[2]], dim=1)

    monkeypatch.setattr(transformer_cosmos3, "dispatch_attention_fn", attend)
    pipeline = reference_cosmos(cosmos)
    pipeline.scheduler = nvidias_scheduler(10.0)
    set_timesteps = pipeline.scheduler.set_timesteps
    pipeline.scheduler.set_timesteps = lambda *_, **__: set_timesteps(sigmas=np.linspace(0.999, 0, 3)[:-1])
    facts = "The video is 0.3 seconds long and is of 16 FPS. This video is of 48x80 resolution."
    texts = {
        "prompt": f"{request['prompt']}. {facts} Follow the edge, blur control video precisely: shape, contour, "
        "silhouette, position, and motion of every visible structure must align with the edge, blur signal at every "
        "frame.",
        "negative_prompt": f"flat. {facts}",
    }
    controls = {"edge": exported(job, "edge"), "blur": exported(job, "vis")}
    assert error(job.latents, from_stock(pipeline, request | texts, controls, "latents")) < 1e-4


@pytest.mark.parametrize("recipe", ["official", "diffusers"])
def test_draft_with_every_block_kept_gives_the_dense_result(shoehorn, restyle, monkeypatch, recipe):
    monkeypatch.setenv("SHOEHORN_DRAFT_BLOCK", "4")
    monkeypatch.setattr(video_attention, "ERROR_BOUND", 0.0)
    fields = {"width": 160, "height": 96, "max_frames": 6, "steps": 1, "control_guidance": 2}
    request = restyle(recipe=recipe, controls={"edge": {}, "vis": {}}, export_controls=False, **fields)
    draft = shoehorn.run(request | {"speed": "draft"})
    assert any("sparse" in entry for entry in draft.result["lossy"])
    assert error(draft.latents, shoehorn.run(request).latents) < 1e-4


def test_a_guarded_job_resumes_and_its_frame_map_follows_the_finishing(restyle, tmp_path):
    def stop(progress):
        if progress.phase == "denoise" and "part 2" in progress.detail:
            raise Cancelled

    double = GuardrailDouble()
    app = Shoehorn(tmp_path, guardrail=lambda: double)
    finish = {"fps": 32, "interpolator": "flow", "height": 96, "upscaler": "lanczos"}
    request = restyle(guardrail=True, finish=finish, max_frames=9)
    with pytest.raises(Cancelled):
        app.run(request, Recorder(stop), tmp_path / "job")
    job = app.run(request, out=tmp_path / "job")
    assert sum(shape[0] for shape in double.slices) == 10
    assert "Resumed after chunk 1 of 2." in job.result["warnings"]
    assert np.array_equal(job.frames, app.run(request).frames)
    app.runner.engine.close()
    found = job.result["frame_map"]
    assert (found["size"], found["scale"]) == ([160, 96], [2, 2])
    assert len(found["source_index"]) == len(job.frames)
    assert found["source_index"][:17:2] == list(range(9))
    assert found["source_time"][:3] == [0, 1 / 32, 1 / 16]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["edge"], (3, 1.5, 93)), (["seg"], (3, 2, 93)), (["wsm"], (1, 3, 101)), (["edge", "seg"], (6, 1, 93))],
)
def test_nvidias_defaults_and_no_further_download(shoehorn, restyle, names, expected):
    request = restyle(**dict.fromkeys(("checkpoint", "recipe", "guidance", "chunk_frames", "width", "height", "steps")))
    task = shoehorn.plan(request | {"controls": {name: {"video": request["video"]} for name in names}}).task
    filled = task.request
    assert (filled.guidance, filled.control_guidance, filled.chunk_frames) == expected
    assert (filled.width, filled.height, filled.steps, filled.shift) == (1280, 720, 35, 10)
    assert (
        task.downloads
        == shoehorn.plan(restyle(checkpoint=None, controls=None, video=None, chunk_frames=None)).task.downloads
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"controls": {"edge": {"mask_prompt": "a car"}}},
            r'Only Cosmos Transfer 2\.5 takes "controls\.edge\.mask_prompt"',
        ),
        ({"controls": {"wsm": {}}}, "cannot be computed"),
        ({"controls": {"edge": {"weight": 0}}}, "weight of 0"),
        ({"controls": {}}, '"controls" is empty'),
        ({"controls": None}, '"chunk_frames" is for video to video'),
        ({"video": None}, '"video" is missing'),
        ({"sound": True}, 'takes no "sound"'),
        ({"join": True}, 'takes no "join"'),
        ({"finish": {"loop": True}}, "no longer line up"),
    ],
)
def test_bad_input(shoehorn, restyle, fields, words):
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(restyle(**fields))
