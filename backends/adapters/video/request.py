"""The request fields that Wan and Cosmos 3 share."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from backends.adapters.description import GIVEN, Shown
from backends.adapters.request import MAX_SEED, AnyCase, Fields, FilePath, Number, Request, Whole, given
from backends.adapters.video.clip import Clip
from backends.adapters.video.finishing.request import FinishField
from backends.errors import BadInput

MAX_PROMPT_CHARACTERS = 20_000
MAX_SIDE = 8192
MAX_FRAMES = 4093
MAX_SHOTS = 100
FILM_FIELDS = ("width", "height", "fps", "format", "speed", "video", "join", "shots", "finish")
"""No shot has its own."""
FORMATS = {"h264": "MP4: plays everywhere", "h265": "MP4 (H.265): smaller", "png": "PNG frames: nothing is lost"}
NOT_AN_IMAGE = {"frames": (1,)}

# What a request and its shots both have.
NegativePrompt = Annotated[
    str | None,
    Field(max_length=MAX_PROMPT_CHARACTERS),
    Shown("Negative prompt", "sampling", "text", help="What to keep out. It needs a guidance above 1."),
]
Frames = Annotated[
    Whole | None, Field(ge=1, le=MAX_FRAMES), Shown("Frames", "size", unit="frames", help="1 makes an image.")
]
Steps = Annotated[Whole | None, Field(ge=1, le=1000), Shown("Steps", "sampling", help="More take longer.")]
Guidance = Annotated[
    Number | None,
    Field(ge=0, le=100),
    Shown("Guidance", "sampling", help="How closely the prompt is followed. 1 takes half the time."),
]
Shift = Annotated[
    Number | None,
    Field(ge=0.01, le=100),
    Shown("Shift", "sampling", help="Higher spends more steps on layout and motion, lower on detail."),
]
HOLD_COLOUR = "Undoes the slow drift of colour and contrast in a clip that goes on from another."


class Shot(Fields):
    """Laid over its film's request: a field that it leaves out is the request's."""

    prompt: Annotated[str | None, Shown("Prompt", "prompt", "text")] = Field(
        default=None, max_length=MAX_PROMPT_CHARACTERS
    )
    image: Annotated[
        FilePath | None, Shown("First frame", "source", "picture", help="The shot starts from this picture.")
    ] = None
    cut: Annotated[
        bool, Shown("Start a new scene", "main", help="Otherwise it goes on from the end of the shot before.")
    ] = False
    frames: Annotated[Frames, Shown("Frames", "size", unit="frames")] = None
    seed: Annotated[
        Whole | None, Shown("Seed", "main", "seed", help="Another seed retakes this shot, and keeps those before it.")
    ] = Field(default=None, ge=0, le=MAX_SEED)
    negative_prompt: NegativePrompt = None
    steps: Steps = None
    guidance: Guidance = None
    shift: Shift = None
    hold_colour: Annotated[bool | None, Shown("Hold the colours", "sampling", help=HOLD_COLOUR)] = None

    @model_validator(mode="before")
    @classmethod
    def _no_film_fields(cls, data: Any) -> Any:
        if isinstance(data, str):
            raise ValueError('is a text. Write each shot as {"prompt": "..."}.')
        for key in data if isinstance(data, dict) else ():
            if (name := str(key).strip().lower()) in FILM_FIELDS:
                raise ValueError(f'has the field "{name}", which holds for the whole film. Move it beside "shots".')
        return data


SHOTS = Shown(
    "Shots", "prompt", help="A longer film: each shot goes on from the end of the one before.", unless=NOT_AN_IMAGE
)


class VideoRequest(Request):
    """A field left out takes its recipe's default."""

    shot_type: ClassVar[type[Shot]] = Shot
    """That of the items of `shots`."""

    prompt: Annotated[str, Shown("Prompt", "prompt", "text")] = Field(max_length=MAX_PROMPT_CHARACTERS)
    negative_prompt: NegativePrompt = None
    width: Annotated[Whole | None, Shown("Width", "size", unit="pixels")] = Field(default=None, ge=16, le=MAX_SIDE)
    height: Annotated[Whole | None, Shown("Height", "size", unit="pixels")] = Field(default=None, ge=16, le=MAX_SIDE)
    frames: Frames = None
    fps: Annotated[Number | None, Shown("Frames a second", "size", unit="fps", unless=NOT_AN_IMAGE)] = Field(
        default=None, ge=1, le=240
    )
    steps: Steps = None
    guidance: Guidance = None
    shift: Shift = None
    image: Annotated[FilePath | None, Shown("First frame", "source", "picture", unless=NOT_AN_IMAGE)] = None
    video: Annotated[FilePath | None, Shown("Video to continue", "source", "clip", unless=NOT_AN_IMAGE)] = None
    join: Annotated[
        bool,
        Shown(
            "Join it to the video",
            "source",
            help="The result starts with the whole video.",
            when={"video": GIVEN},
            unless={"strength": GIVEN, "controls": GIVEN, "actions": GIVEN},
        ),
    ] = False
    shots: Annotated[tuple[Shot, ...], SHOTS] = Field(default=(), max_length=MAX_SHOTS)
    hold_colour: Annotated[
        bool | None, Shown("Hold the colours", "sampling", help=HOLD_COLOUR, unless=NOT_AN_IMAGE)
    ] = None
    finish: FinishField = None
    format: Annotated[
        Literal["h264", "h265", "png"], AnyCase, Shown("Video format", "output", choices=FORMATS, unless=NOT_AN_IMAGE)
    ] = "h264"

    @model_validator(mode="before")
    @classmethod
    def _shots_may_hold_the_prompts(cls, data: Any) -> Any:
        named = {str(key).strip().lower(): key for key in data} if isinstance(data, dict) else {}
        shots = data[named["shots"]] if "shots" in named else None
        if isinstance(shots, list | tuple) and len(shots) > MAX_SHOTS:
            raise ValueError(f'has {len(shots)} "shots", over the limit of {MAX_SHOTS}. Make the film in parts.')
        prompt = named.get("prompt", "prompt")
        return data | {prompt: ""} if shots and data.get(prompt) is None else data

    @classmethod
    def parse(cls, data: dict[str, Any], base: Path) -> Self:
        """A field's path counts shots from 0, so a message also names the shot as people count."""
        try:
            return super().parse(data, base)
        except BadInput as error:
            named = re.sub(r'The field "shots\.(\d+)', lambda at: f"Shot {int(at[1]) + 1}: {at[0]}", str(error))
            raise BadInput(named, field=error.field) from error

    @property
    def video_format(self) -> str | None:
        """None for a single frame, which is saved as an image."""
        return None if self.frames == 1 else self.format

    @property
    def clip(self) -> Clip:
        return Clip(given(self.width), given(self.height), given(self.frames))
