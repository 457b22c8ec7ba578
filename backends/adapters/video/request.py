"""The request fields that Wan and Cosmos 3 share."""

from typing import Annotated, Literal

from pydantic import Field

from backends.adapters.request import AnyCase, FilePath, Number, Request, Whole, given
from backends.adapters.video.clip import Clip

MAX_PROMPT_CHARACTERS = 20_000
MAX_SIDE = 8192
MAX_FRAMES = 4093


class VideoRequest(Request):
    """A field left out takes its recipe's default."""

    prompt: str = Field(max_length=MAX_PROMPT_CHARACTERS, title="Prompt")
    negative_prompt: str | None = Field(default=None, max_length=MAX_PROMPT_CHARACTERS, title="Negative prompt")
    width: Whole | None = Field(default=None, ge=16, le=MAX_SIDE, title="Width")
    height: Whole | None = Field(default=None, ge=16, le=MAX_SIDE, title="Height")
    frames: Whole | None = Field(default=None, ge=1, le=MAX_FRAMES, title="Frames", description="1 makes an image.")
    fps: Number | None = Field(default=None, ge=1, le=240, title="Frames a second")
    steps: Whole | None = Field(default=None, ge=1, le=1000, title="Steps")
    guidance: Number | None = Field(default=None, ge=0, le=100, title="Guidance")
    shift: Number | None = Field(default=None, ge=0.01, le=100, title="Shift")
    image: FilePath | None = Field(default=None, title="First frame")
    format: Annotated[Literal["h264", "h265", "png"], AnyCase] = Field(default="h264", title="Video format")

    @property
    def video_format(self) -> str | None:
        """None for a single frame, which is saved as an image."""
        return None if self.frames == 1 else self.format

    @property
    def clip(self) -> Clip:
        return Clip(given(self.width), given(self.height), given(self.frames))
