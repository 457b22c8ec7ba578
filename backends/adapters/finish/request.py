"""A request to finish a clip that exists."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from backends.adapters.description import Shown
from backends.adapters.request import MAX_SEED, AnyCase, FilePath, FolderOrHubId, Number, Request, Speed, Whole
from backends.adapters.video.finishing.request import Finish
from backends.media.footage import MAX_FPS

MODEL = "finish"
FORMATS = {"h264": "MP4 (H.264): plays everywhere", "h265": "MP4 (H.265): smaller", "png": "PNG frames: no loss"}


class FinishRequest(Request):
    """It has no use for a checkpoint, a seed or a speed, but takes them as every request does."""

    size_fields: ClassVar[str] = '"finish.height"'

    checkpoint: Annotated[FolderOrHubId | None, Shown("Checkpoint", "weights", "hidden")] = None
    seed: Annotated[Whole | None, Shown("Seed", widget="hidden")] = Field(default=None, ge=0, le=MAX_SEED)
    speed: Annotated[Speed, AnyCase, Shown("Speed", widget="hidden")] = "exact"
    video: Annotated[FilePath, Shown("Video", "source", "clip", help="A video, a folder of frames or a picture.")]
    finish: Annotated[Finish, Shown("Finish", "main")] = Finish()
    fps: Annotated[
        Number | None,
        Shown("Rate of a folder's frames", "output", unit="fps", help="Empty: as Shoehorn made them, or else 16."),
    ] = Field(default=None, ge=1, le=MAX_FPS)
    format: Annotated[Literal["h264", "h265", "png"], AnyCase, Shown("Video format", "output", choices=FORMATS)] = (
        "h264"
    )

    @property
    def used_speed(self) -> Speed:
        return "exact"
