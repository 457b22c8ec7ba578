"""An action job's clip: how many actions it has, those that are given, and how its pictures are framed."""

from dataclasses import dataclass
from typing import Any

from backends.adapters.cosmos3.actions.camera import CAMERA_DOMAINS, camera_step
from backends.adapters.cosmos3.actions.domains import DOMAINS, Domain
from backends.adapters.cosmos3.actions.files import FIELD, Rows, read_actions
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.cosmos3.sizes import Size, sizes_by_ratio
from backends.adapters.request import given
from backends.adapters.video.controls.settings import SIDE_MULTIPLE, TIME_STRIDE, refuse_first
from backends.errors import BadInput
from backends.media.footage import MAX_FPS, Footage, open_footage

MAX_ACTIONS = 400
"""NVIDIA's longest examples have 60, and its longest clips 400 frames."""


@dataclass(frozen=True)
class ActionClip:
    domain: Domain
    count: int
    width: int
    rows: Rows | None
    """None if the model finds them."""
    footage: Footage
    given_frames: int
    read_size: Size
    """What the footage is read at. diffusers first rounds its sides down."""
    canvas: Size
    """The trained size that the pictures are padded to, and that the prompt names."""

    @property
    def content(self) -> Size:
        """The pictures' size in the canvas's top left corner. They are never enlarged."""
        width, height = self.read_size
        scale = min(self.canvas[0] / width, self.canvas[1] / height, 1.0)
        return max(1, int(scale * width + 0.5)), max(1, int(scale * height + 0.5))

    @property
    def size(self) -> Size:
        """Of the result: the content, less what lies past its last whole latent."""
        return _rounded_down(self.content)


def _rounded_down(size: Size) -> Size:
    width, height = (max(1, side // SIDE_MULTIPLE) * SIDE_MULTIPLE for side in size)
    return width, height


def check_actions(request: CosmosRequest) -> None:
    """Refuses fields that contradict each other, before any file is read."""
    actions = given(request.actions)
    mode = actions.mode
    is_forward = mode == "forward_dynamics"
    problems = (
        (not (request.image or request.video), f'{mode} starts from a picture. Add an "image" or a "video".'),
        (mode == "inverse_dynamics" and not request.video, f'{mode} reads a clip. Give a "video", not an "image".'),
        (is_forward and not (actions.file or actions.camera_path),
         f'{mode} needs actions to follow. Add "actions.file" or "actions.camera_path".'),
        (actions.file and actions.camera_path, 'There is both "actions.file" and "actions.camera_path". Keep one.'),
        (not is_forward and (actions.file or actions.camera_path),
         f'{mode} finds the actions itself. Leave out "actions.file" and "actions.camera_path".'),
        (actions.camera_path and actions.domain not in CAMERA_DOMAINS,
         f'"actions.camera_path" moves a camera or a car, not {actions.domain}. Give "actions.file" instead.'),
        (not is_forward and len(DOMAINS[actions.domain].widths) > 1,
         f'{actions.domain} has no one width of action, so it runs only as forward_dynamics. Change "actions.mode".'),
    )  # fmt: skip
    refuse_first(problems)


def usual_rate(domain: Domain, read: Footage | None, recipe_fps: float) -> float:
    """That of the video whose actions are `read`, else the domain's."""
    own = min(round(read.rate, 3), MAX_FPS) if read and read.rate else None
    return max(1, own or domain.fps or recipe_fps)


def find_actions(request: CosmosRequest, usual_fps: float) -> tuple[ActionClip, dict[str, Any], list[str]]:
    """Reads the request's actions and footage. Also returns the fields that follow from them, and notices."""
    actions = given(request.actions)
    domain = DOMAINS[actions.domain]
    field = "image" if request.image else "video"
    footage = open_footage(given(request.image or request.video), field)
    is_inverse = actions.mode == "inverse_dynamics"
    own_fps = footage.rate if is_inverse else None
    fps = request.fps or usual_rate(domain, footage if is_inverse else None, usual_fps)

    rows, file_notices = read_actions(actions.file, actions.domain) if actions.file else (None, [])
    count = _count(request, rows, domain.count if not is_inverse else _readable(footage, domain.count))
    if actions.camera_path:
        rows = [camera_step(actions.camera_path, actions.camera_speed, fps)] * count
    if is_inverse and len(footage) <= count:
        raise BadInput(
            f'{footage.path} has {len(footage)} frames, and {count} actions span {count + 1}. Lower "frames", or give '
            'a longer "video".',
            field="video",
        )

    read_size = _rounded_down(footage.size) if request.recipe == "diffusers" else footage.size
    canvas = min(
        sizes_by_ratio(actions.resolution).values(),
        key=lambda size: abs(size[1] / size[0] - read_size[1] / read_size[0]),
    )
    width = len(rows[0]) if rows else domain.widths[0]
    clip = ActionClip(domain, count, width, rows, footage, count + 1 if is_inverse else 1, read_size, canvas)
    values = {"width": clip.size[0], "height": clip.size[1], "frames": count + 1, "fps": float(fps)}

    read = f"first {clip.given_frames}" if is_inverse else "first"
    notices = (
        (len(footage) > clip.given_frames,
         f'The "{field}" has {len(footage)} frames, and {actions.mode} reads only the {read}.'),
        (own_fps and abs(own_fps / fps - 1) > 0.01,
         f'The "video" has {own_fps or 0:.4g} frames a second, but its frames are read as if at the "fps" of {fps:g}.'),
        (any(getattr(request, side) not in (None, values[side]) for side in ("width", "height")),
         f'The size is {clip.size[0]}x{clip.size[1]}: with actions it follows the "{field}" and "actions.resolution".'),
    )  # fmt: skip
    return clip, values, file_notices + [notice for applies, notice in notices if applies]


def _readable(footage: Footage, usual: int) -> int:
    """The domain's usual count of actions, or as many as a shorter video shows."""
    return max(TIME_STRIDE, min(usual, (len(footage) - 1) // TIME_STRIDE * TIME_STRIDE))


def _count(request: CosmosRequest, rows: Rows | None, usual: int) -> int:
    """Actions are never padded or cut to fit, since that would change what they mean."""
    if rows is None:
        count = usual if request.frames is None else request.frames - 1
        subject = f'{count + 1} "frames" span {count} actions'
        field = "frames"
    else:
        count = len(rows)
        subject = f"{given(request.actions).file} has {count} actions"
        field = FIELD
    if request.frames not in (None, count + 1):
        raise BadInput(
            f'{subject}, which span {count + 1} frames, but "frames" is {request.frames}. Leave it out.', field=field
        )
    if count % TIME_STRIDE or not TIME_STRIDE <= count <= MAX_ACTIONS:
        fitting = min(MAX_ACTIONS, max(TIME_STRIDE, count // TIME_STRIDE * TIME_STRIDE))
        raise BadInput(
            f"{subject}, and the model takes a multiple of {TIME_STRIDE}, up to {MAX_ACTIONS}. Use {fitting} actions, "
            f"which span {fitting + 1} frames.",
            field=field,
        )
    return count
