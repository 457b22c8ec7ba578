"""A Wan request. A field left out takes its recipe's default."""

from typing import Annotated, Literal

from pydantic import Field

from backends.adapters.request import AnyCase, Fields, FilePath, Number, Request, Whole

MAX_PROMPT_CHARACTERS = 20_000
MAX_SIDE = 8192
MAX_FRAMES = 4093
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


class WanRequest(Request):
    prompt: str = Field(max_length=MAX_PROMPT_CHARACTERS, title="Prompt")
    negative_prompt: str | None = Field(default=None, max_length=MAX_PROMPT_CHARACTERS, title="Negative prompt")
    recipe: Annotated[Literal["official", "lightning", "diffusers"], AnyCase] = Field(
        default="official", title="Recipe"
    )
    width: Whole | None = Field(default=None, ge=16, le=MAX_SIDE, title="Width")
    height: Whole | None = Field(default=None, ge=16, le=MAX_SIDE, title="Height")
    frames: Whole | None = Field(default=None, ge=1, le=MAX_FRAMES, title="Frames", description="1 makes an image.")
    fps: Number | None = Field(default=None, ge=1, le=240, title="Frames a second")
    steps: Whole | None = Field(default=None, ge=1, le=1000, title="Steps")
    guidance: Number | None = Field(default=None, ge=0, le=100, title="Guidance")
    guidance_2: Number | None = Field(default=None, ge=0, le=100, title="Low-noise guidance")
    shift: Number | None = Field(default=None, ge=0.01, le=100, title="Shift")
    image: FilePath | None = Field(default=None, title="First frame")
    last_image: FilePath | None = Field(default=None, title="Last frame")
    files: Files = Files()
    loras: tuple[Lora, ...] = Field(default=(), max_length=MAX_LORAS)
    lightning_loras: bool | None = Field(default=None, title="Add the Lightning LoRAs")
    format: Annotated[Literal["h264", "h265", "png"], AnyCase] = Field(default="h264", title="Video format")
