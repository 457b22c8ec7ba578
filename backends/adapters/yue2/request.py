"""A song request. It takes every field of upstream's request and settings files."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from backends.adapters.paths import locate
from backends.adapters.request import MAX_SEED, AnyCase, Fields, FilePath, Number, Request, Speed, Whole, base_of
from backends.files import read_json_object
from backends.units import MIB

MODEL = "yue2-3b"
CONTEXT = 24576
MAX_CHARACTERS = 200_000
"""Of the style, the lyrics or a score. The context is full well before that."""
Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]
Ignored = Text | int | float | None


def _read_if_path(value: object, info: ValidationInfo) -> object:
    return read_json_object(locate(value, base_of(info)), MIB) if isinstance(value, str) else value


class Sampling(Fields):
    temperature: Number | None = Field(None, ge=0, le=5, title="Temperature")
    top_p: Number | None = Field(None, gt=0, le=1, title="Top p")
    top_k: Whole | None = Field(None, ge=1, title="Top k")
    repetition_penalty: Number | None = Field(None, gt=0, title="Repetition penalty")
    penalty_window: Whole | None = Field(None, ge=1, le=100, title="Penalty window")
    min_tokens: Whole | None = Field(None, ge=0, title="Fewest tokens")
    max_tokens: Whole | None = Field(None, ge=1, title="Most tokens")


class Settings(Fields):
    abc: Sampling | None = None
    semantic: Sampling | None = None
    ode_steps: Whole | None = Field(None, ge=1, le=1000, title="Solver steps")
    ode_method: Annotated[Literal["midpoint"], AnyCase] = "midpoint"
    context: Literal[24576] = 24576
    version: Literal["yue2-native-v1"] = "yue2-native-v1"


class Files(Fields):
    transformer: FilePath | None = None
    vae: FilePath | None = Field(default=None, title="VAE folder")


class SongRequest(Request):
    size_fields: ClassVar[str] = '"max_minutes"'

    style: Text | None = Field(None, title="Style")
    lyrics: Text = Field(title="Lyrics")
    cot: Annotated[Literal["full", "melody", "off"], AnyCase] = Field("full", title="Score")
    abc: Text | None = Field(None, title="Score in ABC notation")
    abc_path: FilePath | None = None
    stage: Annotated[Literal["audio", "plan"], AnyCase] = "audio"
    """"plan" stops after the score."""
    cfg_scale: Number | None = Field(None, ge=0, le=20, title="Guidance")
    max_minutes: Number | None = Field(None, gt=0, le=60, title="Longest length, minutes")
    seed: Whole | None = Field(831001, ge=0, le=MAX_SEED, title="Seed")
    config: Annotated[Settings, BeforeValidator(_read_if_path)] = Field(
        default_factory=lambda: Settings.model_validate({})
    )
    abc_sampling: Sampling | None = None
    semantic_sampling: Sampling | None = None
    kv_cache: Annotated[Literal["full", "int8"], AnyCase] = Field("full", title="Key-value cache")
    format: Annotated[Literal["flac", "wav", "mp3"], AnyCase] = Field("flac", title="Format")
    recipe: Annotated[Literal["official"], AnyCase] = "official"
    files: Files = Files()
    id: str = Field("song", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.\-]{0,179}$")
    tags: Text | None = None
    """Another name for the style."""
    prompt: str | None = None
    """If given, it must be the text that the other fields make."""
    lang: Ignored = None
    eval_index: Ignored = None
    clip_id: Ignored = None

    @property
    def used_speed(self) -> Speed:
        return self.speed if self.stage == "audio" else "exact"
