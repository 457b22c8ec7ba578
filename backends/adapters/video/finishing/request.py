"""The request's `finish` field."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from backends.adapters.description import GIVEN, Shown
from backends.adapters.paths import locate
from backends.adapters.request import AnyCase, Fields, FilePath, Number, Whole, base_of, nearest
from backends.media.footage import MAX_FPS

MAX_HEIGHT = 4320
MAX_SOUND_SECONDS = 86_400
INTERPOLATORS = {"rife": "RIFE: a learned model, best with large motion", "flow": "Optical flow: no download"}
UPSCALERS = {"realesrgan": "Real-ESRGAN: a learned model, adds sharpness", "lanczos": "Lanczos: no download, quick"}
LOOP_STYLES = {"fade": "Fade: the end dissolves into the start", "bounce": "Bounce: forwards, then backwards"}


def _name_or_file(names: dict[str, str]) -> BeforeValidator:
    def checked(value: object, info: ValidationInfo) -> object:
        if isinstance(value, Path):
            return value
        if not isinstance(value, str):
            raise ValueError(f"should be {', '.join(names)} or the path of a weight file")
        word = value.strip().lower()
        if word in names:
            return word
        if not os.path.splitext(word)[1] and not any(slash in word for slash in "/\\"):
            raise ValueError(f"is {ascii(value)[:60]}, which is neither known nor a file. {nearest(word, names)}")
        return locate(value, base_of(info))

    return BeforeValidator(checked)


class Finish(Fields):
    """What is done to a video once it is made. Each part is left out unless it is asked for."""

    fps: Annotated[
        Number | None,
        Shown("Smooth to", unit="fps", help="Adds frames in between. The length and the speed stay the same."),
    ] = Field(default=None, ge=1, le=MAX_FPS)
    interpolator: Annotated[
        Literal["rife", "flow"] | Path | None,
        _name_or_file(INTERPOLATORS),
        Shown(
            "Smoothing method",
            widget="weights",
            help="Auto: RIFE if it is here or can be downloaded. A RIFE file of your own also works.",
            choices=INTERPOLATORS,
            when={"fps": GIVEN},
        ),
    ] = None
    height: Annotated[
        Whole | None, Shown("Upscale to", unit="pixels high", help="The width follows. 1080 is Full HD.")
    ] = Field(default=None, ge=16, le=MAX_HEIGHT)
    upscaler: Annotated[
        Literal["realesrgan", "lanczos"] | Path | None,
        _name_or_file(UPSCALERS),
        Shown(
            "Upscaling method",
            widget="weights",
            help="Auto: Real-ESRGAN if it is here or can be downloaded. Your own ESRGAN or Compact file also works.",
            choices=UPSCALERS,
            when={"height": GIVEN},
        ),
    ] = None
    audio: Annotated[
        FilePath | None,
        Shown("Soundtrack", widget="sound", help="A sound file or one of your songs. It is cut to the video's length."),
    ] = None
    audio_start: Annotated[Number, Shown("Soundtrack starts at", unit="s", when={"audio": GIVEN})] = Field(
        default=0, ge=0, le=MAX_SOUND_SECONDS
    )
    audio_fade: Annotated[
        Number | None,
        Shown("Fade out over", unit="s", help="Empty: 2 s, or less for a short video.", when={"audio": GIVEN}),
    ] = Field(default=None, ge=0, le=60)
    loop: Annotated[bool, Shown("Make a loop", help="The video can repeat without a jump.")] = False
    loop_style: Annotated[
        Literal["fade", "bounce"], AnyCase, Shown("Kind of loop", choices=LOOP_STYLES, when={"loop": GIVEN})
    ] = "fade"


FinishField = Annotated[Finish | None, Shown("Finish", "finish", unless={"frames": (1,)})]
"""Every video model's request declares `finish: FinishField = None`."""
