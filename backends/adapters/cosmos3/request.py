"""A Cosmos 3 request."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from backends.adapters.cosmos3.actions.request import Actions
from backends.adapters.cosmos3.config import NANO
from backends.adapters.cosmos3.official import from_official
from backends.adapters.description import GIVEN, Shown
from backends.adapters.nvidia_request import Respelled
from backends.adapters.request import AnyCase, Fields, FilePath, Number, Whole
from backends.adapters.video.controls.request import ControlFields, as_lines
from backends.adapters.video.request import MAX_SHOTS, SHOTS, Shot, VideoRequest

MAX_CAPTION_CHARACTERS = 40_000  # NVIDIA's JSON captions run to about 15,000.
MAX_CHUNK_FRAMES = 401
"""NVIDIA's longest clips, at its smallest size."""
RECIPES = {"official": "Official: NVIDIA's settings", "diffusers": "Diffusers: that library's settings"}


def _as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, dict) else value


Caption = Annotated[str, BeforeValidator(_as_text)]


class Files(Fields):
    transformer: Annotated[FilePath | None, Shown("Transformer")] = None
    vae: Annotated[FilePath | None, Shown("VAE")] = None


class CosmosShot(Shot):
    prompt: Caption | None = Field(default=None, max_length=MAX_CAPTION_CHARACTERS)
    negative_prompt: Caption | None = Field(default=None, max_length=MAX_CAPTION_CHARACTERS)


class CosmosRequest(VideoRequest, ControlFields):
    """With `controls` it is video to video, and with `actions` the world model."""

    shot_type = CosmosShot
    reference_filter: ClassVar[str] = "BILINEAR"
    antialiases_blur: ClassVar[bool] = False

    prompt: Caption = Field(max_length=MAX_CAPTION_CHARACTERS)
    negative_prompt: Caption | None = Field(default=None, max_length=MAX_CAPTION_CHARACTERS)
    name: Annotated[str | None, Shown("Name", widget="hidden")] = Field(default=None, max_length=200, exclude=True)
    """Only a label. Version 0.1 left it out of a batch's keys."""
    negative_metadata: Annotated[bool, Shown("Add the size to the negative prompt", widget="hidden")] = True
    recipe: Annotated[Literal["official", "diffusers"], AnyCase, Shown("Recipe", "sampling", choices=RECIPES)] = (
        "official"
    )
    video: Annotated[FilePath | None, Shown("Video", "source", "clip", unless={"frames": (1,)})] = None
    video_keep: Annotated[
        Literal["first", "last"] | None,
        AnyCase,
        Shown(
            "Go on from",
            "source",
            choices={"last": "Its last five frames", "first": "Its first five frames"},
            when={"video": GIVEN},
            unless={"actions": GIVEN},
        ),
    ] = None
    sound: Annotated[bool, Shown("With sound", "main", when={"model": (NANO,)}, unless={"frames": (1,)})] = False
    shots: Annotated[tuple[CosmosShot, ...], replace(SHOTS, unless={**SHOTS.unless, "actions": GIVEN})] = Field(
        default=(), max_length=MAX_SHOTS
    )
    actions: Annotated[Actions | None, Shown("Camera path or actions", "controls", unless={"frames": (1,)})] = None

    resolution: Annotated[
        Literal["720", "480", "256"] | None, BeforeValidator(as_lines), Shown("Resolution", "main", unit="lines")
    ] = None
    chunk_frames: Whole | None = Field(default=None, ge=1, le=MAX_CHUNK_FRAMES)
    control_guidance: Annotated[
        Number | None, Shown("Control guidance", "sampling", help="Higher follows the controls more. 1 saves a pass.")
    ] = Field(default=None, ge=0, le=10)
    emphasize_controls: Annotated[
        bool, Shown("Tell the model to follow the controls", "sampling", when={"recipe": ("official",)})
    ] = True

    guardrail: Annotated[bool, Shown("NVIDIA's guardrail", "more", help="Checks the prompt, and pixelates faces.")] = (
        True
    )
    files: Annotated[Files, Shown("Your own files", "weights")] = Files()

    @staticmethod
    def respelled(data: dict[str, Any], base: Path) -> Respelled:
        """From the request files of this model's own code."""
        return from_official(data, base)

    @property
    def size_fields(self) -> str:  # type: ignore[override]
        """They depend on the mode."""
        if self.actions:
            return '"actions.resolution" or "frames"'
        return ControlFields.size_fields if self.controls else VideoRequest.size_fields


ONLY_WITH_CONTROLS = (
    *(
        name
        for name in ControlFields.model_fields
        if name not in (*VideoRequest.model_fields, "name", "sweep", "recipe")
    ),
    "resolution",
    "control_guidance",
    "emphasize_controls",
)
NEVER_WITH_CONTROLS = ("image", "video_keep", "sound", "actions", "shots", "join", "hold_colour")
