"""The request's `actions` field."""

from collections.abc import Collection, Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from backends.adapters.cosmos3.actions.camera import CAMERA_DOMAINS, CAMERA_PATHS
from backends.adapters.cosmos3.actions.domains import ALIASES, DOMAINS
from backends.adapters.description import GIVEN, Shown
from backends.adapters.request import AnyCase, Fields, FilePath, Number, nearest
from backends.adapters.video.controls.request import as_lines

MODES = {
    "forward_dynamics": "Follow actions: a picture and actions give a video",
    "inverse_dynamics": "Find the actions: those that a video shows",
    "policy": "Plan: a picture and a task give actions and their video",
}
VIEW_POINTS = {
    "ego_view": "First person",
    "third_person_view": "Third person, from the front",
    "wrist_view": "From the wrist",
    "concat_view": "Several views in one picture",
}
FORWARD = {"mode": ("forward_dynamics",)}


def _one_of(known: Collection[str], aliases: Mapping[str, str]) -> BeforeValidator:
    def checked(value: object) -> object:
        if not isinstance(value, str):
            return value
        word = value.strip().lower()
        if word not in known and word not in aliases:
            raise ValueError(f"is {ascii(value)[:60]}, which is unknown. {nearest(word, known)}")
        return aliases.get(word, word)

    return BeforeValidator(checked)


class Actions(Fields):
    """One action leads from each frame to the next, so n of them span n + 1 frames."""

    mode: Annotated[
        Literal["forward_dynamics", "inverse_dynamics", "policy"], AnyCase, Shown("Task", choices=MODES)
    ] = "forward_dynamics"
    domain: Annotated[
        str,
        _one_of(DOMAINS, ALIASES),
        Shown("What moves", widget="choice", choices={name: domain.label for name, domain in DOMAINS.items()}),
    ] = "camera_pose"
    camera_path: Annotated[
        str | None,
        _one_of(CAMERA_PATHS, {}),
        Shown(
            "Camera path",
            widget="choice",
            choices={name: path.label for name, path in CAMERA_PATHS.items()},
            when=FORWARD | {"domain": CAMERA_DOMAINS},
            unless={"file": GIVEN},
        ),
    ] = None
    camera_speed: Annotated[
        Number, Shown("Camera speed", help="At 1 it moves 1 m or turns 15° a second.", when={"camera_path": GIVEN})
    ] = Field(default=1.0, gt=0, le=50)
    file: Annotated[
        FilePath | None, Shown("Actions file", help="JSON or CSV, with a row for each step.", when=FORWARD)
    ] = None
    view_point: Annotated[
        Literal["ego_view", "third_person_view", "wrist_view", "concat_view"],
        AnyCase,
        Shown("Point of view", choices=VIEW_POINTS),
    ] = "ego_view"
    resolution: Annotated[
        Literal["256", "480", "704", "720"],
        BeforeValidator(as_lines),
        Shown("Resolution", unit="lines", help="A larger picture is scaled down to it."),
    ] = "480"
    heads: Annotated[
        FilePath | None, Shown("Action heads", "weights", help="For a checkpoint of your own that has none.")
    ] = None
