"""A Cosmos Transfer 2.5 request."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from backends.adapters.request import AnyCase, Fields, FilePath, FolderOrHubId, Number, Request, Speed, Whole
from backends.adapters.transfer.official import from_official
from backends.adapters.video.request import MAX_PROMPT_CHARACTERS
from backends.media.footage import MAX_FPS

MODEL = "cosmos-transfer25"
MAX_SIDE, MAX_CHUNK_FRAMES = 2048, 125
"""The model's position tables end there."""
Level = Annotated[Literal["very_low", "low", "medium", "high", "very_high"], AnyCase]
Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]


def _lines(resolution: object) -> str:
    return str(resolution).strip().lower().removesuffix("p").removesuffix(".0")


class Control(Fields):
    weight: Number = Field(default=1.0, ge=0, le=1)
    video: FilePath | None = None
    """A video, a folder of frames or one still. Without it, the control is computed from the source."""
    mask: FilePath | None = None
    mask_prompt: Prompt | None = None
    checkpoint: FolderOrHubId | None = None


class Edge(Control):
    threshold: Level = "medium"


class Vis(Control):
    strength: Level = "medium"


class Seg(Control):
    prompt: Prompt | None = None


class Controls(Fields):
    edge: Edge | None = None
    vis: Vis | None = None
    depth: Control | None = None
    seg: Seg | None = None


class Camera(Fields):
    """In pixels of the upright source, with OpenCV's coefficients."""

    fx: Number = Field(gt=0)
    fy: Number = Field(gt=0)
    cx: Number
    cy: Number
    distortion: list[Number] = Field(max_length=14)
    fisheye: bool = False


class Estimators(Fields):
    depth: FolderOrHubId = "depth-anything/Depth-Anything-V2-Small-hf"
    detector: FolderOrHubId = "IDEA-Research/grounding-dino-base"
    tracker: FolderOrHubId = "facebook/sam2-hiera-large"
    style: FolderOrHubId = "google/siglip2-so400m-patch16-naflex"


class Files(Fields):
    transformer: FilePath | None = None
    text_encoder: FilePath | None = None
    vae: FilePath | None = None


class TransferRequest(Request):
    size_fields: ClassVar[str] = '"resolution" or "chunk_frames"'

    video: FilePath
    prompt: Prompt = ""
    negative_prompt: Prompt | None = None
    name: str | None = Field(default=None, max_length=200)
    sweep: str | None = Field(default=None, max_length=200)
    """Jobs with the same text here are shown side by side."""
    stage: Annotated[Literal["video", "controls"], AnyCase] = "video"
    frame: Whole | None = Field(default=None, ge=0)
    """With the stage "controls": only this frame of the result."""

    start: Number = Field(default=0, ge=0)
    end: Number | None = Field(default=None, gt=0)
    max_frames: Whole | None = Field(default=None, ge=1)
    fps: Whole | None = Field(default=None, ge=1, le=MAX_FPS)
    resolution: Annotated[Literal["720", "512", "480", "256"], BeforeValidator(_lines)] = "720"
    width: Whole | None = Field(default=None, ge=16, le=MAX_SIDE)
    height: Whole | None = Field(default=None, ge=16, le=MAX_SIDE)
    fit: Annotated[Literal["crop", "pad"], AnyCase] | None = None
    camera: Camera | None = None
    normalize_brightness: bool = False

    controls: Controls = Controls(edge=Edge())
    style_image: FilePath | None = None
    style_frame: Whole | None = Field(default=None, ge=0)
    estimators: Estimators = Estimators()

    recipe: Annotated[Literal["official", "distilled", "diffusers"], AnyCase] = "official"
    steps: Whole | None = Field(default=None, ge=1, le=1000)
    guidance: Number | None = Field(default=None, ge=0, le=100)
    shift: Number | None = Field(default=None, ge=0.01, le=100)
    chunk_frames: Whole | None = Field(default=None, ge=5, le=MAX_CHUNK_FRAMES)
    overlap: Whole | None = Field(default=None, ge=0)
    crossfade: bool = False
    files: Files = Files()

    format: Annotated[Literal["h264", "h265", "png"], AnyCase] = "h264"
    match_brightness: bool = False
    deflicker: bool = False
    source_size: bool = False
    keep_audio: bool = True
    export_controls: bool = True
    compare_source: bool = False
    compare_controls: bool = False

    @classmethod
    def parse(cls, data: dict[str, Any], base: Path) -> Self:
        return super().parse(from_official(data, base), base)

    @property
    def used_speed(self) -> Speed:
        return self.speed if self.stage == "video" else "exact"

    @property
    def is_distilled(self) -> bool:
        return self.recipe == "distilled"

    @property
    def used_controls(self) -> dict[str, Control]:
        """A weight of zero switches a control off."""
        return {name: control for name, control in self.controls if control and control.weight}
