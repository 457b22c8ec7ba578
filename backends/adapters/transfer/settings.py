"""Checks a request, fills its gaps from its recipe and its video, and says what was rounded."""

import math
from typing import Any

import presets
from backends.adapters.request import given
from backends.adapters.transfer.request import MAX_SIDE, TransferRequest
from backends.adapters.video.clip import Clip, fit_notices, round_sides, size_from_picture
from backends.engine.sampling.schedule import Schedule, folder_shift, make_schedule
from backends.errors import BadInput
from backends.media.footage import FOLDER_FPS, MAX_FPS, Footage

SIZES = {
    "720": ((1280, 704), (960, 704), (960, 960)),
    "512": ((640, 384), (640, 512), (512, 512)),
    "480": ((768, 432), (640, 480), (480, 480)),
    "256": ((320, 192), (320, 256), (256, 256)),
}
SIDE_MULTIPLE, TIME_STRIDE, TRAINED_CHUNK = 16, 4, 93
DISTORTION_COUNTS = {False: (4, 5, 8, 12, 14), True: (4,)}


def recipe_of(name: str) -> dict[str, Any]:
    return presets.recipe("transfer", name, "")


def schedule_of(request: TransferRequest, scheduler: dict[str, Any] | None) -> Schedule:
    recipe, steps = recipe_of(request.recipe), given(request.steps)
    if not request.is_distilled:
        return make_schedule(recipe["solver"], steps, given(request.shift), scheduler)
    # Fewer steps than it was trained for are the first of those.
    whole = make_schedule(recipe["solver"], max(steps, recipe["steps"]), recipe["shift"])
    return Schedule([*whole.sigmas[:steps], 0.0], whole.timesteps[:steps], is_multistep=False)


def check_mode(request: TransferRequest) -> None:
    controls, camera = request.used_controls, request.camera
    has_style = request.style_image or request.style_frame is not None
    problems = (
        (request.stage == "video" and not request.prompt.strip(),
         'The field "prompt" is empty. Describe the scene: its objects and its light.'),
        (not any(control for _, control in request.controls),
         'The field "controls" is empty. Add edge, vis, depth or seg.'),
        (request.stage == "controls" and not controls, "Every control has a weight of 0. Raise one."),
        (request.frame is not None and request.stage != "controls", 'The field "frame" needs "stage": "controls".'),
        (has_style and "vis" in controls, "A style image and the vis control both set the colours. Keep one."),
        (request.end is not None and request.end <= request.start,
         'The "end" is not after the "start". Both are seconds.'),
        (any(control.mask and control.mask_prompt for control in controls.values()),
         'A control has both a "mask" and a "mask_prompt". Keep one.'),
        (camera and len(camera.distortion) not in DISTORTION_COUNTS[camera.fisheye],
         'The camera\'s "distortion" must hold OpenCV\'s 4, 5, 8, 12 or 14 coefficients, or 4 for a fisheye.'),
    )  # fmt: skip
    for applies, message in problems:
        if applies:
            raise BadInput(message)
    if request.is_distilled and request.stage == "video":
        _check_distilled(request, bool(has_style))


def _check_distilled(request: TransferRequest, has_style: bool) -> None:
    controls = request.used_controls
    others = " and ".join(name for name in controls if name != "edge")
    problems = (
        (others, f"follows edges only. Leave {others} out"),
        (not controls, "needs its edge control. Raise that weight"),
        (has_style, "takes no style image. Leave it out"),
        (request.guidance, 'has its guidance built in. Leave "guidance" out'),
        ((request.negative_prompt or "").strip(), 'reads no negative prompt. Leave "negative_prompt" out'),
        (request.shift not in (None, recipe_of("distilled")["shift"]), 'has fixed noise levels. Leave "shift" out'),
        (any(control.checkpoint for control in controls.values()),
         'has its controlnet in its own file. Leave "controls.edge.checkpoint" out'),
    )  # fmt: skip
    for applies, reason in problems:
        if applies:
            raise BadInput(f'The distilled model {reason}, or use the recipe "official".')


def fill_in(
    request: TransferRequest, source: Footage, scheduler: dict[str, Any] | None
) -> tuple[TransferRequest, list[str]]:
    recipe = recipe_of(request.recipe)
    del recipe["solver"]
    if scheduler:
        recipe["shift"] = folder_shift(scheduler)
    recipe |= {
        "fps": min(MAX_FPS, max(1, round(source.rate or FOLDER_FPS))),
        "fit": "pad" if request.source_size else "crop",
    }
    values = (
        recipe | _working_size(request, source.size) | {name: value for name, value in request if value is not None}
    )
    notices = round_sides(values, SIDE_MULTIPLE)
    asked, values["chunk_frames"] = values["chunk_frames"], values["chunk_frames"] // TIME_STRIDE * TIME_STRIDE + 1
    if values["chunk_frames"] != asked:
        notices.append(f"A chunk is {values['chunk_frames']} frames, not {asked}: the model makes 4n+1 frames.")
    if values["overlap"] >= values["chunk_frames"]:
        raise BadInput(
            f'The "overlap" is {values["overlap"]}, and a chunk has {values["chunk_frames"]} frames. Lower it.'
        )
    clip = Clip(values["width"], values["height"], values["chunk_frames"])
    notices += fit_notices({"video": source.size}, clip, "padded" if values["fit"] == "pad" else "cropped")
    if request.stage == "video" and (clip.width * clip.height < 960 * 704 or clip.frames < TRAINED_CHUNK):
        notices.append(f"The model was trained at 720p on chunks of {TRAINED_CHUNK} frames; less may look worse.")
    if request.is_distilled and request.stage == "video" and values["steps"] != recipe["steps"]:
        notices.append(
            f"The distilled model was trained for {recipe['steps']} steps; {values['steps']} may look worse."
        )
    if values["crossfade"] and not values["overlap"]:
        notices.append('With an "overlap" of 0 there is nothing to cross-fade.')
    if request.source_size and values["fit"] == "crop":
        notices.append(
            'What "fit": "crop" cuts off stays off, so the result has the source\'s scale but not all its area.'
        )
    return request.model_copy(update=values), notices


def _working_size(request: TransferRequest, source: tuple[int, int]) -> dict[str, int]:
    if request.width or request.height:
        return {
            name: min(side, MAX_SIDE) for name, side in size_from_picture(request, source, 0, SIDE_MULTIPLE).items()
        }
    sizes = [size for wide in SIZES[request.resolution] for size in (wide, wide[::-1])]
    width, height = min(sizes, key=lambda size: abs(math.log(size[0] * source[1] / (size[1] * source[0]))))
    return {"width": width, "height": height}
