"""A Wan request."""

from typing import Annotated, Literal

from pydantic import Field

from backends.adapters.request import AnyCase, Fields, FilePath, Number
from backends.adapters.video.request import VideoRequest

MAX_LORAS = 32


class Files(Fields):
    transformer: FilePath | None = Field(default=None, title="Transformer (A14B: the high-noise expert)")
    transformer_2: FilePath | None = Field(default=None, title="Low-noise expert")
    text_encoder: FilePath | None = Field(default=None, title="Text encoder")
    vae: FilePath | None = Field(default=None, title="VAE")


class Lora(Fields):
    path: FilePath
    strength: Number = Field(default=1.0, ge=-100, le=100)
    expert: Annotated[Literal["high", "low", "both"], AnyCase] | None = None
    """Left out: as the file's name says, else both."""


class WanRequest(VideoRequest):
    recipe: Annotated[Literal["official", "lightning", "diffusers"], AnyCase] = Field(
        default="official", title="Recipe"
    )
    guidance_2: Number | None = Field(default=None, ge=0, le=100, title="Low-noise guidance")
    last_image: FilePath | None = Field(default=None, title="Last frame")
    files: Files = Files()
    loras: tuple[Lora, ...] = Field(default=(), max_length=MAX_LORAS)
    lightning_loras: bool | None = Field(default=None, title="Add the Lightning LoRAs")
