"""A Cosmos 3 request."""

import json
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from backends.adapters.request import AnyCase, Fields, FilePath
from backends.adapters.video.request import VideoRequest

MODEL = "cosmos3-nano"
MAX_CAPTION_CHARACTERS = 40_000  # NVIDIA's JSON captions run to about 15,000.


def _as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, dict) else value


Caption = Annotated[str, BeforeValidator(_as_text)]


class Files(Fields):
    transformer: FilePath | None = None
    vae: FilePath | None = None


class CosmosRequest(VideoRequest):
    prompt: Caption = Field(max_length=MAX_CAPTION_CHARACTERS)
    negative_prompt: Caption | None = Field(default=None, max_length=MAX_CAPTION_CHARACTERS)
    recipe: Annotated[Literal["official", "diffusers"], AnyCase] = "official"
    video: FilePath | None = Field(default=None, title="Video to continue")
    video_keep: Annotated[Literal["first", "last"], AnyCase] | None = None
    """Which five of the video's frames the new clip starts from."""
    sound: bool = Field(default=False, title="With sound")
    guardrail: bool = Field(default=True, title="NVIDIA's guardrail")
    files: Files = Files()
