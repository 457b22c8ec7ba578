"""Checks the fields that controlled video shares, fills their gaps from the source, and says what was rounded."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from backends.adapters.video.clip import Clip, fit_notices, round_sides, size_from_picture
from backends.adapters.video.controls.request import MAX_SIDE, ControlFields
from backends.adapters.video.controls.timeline import holds_numbers
from backends.errors import BadInput
from backends.media.footage import MAX_FPS, Footage

SIDE_MULTIPLE = 16
TIME_STRIDE = 4
DISTORTION_COUNTS = {False: (4, 5, 8, 12, 14), True: (4,)}
NEED_THE_SOURCE = ("camera", "normalize_brightness", "match_brightness", "deflicker", "compare_source")
Size = tuple[int, int]


def refuse_first(problems: Sequence[tuple[object, str]]) -> None:
    """Raises the message of the first problem that applies."""
    for applies, message in problems:
        if applies:
            raise BadInput(message)


def check_fields(request: ControlFields) -> None:
    """Refuses fields that contradict each other, before any file is read."""
    controls = request.used_controls
    camera = request.camera
    computed = [name for name, control in controls.items() if not control.video]
    measured = [name for name in computed if holds_numbers(controls[name])]
    sourced = [name for name in NEED_THE_SOURCE if getattr(request, name)]
    refuse_first((
        (request.stage == "video" and not request.prompt.strip(),
         'The field "prompt" is empty. Describe the scene: its objects and its light.'),
        (not any(control for _, control in request.controls or ()),
         'The field "controls" is empty. Add edge, vis, depth or seg.'),
        (not controls, 'Each of the "controls" has a weight of 0, so the source would be ignored. Raise one.'),
        ("wsm" in computed, 'A driving map cannot be computed. Give your render as "controls.wsm.video".'),
        (computed and not request.video,
         f'The field "video" is missing, and the {" and ".join(computed)} control is computed from it. Add it, or '
         "supply that control."),
        (sourced and not request.video, f'''"{'", "'.join(sourced)}" needs the source. Add a "video".'''),
        (measured, f'''The {" and ".join(measured)} control is computed, so it holds no numbers of yours. Give them '''
         f'''as "controls.{"".join(measured[:1])}.video".'''),
        (request.finish and request.finish.loop,
         'A loop would no longer line up with its source. Leave out "finish.loop", and finish the result on its own.'),
        (request.frame is not None and request.stage != "controls", 'The field "frame" needs "stage": "controls".'),
        (request.end is not None and request.end <= request.start,
         'The "end" is not after the "start". Both are seconds.'),
        (any(control.mask and control.mask_prompt for control in controls.values()),
         'A control has both a "mask" and a "mask_prompt". Keep one.'),
        (camera and len(camera.distortion) not in DISTORTION_COUNTS[camera.fisheye],
         'The camera\'s "distortion" must hold OpenCV\'s 4, 5, 8, 12 or 14 coefficients, or 4 for a fisheye.'),
    ))  # fmt: skip


def nearest_size(source: Size, wide_sizes: Sequence[Size]) -> Size:
    """Of these sizes, and of each turned upright, the one whose proportions are nearest to the source's."""
    sizes = [size for wide in wide_sizes for size in (wide, wide[::-1])]
    return min(sizes, key=lambda size: abs(math.log(size[0] * source[1] / (size[1] * source[0]))))


def filled_values(
    request: ControlFields, source: Footage, recipe: Mapping[str, Any], wide_sizes: Sequence[Size]
) -> tuple[dict[str, Any], list[str]]:
    """The request's fields over the recipe's and the source's, rounded to what the model takes, with notices.

    The recipe's "fps" is for footage that has no rate of its own.
    """
    own = {name: value for name, value in request if value is not None}
    values = dict(recipe) | _working_size(request, source.size, wide_sizes)
    values["fps"] = min(MAX_FPS, max(1, round(source.rate or recipe["fps"])))
    values["fit"] = "pad" if request.source_size else "crop"
    values |= own
    notices = round_sides(values, SIDE_MULTIPLE)

    asked = values["chunk_frames"]
    values["chunk_frames"] = asked // TIME_STRIDE * TIME_STRIDE + 1
    if values["chunk_frames"] != asked:
        notices.append(f"A chunk is {values['chunk_frames']} frames, not {asked}: the model makes 4n+1 frames.")
    if values["chunk_frames"] == 1:
        values["overlap"] = 0  # A single frame has none to share. NVIDIA's code ignores the field there too.
    if values["overlap"] >= values["chunk_frames"]:
        raise BadInput(
            f'The "overlap" is {values["overlap"]}, and a chunk has {values["chunk_frames"]} frames. Lower it.'
        )

    clip = Clip(values["width"], values["height"], values["chunk_frames"])
    notices += fit_notices({"video": source.size}, clip, "padded" if values["fit"] == "pad" else "cropped")
    if values["crossfade"] and not values["overlap"]:
        notices.append('With an "overlap" of 0 there is nothing to cross-fade.')
    if request.source_size and values["fit"] == "crop":
        notices.append(
            'What "fit": "crop" cuts off stays off, so the result has the source\'s scale but not all its area.'
        )
    return values, notices


def _working_size(request: ControlFields, source: Size, wide_sizes: Sequence[Size]) -> dict[str, int]:
    if request.width or request.height:
        sides = size_from_picture(request, source, 0, SIDE_MULTIPLE)
        return {name: min(side, MAX_SIDE) for name, side in sides.items()}
    width, height = nearest_size(source, wide_sizes)
    return {"width": width, "height": height}
