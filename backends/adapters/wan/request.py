"""A Wan request."""

from typing import Annotated, Literal

from pydantic import Field

from backends.adapters.description import GIVEN, Shown
from backends.adapters.request import MAX_LORAS, AnyCase, Fields, FilePath, FolderOrHubId, Number, Whole
from backends.adapters.video.request import MAX_SHOTS, NOT_AN_IMAGE, SHOTS, Shot, VideoRequest
from backends.adapters.wan.variants import VARIANTS

MAX_MOTION_FRAMES = 33
RECIPES = {
    "lightning": "Lightning: a few steps, many times quicker",
    "svi": "Long film: Lightning with Stable Video Infinity, so that motion carries over",
    "official": "Official: Wan's own settings",
    "diffusers": "Diffusers: as the stock pipeline",
}
SAMPLERS = {"unipc": "UniPC", "euler": "Euler", "dmd": "DMD: for FastWan's weights"}
EXPERTS = {"high": "High noise", "low": "Low noise", "both": "Both"}
TWO_EXPERTS = {"model": [name for name, variant in VARIANTS.items() if variant.boundary is not None]}
TAKES_IMAGE = {"model": [name for name, variant in VARIANTS.items() if variant.takes_image]}
NEEDS_IMAGE = {"model": [name for name, variant in VARIANTS.items() if variant.needs_image]}
HOLDS_FRAMES = {"model": [name for name in TAKES_IMAGE["model"] if name not in NEEDS_IMAGE["model"]]}


class Files(Fields):
    transformer: Annotated[FilePath | None, Shown("Transformer", help="For A14B, the high-noise expert.")] = None
    transformer_2: Annotated[FilePath | None, Shown("Low-noise expert", when=TWO_EXPERTS)] = None
    text_encoder: Annotated[FilePath | None, Shown("Text encoder")] = None
    vae: Annotated[FilePath | None, Shown("VAE")] = None


class Lora(Fields):
    path: Annotated[FilePath, Shown("LoRA", widget="lora")]
    strength: Annotated[Number, Shown("Strength")] = Field(default=1.0, ge=-100, le=100)
    strength_2: Annotated[
        Number | None, Shown("Low-noise strength", help="Empty: the same for both experts.", when=TWO_EXPERTS)
    ] = Field(default=None, ge=-100, le=100)
    expert: Annotated[
        Literal["high", "low", "both"] | None,
        AnyCase,
        Shown("Expert", choices=EXPERTS, help="Empty: as the file's name says, else both.", when=TWO_EXPERTS),
    ] = None


# What a request and its shots both have.
Recipe = Literal["official", "lightning", "svi", "diffusers"]
Sampler = Annotated[Literal["unipc", "euler", "dmd"] | None, AnyCase, Shown("Sampler", "sampling", choices=SAMPLERS)]
LowGuidance = Annotated[Number | None, Field(ge=0, le=100), Shown("Low-noise guidance", "sampling", when=TWO_EXPERTS)]
Boundary = Annotated[
    Number | None,
    Field(ge=0, le=1),
    Shown(
        "Experts switch at",
        "sampling",
        help="A share of the noise. At 1 only the low-noise expert runs, at 0 only the high-noise one.",
        when=TWO_EXPERTS,
    ),
]
MotionFrames = Annotated[
    Whole | None,
    Field(ge=1, le=MAX_MOTION_FRAMES),
    Shown(
        "Frames carried over",
        "sampling",
        unit="frames",
        help="How much of the clip before a continuation sees. More keep its motion going; 1 lets it turn at once.",
        when=HOLDS_FRAMES,
        unless=NOT_AN_IMAGE,
    ),
]
LightningLoras = Annotated[
    bool | None, Shown("Add the Lightning LoRAs", "weights", help="The published ones, which few steps need.")
]
SviLoras = Annotated[
    bool | None,
    Shown("Add the SVI LoRAs", "weights", help="The published pair, which the recipe needs.", when={"recipe": ["svi"]}),
]


class WanShot(Shot):
    last_image: Annotated[FilePath | None, Shown("Last frame", "source", "picture", when=TWO_EXPERTS)] = None
    loras: Annotated[tuple[Lora, ...] | None, Shown("LoRAs", "weights", help="In place of the film's.")] = Field(
        default=None, max_length=MAX_LORAS
    )
    strength: Annotated[Number | None, Shown("How much to change", "main", "slider", when={"video": GIVEN})] = Field(
        default=None, gt=0, le=1
    )
    recipe: Annotated[Recipe | None, AnyCase, Shown("Recipe", "sampling", choices=RECIPES)] = None
    sampler: Sampler = None
    guidance_2: LowGuidance = None
    boundary: Boundary = None
    motion_frames: MotionFrames = None
    model: Annotated[str | None, AnyCase, Shown("Model", "weights", "hidden")] = None
    checkpoint: Annotated[FolderOrHubId | None, Shown("Checkpoint", "weights", "weights")] = None
    files: Annotated[Files | None, Shown("Weight files", "weights")] = None
    lightning_loras: LightningLoras = None
    svi_loras: SviLoras = None


class WanRequest(VideoRequest):
    shot_type = WanShot

    recipe: Annotated[Recipe, AnyCase, Shown("Recipe", "main", choices=RECIPES)] = "official"
    image: Annotated[
        FilePath | None, Shown("First frame", "source", "picture", when=TAKES_IMAGE, unless=NOT_AN_IMAGE)
    ] = None
    last_image: Annotated[FilePath | None, Shown("Last frame", "source", "picture", when=NEEDS_IMAGE)] = None
    video: Annotated[
        FilePath | None,
        Shown("Video", "source", "clip", help="It is continued, or restyled if you say how much to change."),
    ] = None
    strength: Annotated[
        Number | None,
        Shown(
            "How much to change",
            "source",
            "slider",
            help="0.25 adds detail, 0.6 restyles, and 1 keeps nothing of the video.",
            when={"video": GIVEN},
        ),
    ] = Field(default=None, gt=0, le=1)
    shots: Annotated[tuple[WanShot, ...], SHOTS] = Field(default=(), max_length=MAX_SHOTS)
    sampler: Sampler = None
    guidance_2: LowGuidance = None
    boundary: Boundary = None
    motion_frames: MotionFrames = None
    files: Annotated[Files, Shown("Weight files", "weights")] = Files()
    loras: Annotated[tuple[Lora, ...], Shown("LoRAs", "weights")] = Field(default=(), max_length=MAX_LORAS)
    lightning_loras: LightningLoras = None
    svi_loras: SviLoras = None

    @property
    def is_few_step(self) -> bool:
        """Whether its recipe needs distilled weights."""
        return self.recipe in ("lightning", "svi")

    @property
    def needs_encoder(self) -> bool:
        """Whether any pixels are given. A shot that goes on from another has its `motion_frames` filled in."""
        return bool(self.image or self.strength or self.motion_frames)
