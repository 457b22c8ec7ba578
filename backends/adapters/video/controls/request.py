"""The fields that Transfer and Cosmos 3 share when they follow control videos."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from backends.adapters.description import GIVEN, Shown
from backends.adapters.nvidia_request import NvidiaRequest
from backends.adapters.request import AnyCase, Fields, FilePath, FolderOrHubId, Number, Speed, Whole
from backends.adapters.video.finishing.request import FinishField
from backends.adapters.video.request import MAX_PROMPT_CHARACTERS
from backends.media.footage import MAX_FPS

MAX_SIDE = 2048
"""Transfer's position tables end there."""
LEVELS = {"very_low": "Very low", "low": "Low", "medium": "Medium", "high": "High", "very_high": "Very high"}
TRANSFER_ONLY = {"model": ("cosmos-transfer25",)}
Level = Literal["very_low", "low", "medium", "high", "very_high"]
Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]


def as_lines(resolution: object) -> str:
    """720, 720.0 and "720p" are one resolution."""
    return str(resolution).strip().lower().removesuffix("p").removesuffix(".0")


class Control(Fields):
    """What every kind of control has."""

    weight: Annotated[Number, Shown("Weight", widget="slider")] = Field(default=1.0, ge=0, le=1)
    video: Annotated[
        FilePath | None,
        Shown("Your own control", widget="clip", help="A video, frames or one still. Empty: made from the source."),
    ] = None
    mask: Annotated[
        FilePath | None,
        Shown("Mask", widget="clip", help="The control applies where this is white.", when=TRANSFER_ONLY),
    ] = None
    mask_prompt: Annotated[
        Prompt | None, Shown("Mask of objects", help="The control applies only to these.", when=TRANSFER_ONLY)
    ] = None
    checkpoint: Annotated[FolderOrHubId | None, Shown("Controlnet", widget="weights", when=TRANSFER_ONLY)] = None


class Edge(Control):
    threshold: Annotated[Level, AnyCase, Shown("Threshold", choices=LEVELS, help="Higher finds fewer edges.")] = (
        "medium"
    )


class Vis(Control):
    strength: Annotated[
        Literal["none", Level], AnyCase, Shown("Strength of the blur", choices=LEVELS | {"none": "None"})
    ] = "medium"


class Depth(Control):
    units: Annotated[
        Literal["mm", "m"] | None,
        AnyCase,
        Shown(
            "Measured in",
            choices={"mm": "Millimetres", "m": "Metres"},
            help="For a sensor's or a simulator's depth: 16-bit or float frames, with zeros as holes.",
            when={"video": GIVEN},
        ),
    ] = None


class Seg(Control):
    prompt: Annotated[Prompt | None, Shown("Objects to find", help="Empty: those in the prompt.")] = None
    ids: Annotated[
        bool,
        Shown("Holds class numbers", help="Gives each number in your own label map a colour.", when={"video": GIVEN}),
    ] = False


class Controls(Fields):
    edge: Annotated[Edge | None, Shown("Edges")] = None
    vis: Annotated[
        Vis | None, Shown("Blur", help="It keeps the source's colours, so it fights a change of lighting.")
    ] = None
    depth: Annotated[Depth | None, Shown("Depth")] = None
    seg: Annotated[Seg | None, Shown("Objects")] = None
    wsm: Annotated[
        Control | None, Shown("Driving map", help="Your own render of lanes and vehicles.", unless=TRANSFER_ONLY)
    ] = None


class Camera(Fields):
    """In pixels of the upright source, with OpenCV's coefficients."""

    fx: Annotated[Number, Shown("Focal length across", unit="px")] = Field(gt=0)
    fy: Annotated[Number, Shown("Focal length down", unit="px")] = Field(gt=0)
    cx: Annotated[Number, Shown("Centre across", unit="px")]
    cy: Annotated[Number, Shown("Centre down", unit="px")]
    distortion: Annotated[list[Number], Shown("Distortion", help="OpenCV's coefficients.")] = Field(max_length=14)
    fisheye: Annotated[bool, Shown("Fisheye")] = False


class Estimators(Fields):
    depth: Annotated[FolderOrHubId, Shown("Depth estimator")] = "depth-anything/Depth-Anything-V2-Small-hf"
    detector: Annotated[FolderOrHubId, Shown("Object detector")] = "IDEA-Research/grounding-dino-base"
    tracker: Annotated[FolderOrHubId, Shown("Object tracker")] = "facebook/sam2-hiera-large"
    style: Annotated[FolderOrHubId, Shown("Style encoder", when=TRANSFER_ONLY)] = "google/siglip2-so400m-patch16-naflex"


