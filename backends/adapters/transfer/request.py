"""A Cosmos Transfer 2.5 request."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from backends.adapters.description import Shown
from backends.adapters.nvidia_request import Respelled
from backends.adapters.request import AnyCase, Fields, FilePath, Whole
from backends.adapters.transfer.official import from_official
from backends.adapters.video.controls.request import ControlFields, Controls, Edge, Prompt, as_lines
from backends.media.footage import MAX_FPS

MODEL = "cosmos-transfer25"
MAX_CHUNK_FRAMES = 125
"""The model's position tables end there."""
RECIPES = {
    "official": "Official: NVIDIA's settings",
    "distilled": "Distilled: four passes, for edges only",
    "diffusers": "Diffusers: that library's settings",
}
DISTILLED = {"recipe": ("distilled",)}


class Files(Fields):
    transformer: Annotated[FilePath | None, Shown("Transformer")] = None
    text_encoder: Annotated[FilePath | None, Shown("Text encoder")] = None
    vae: Annotated[FilePath | None, Shown("VAE")] = None


class TransferRequest(ControlFields):
    reference_filter: ClassVar[str] = "LANCZOS"
    antialiases_blur: ClassVar[bool] = True

    video: FilePath
    fps: Whole | None = Field(default=None, ge=1, le=MAX_FPS)
    controls: Controls = Controls(edge=Edge())
    negative_prompt: Annotated[Prompt | None, Shown("Negative prompt", "sampling", "text", unless=DISTILLED)] = None
    resolution: Annotated[
        Literal["720", "512", "480", "256"], BeforeValidator(as_lines), Shown("Resolution", "main", unit="lines")
    ] = "720"
    style_image: Annotated[FilePath | None, Shown("Style picture", "controls", "picture", unless=DISTILLED)] = None
    style_frame: Annotated[Whole | None, Shown("Style from this frame of the source", "controls", unless=DISTILLED)] = (
        Field(default=None, ge=0)
    )
    recipe: Annotated[
        Literal["official", "distilled", "diffusers"], AnyCase, Shown("Recipe", "main", choices=RECIPES)
    ] = "official"
    chunk_frames: Whole | None = Field(default=None, ge=1, le=MAX_CHUNK_FRAMES)
    files: Annotated[Files, Shown("Your own files", "weights")] = Files()

    @staticmethod
    def respelled(data: dict[str, Any], base: Path) -> Respelled:
        """From the request files of this model's own code."""
        return from_official(data, base)

    @property
    def is_distilled(self) -> bool:
        return self.recipe == "distilled"

    @property
    def has_style(self) -> bool:
        return self.style_image is not None or self.style_frame is not None