class ControlFields(NvidiaRequest):
    """A source, how it is prepared, its controls, the chunks, and what is written. A family adds its sampling."""

    size_fields: ClassVar[str] = '"resolution" or "chunk_frames"'
    reference_filter: ClassVar[str]
    """What the family's diffusers pipeline resizes a supplied control with."""
    antialiases_blur: ClassVar[bool]
    """NVIDIA's two code bases shrink the blur control differently."""

    video: Annotated[FilePath | None, Shown("Source", "source", "clip")] = None
    prompt: Annotated[
        Prompt,
        Shown("Prompt", "prompt", "text", help="Name the objects and the light. The model never sees the source."),
    ] = ""
    name: Annotated[str | None, Shown("Name", widget="hidden")] = Field(default=None, max_length=200)
    sweep: Annotated[str | None, Shown("Sweep", widget="hidden")] = Field(default=None, max_length=200)
    """Jobs with the same text here are shown side by side."""
    stage: Annotated[Literal["video", "controls"], AnyCase, Shown("Stage", widget="hidden")] = "video"
    frame: Annotated[Whole | None, Shown("Frame", widget="hidden")] = Field(default=None, ge=0)
    """With the stage "controls": only this frame of the result."""

    start: Annotated[Number, Shown("Start", "size", unit="s")] = Field(default=0, ge=0)
    end: Annotated[Number | None, Shown("End", "size", unit="s")] = Field(default=None, gt=0)
    max_frames: Annotated[Whole | None, Shown("Frames at most", "size")] = Field(default=None, ge=1)
    fps: Annotated[Number | None, Shown("Frames a second", "size", help="Empty: the source's.")] = Field(
        default=None, ge=1, le=MAX_FPS
    )
    width: Annotated[Whole | None, Shown("Width", "size")] = Field(default=None, ge=16, le=MAX_SIDE)
    height: Annotated[Whole | None, Shown("Height", "size")] = Field(default=None, ge=16, le=MAX_SIDE)
    fit: Annotated[
        Literal["crop", "pad"] | None,
        AnyCase,
        Shown("Other proportions", "size", choices={"crop": "Crop", "pad": "Pad"}),
    ] = None
    camera: Annotated[Camera | None, Shown("Undo the lens's distortion", "more")] = None
    normalize_brightness: Annotated[bool, Shown("Even out the source's brightness first", "more")] = False

    controls: Annotated[Controls | None, Shown("Controls", "controls")] = None
    estimators: Annotated[Estimators, Shown("Estimators", "weights")] = Estimators()

    recipe: str = "official"
    steps: Annotated[Whole | None, Shown("Steps", "sampling")] = Field(default=None, ge=1, le=1000)
    guidance: Annotated[Number | None, Shown("Guidance", "sampling")] = Field(default=None, ge=0, le=100)
    shift: Annotated[Number | None, Shown("Shift", "sampling")] = Field(default=None, ge=0.01, le=100)
    chunk_frames: Annotated[Whole | None, Shown("Frames in a chunk", "sampling")] = None
    overlap: Annotated[Whole | None, Shown("Frames that chunks share", "sampling")] = Field(default=None, ge=0)
    crossfade: Annotated[bool, Shown("Fade between chunks", "sampling")] = False

    format: Annotated[
        Literal["h264", "h265", "png"],
        AnyCase,
        Shown("Video format", "output", choices={"h264": "H.264", "h265": "H.265", "png": "PNG frames"}),
    ] = "h264"
    finish: FinishField = None
    match_brightness: Annotated[bool, Shown("Match the source's brightness", "output")] = False
    deflicker: Annotated[bool, Shown("Deflicker along the optical flow", "output")] = False
    source_size: Annotated[bool, Shown("Resize to the source's size", "output")] = False
    keep_audio: Annotated[bool, Shown("Keep the source's audio", "output")] = True
    export_controls: Annotated[bool, Shown("Save the controls too", "output")] = True
    compare_source: Annotated[bool, Shown("Save it beside the source", "output")] = False
    compare_controls: Annotated[bool, Shown("Save it beside the controls", "output")] = False

    @property
    def used_speed(self) -> Speed:
        return self.speed if self.stage == "video" else "exact"

    @property
    def used_controls(self) -> dict[str, Control]:
        """A weight of zero switches a control off."""
        return {name: control for name, control in self.controls or () if control and control.weight}
